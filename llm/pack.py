"""Puts builds of a model into a folder that needs nothing else, ready for `hf upload`.

It adds the simulation's weights, and a model card with each build's figures and the licence. Every
command takes the folder or its hub id. Pack again to add the build for another chip.
"""

import contextlib
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

import llm.base.exporter_only  # noqa: F401
from llm.artifact import packs
from llm.artifact.container import FORMAT_VERSION
from llm.artifact.manifest import Manifest, read_manifest
from llm.artifact.model_card import model_card
from llm.base import cache, cli, console, files, noise
from llm.base.plugins import load_plugins
from llm.checkpoint.licence import Licence, find_licence
from llm.errors import UserError

_CARD = "README.md"


def pack(
    ptes: Sequence[Path],
    folder: Path,
    licence: str | None = None,
    checkpoint: str | None = None,
    calibration: Sequence[Path] = (),
) -> None:
    """A build takes the place of the folder's earlier one for the same chip."""
    added = {pte: read_manifest(pte, verify=True) for pte in ptes}
    if folder.exists() and not folder.is_dir():
        raise UserError(
            f"{folder} is not a folder", "name the .pte files first, and then the folder"
        )
    _check_builds(added)
    first = next(iter(added.values()))
    terms = find_licence(checkpoint or first.model.source, licence)
    folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder), cache.in_use():
        earlier = packs.open_pack(folder)
        builds = {(b.soc, b.emulator): b for b in earlier.builds()} if earlier else {}
        before = _manifests(folder, list(builds.values()))
        _check_folder(folder, before, added)
        for pte, manifest in added.items():
            _add_weights(pte, manifest, folder, checkpoint, calibration)
        for pte, manifest in added.items():
            build = builds[manifest.target.soc, manifest.target.emulator] = _build(manifest)
            _copy(pte, folder / build.file)
        index = packs.Index(FORMAT_VERSION, list(builds.values()))
        _write(folder / packs.INDEX, msgspec.json.format(msgspec.json.encode(index)) + b"\n")
        after = _manifests(folder, index.builds)
        _describe(folder, after, terms)
        for name in _names(before) - _names(after):
            (folder / name).unlink(missing_ok=True)


def _build(manifest: Manifest) -> packs.Build:
    target = manifest.target
    stem = f"{manifest.model.name[:100]}-{target.soc[:20]}{'-emulator' if target.emulator else ''}"
    name = re.sub(r"[^\w.+-]|^\W", "_", stem, flags=re.ASCII)
    return packs.Build(f"{name}.pte", target.soc, target.emulator)


def _manifests(folder: Path, builds: Sequence[packs.Build]) -> dict[Path, Manifest]:
    return {folder / build.file: read_manifest(folder / build.file) for build in builds}


def _names(builds: dict[Path, Manifest]) -> set[str]:
    return {name for path, own in builds.items() for name in (path.name, *packs.weights_names(own))}


def _check_builds(added: dict[Path, Manifest]) -> None:
    targets: dict[tuple[str, bool], Path] = {}
    for pte, manifest in added.items():
        if manifest.target.op_packages:
            raise UserError(
                f"{pte} needs the op package {manifest.target.op_packages[0].name}, and a pack "
                "holds no code",
                "export it without the package, or ship it with python -m llm.deploy --bundle",
            )
        if (
            other := targets.setdefault((manifest.target.soc, manifest.target.emulator), pte)
        ) != pte:
            raise UserError(
                f"{other} and {pte} are both for {manifest.target.soc}", "give each its own folder"
            )


def _check_folder(folder: Path, before: dict[Path, Manifest], added: dict[Path, Manifest]) -> None:
    (first, model), *others = (
        (path, (own.model.fingerprint, own.recipe.task)) for path, own in (before | added).items()
    )
    for path, other in others:
        if other != model:
            raise UserError(
                f"{first} and {path} are builds of different models", "give each its own folder"
            )
    for pte, manifest in added.items():
        path = folder / _build(manifest).file
        if path.exists() and path not in before and files.digest(path) != files.digest(pte):
            raise UserError(f"{path} exists, and is not part of the pack", "move it away")


def _add_weights(
    pte: Path, manifest: Manifest, folder: Path, checkpoint: str | None, calibration: Sequence[Path]
) -> None:
    with noise.importing():
        from llm.stages.reopen import reopen
    entries = reopen(pte, manifest, checkpoint, calibration).quantized.entries
    (folder / packs.WEIGHTS).mkdir(exist_ok=True)
    for entry, name in zip(entries, packs.weights_names(manifest), strict=True):
        _copy(entry.path, folder / name)


def _describe(folder: Path, builds: dict[Path, Manifest], licence: Licence) -> None:
    earlier = ""
    with contextlib.suppress(FileNotFoundError):
        earlier = (folder / _CARD).read_bytes().decode(errors="surrogateescape")
    card = model_card(earlier, builds, licence.keys)
    _write(folder / _CARD, card.encode(errors="surrogateescape"))
    for name, path in licence.files.items():
        if not (folder / name).exists():
            _copy(path, folder / name)


def _copy(source: Path, path: Path) -> None:
    if not (path.is_file() and files.digest(path) == files.digest(source)):
        with files.whole(path) as partial:
            shutil.copyfile(source, partial)


def _write(path: Path, content: bytes) -> None:
    with files.whole(path) as partial:
        partial.write_bytes(content)


def main() -> int:
    parser = cli.parser("pack", __doc__, "smollm2-135m.pte smollm2-135m-npu")
    add = parser.add_argument
    add(
        "ptes", type=Path, nargs="+", metavar="X.pte", help="builds of one model, one for each chip"
    )
    add("folder", type=Path, metavar="FOLDER")
    add(
        "--license", metavar="ID", help="the hub's id, as in apache-2.0 (default: the checkpoint's)"
    )
    cli.add_plugins(add, "Python that registers the file's block")
    add = parser.add_argument_group("if the export's inputs have moved").add_argument
    add("--checkpoint", metavar="PATH")
    cli.add_files(add, "--calibration", "the export's calibration text")
    args = parser.parse_args()
    if args.folder.suffix == ".pte":
        parser.error("name the folder last")
    if args.plugins:
        load_plugins(args.plugins)
    pack(args.ptes, args.folder, args.license, args.checkpoint, args.calibration)
    console.say(f"packed     To publish it: hf upload USER/NAME {shlex.quote(str(args.folder))} .")
    console.show(args.folder)
    return 0


if __name__ == "__main__":
    cli.run(main)
