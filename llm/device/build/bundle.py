"""All that a device needs to run one model, as the files of one folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from llm.artifact.fallbacks import cpu_ops
from llm.artifact.manifest import Manifest
from llm.base import cache
from llm.device.build import scripts
from llm.device.build.builds import files_of_runner, own_runner
from llm.device.build.qnn_files import qnn_files
from llm.device.build.server_archive import write_server_archive
from llm.device.platforms import EMULATOR, LINUX, Platform
from llm.errors import UserError
from llm.runtime.native import NAMED_LIBRARIES, named_libraries


@contextlib.contextmanager
def bundle_files(
    pte: Path, manifest: Manifest, platform: Platform, runner: Path | None, serve: bool = False
) -> Iterator[dict[str, Path]]:
    """Yields the local file for each name in the folder."""
    on_cpu = bool(cpu_ops(manifest)["ops"])
    runner = own_runner(platform, runner, on_cpu)
    model = scripts.model_name(platform, pte.name)
    libraries = list(_op_packages(pte, manifest, platform))
    with cache.scratch() as work:
        _write_scripts(work, platform, model, [path.name for path in libraries], serve)
        files: dict[str, Path] = {}
        for name, path in (
            *qnn_files(platform, manifest.target).items(),
            *((path.name, path) for path in libraries),
            *files_of_runner(platform, runner, on_cpu).items(),  # last: a build takes minutes
            (model, pte),
            *((path.name, path) for path in sorted(work.iterdir())),
        ):
            if not files.setdefault(name, path).samefile(path):
                raise UserError(
                    f"{files[name]} and {path} would have the same name on the device",
                    "rename one; after renaming an op package's library, export again",
                )
        yield files


def mode_of(name: str, source: Path) -> int:
    """Of a file's copy in a bundle or on a device. Who may not read the source may not read it."""
    if name in (LINUX.runner, "run.sh", "serve.sh"):
        return 0o755
    return 0o600 | source.stat().st_mode & 0o044


def _write_scripts(
    folder: Path, platform: Platform, model: str, libraries: list[str], serve: bool
) -> None:
    texts = {platform.script("run"): scripts.run_script(platform, model, libraries)}
    if serve:
        write_server_archive(platform, folder / scripts.SERVER_ARCHIVE)
        texts[platform.script("serve")] = scripts.serve_script(platform, model, libraries)
        if not platform.windows:
            texts[scripts.UNIT] = scripts.UNIT_TEXT
    for name, text in texts.items():
        (folder / name).write_text(text, errors="surrogateescape")


def _op_packages(pte: Path, manifest: Manifest, platform: Platform) -> Iterator[Path]:
    """Their libraries for the device. As in the runner, the file only chooses among the user's."""
    for package in manifest.target.op_packages:
        if platform.windows:
            raise UserError(
                f"{pte} needs the op package {package.name}, which is not built for Windows",
                "export it without the package",
            )
        for kind in ["host"] if platform == EMULATOR else ["cpu", "htp"]:
            if kind not in package.libraries:
                continue
            name = Path(package.libraries[kind]).name
            what = f"the {kind} library of op package {package.name}"
            path = next((own for own in named_libraries() if own.name == name), None)
            if path is None:
                raise UserError(
                    f"{pte} needs {name}, {what}, and a file alone may run no code",
                    f"if you trust it as you would a program, add its path to {NAMED_LIBRARIES}",
                )
            if not path.is_file():
                raise UserError(f"{path} is missing: {what}", f"correct {NAMED_LIBRARIES}")
            yield path
