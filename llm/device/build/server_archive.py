"""The server as one file, which the device's own Python runs with no network.

It holds our runtime packages, and the versions of their libraries that are installed here. Those
with compiled parts are there for each Python that we support, under names that do not collide.
"""

import importlib.metadata
import zipfile
from collections.abc import Iterator
from pathlib import Path

from packaging.markers import default_environment
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from llm.base import console, files
from llm.base.cache import CacheDir, scratch
from llm.device.build import wheels
from llm.device.build.archive_main import PYTHONS
from llm.device.platforms import ANDROID, Platform
from llm.errors import UserError

_LIBRARIES = ("msgspec", "portalocker", "psutil", "starlette", "tqdm", "uvicorn", "xxhash")
_OWN = ("__init__.py", "errors.py", "serve.py", "artifact", "base", "runtime", "server", "spec")


def write_server_archive(platform: Platform, path: Path) -> None:
    """The same inputs give the same bytes, so that an unchanged one is not sent again."""
    if platform == ANDROID:
        raise UserError(
            "Android has no Python, which the server needs",
            "serve from this computer, with python -m llm.serve --backend device",
        )
    path.write_bytes(_libraries(platform).read_bytes())
    with zipfile.ZipFile(path, "a") as archive:
        _add(archive, "__main__.py", Path(__file__).with_name("archive_main.py").read_bytes())
        for source in sorted(_own_files()):
            name = source.relative_to(files.PACKAGE.parent).as_posix()
            _add(archive, name, source.read_bytes())


def _own_files() -> Iterator[Path]:
    for part in map(files.PACKAGE.joinpath, _OWN):
        paths = [part] if part.is_file() else part.rglob("*")
        yield from (path for path in paths if path.suffix in (".py", ".html"))


def _libraries(platform: Platform) -> Path:
    wanted = {python: _requirements(platform, python) for python in PYTHONS}

    def write(path: Path) -> None:
        console.say(f"download   the server's libraries for {platform}")
        with scratch() as work, zipfile.ZipFile(path, "w") as archive:
            for python, requirements in wanted.items():
                options = [*wheels.options_for(platform), f"--python-version={python}"]
                found = wheels.download(requirements, options, work, "leave out --serve")
            for wheel in found:  # by now, those of all versions
                with zipfile.ZipFile(wheel) as source:
                    for name in sorted(set(source.namelist()) - set(archive.namelist())):
                        _add(archive, name, source.read(name))

    cached = CacheDir.of("server", wheels.CACHE_LABEL, [platform.name, wanted])
    with cached.locked():
        return cached.get("libraries.zip", write).path


def _requirements(platform: Platform, python: str) -> list[str]:
    """pip would read the markers of dependencies for this computer, and not for the device."""
    device = {key: str(value) for key, value in default_environment().items()} | {
        "os_name": "nt" if platform.windows else "posix",
        "sys_platform": "win32" if platform.windows else "linux",
        "platform_system": platform.system,
        "python_version": python,
        "python_full_version": f"{python}.0",
        "extra": "",
    }
    found: dict[str, str] = {}
    pending = [Requirement(name) for name in _LIBRARIES]
    for wanted in pending:  # which grows
        name = canonicalize_name(wanted.name)
        if name in found or (wanted.marker and not wanted.marker.evaluate(device)):
            continue
        installed = next(iter(importlib.metadata.distributions(name=name)), None)
        found[name] = f"{name}=={installed.version}" if installed else f"{name}{wanted.specifier}"
        pending += map(Requirement, (installed and installed.requires) or ())
    return sorted(found.values())


def _add(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
