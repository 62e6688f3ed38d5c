"""A pack: a folder or hub repository with one model's builds, and their simulation's weights.

It may come from anyone. So only its index and the files that a build needs are read, and no name
in it can lead out of it.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from llm.artifact.container import FORMAT_VERSION
from llm.artifact.manifest import Manifest, read_manifest
from llm.base import host, hub
from llm.base.files import StrPath
from llm.errors import UserError
from llm.spec.local_soc import local_soc
from llm.spec.socs import Soc

INDEX = "qnn-llm.json"
WEIGHTS = "weights"
_MAX_INDEX = 2**20
_AGAIN = "download the pack again, or make it again with python -m llm.pack"


# Finds the SoC to run on, given the names of those that a pack has builds for.
FindSoc = Callable[[Collection[str]], Soc | None]


class NotReachedError(UserError):
    """The hub does not say whether a repository is a pack."""


class Build(Struct):
    file: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.+-]{0,200}\.pte\Z")]
    soc: str
    emulator: bool


class Index(Struct):
    format_version: int
    builds: Annotated[list[Build], Meta(min_length=1)]


@dataclass(frozen=True)
class Pack:
    source: str
    fetch: Callable[[str], Path]  # a file by its name in the pack, downloaded if need be

    def builds(self) -> list[Build]:
        path = self.fetch(INDEX)
        with path.open("rb") as file:
            content = file.read(_MAX_INDEX)
        try:
            index = msgspec.json.decode(content, type=Index)
        except (ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise UserError(f"{path} is damaged: {error}", _AGAIN) from None
        if index.format_version > FORMAT_VERSION:
            raise UserError(
                f"{path} has format {index.format_version}, and this release reads up to "
                f"{FORMAT_VERSION}",
                "upgrade qnn-llm",
            )
        return index.builds

    def choose(self, backend: str | None, device: FindSoc | None, weights: bool) -> Path:
        """The simulation's weights are downloaded too, if they are asked for or will be used."""
        builds = sorted(self.builds(), key=lambda build: build.emulator)  # those are slower
        simulated = backend == "sim" or (backend is None and host.HAS_EXPORTER)
        if device:
            build = self._for_soc(builds, device([build.soc for build in builds]))
        elif simulated:
            build = builds[0]
        elif (soc := local_soc()) or host.IS_ARM:
            build = self._for_soc(builds, soc)
        else:
            build = builds[-1]  # if it is not for the emulator, the runner says what to do
        pte = self.fetch(build.file)
        for name in weights_names(read_manifest(pte)) if weights or simulated else ():
            self.fetch(name)
        return pte

    def _for_soc(self, builds: list[Build], soc: Soc | None) -> Build:
        """If the chip is unknown, the pack must have builds for only one."""
        socs = sorted({build.soc for build in builds})
        fitting = [b for b in builds if (b.soc == soc.name if soc else len(socs) == 1)]
        if fitting:
            return fitting[0]
        cause = f"none for {soc.name}" if soc else "the chip to run on is not known"
        raise UserError(
            f"{self.source} has builds for {', '.join(socs)}, and {cause}",
            f"{'export the model for that chip, or ' if soc else ''}name one of its files, such as "
            f"{builds[0].file}",
        )


def open_pack(source: StrPath) -> Pack | None:
    """None for all else, such as a .pte, a checkpoint or a recipe."""
    source = os.fspath(source)
    if (folder := Path(source)).is_dir():
        return Pack(source, _within(folder)) if (folder / INDEX).is_file() else None
    if not _is_hub_id(source):
        return None
    repository = hub.Repository(source, "or name a folder")
    if PurePosixPath(INDEX) in repository.sizes:
        return Pack(source, lambda name: repository.fetch(PurePosixPath(name)))
    if repository.refusal and not repository.sizes:
        raise NotReachedError(repository.refusal.cause, repository.refusal.fix)
    return None


def find_build(
    source: StrPath,
    backend: str | None = None,
    device: FindSoc | None = None,
    weights: bool = False,
) -> Path:
    """The .pte that `source` names or, if that is a pack, its build for `device` or the backend."""
    if pack := open_pack(source):
        return pack.choose(backend, device, weights)
    if Path(source).is_dir() or _is_hub_id(os.fspath(source)):
        raise UserError(
            f"{source} is no .pte, and no pack, since it lacks {INDEX}",
            "python -m llm.export makes a .pte of a checkpoint",
        )
    return Path(source)


def build_or_source(source: str, backend: str | None, device: FindSoc | None = None) -> str:
    """For a command that also takes what llm.export takes, which is returned as it is."""
    with contextlib.suppress(NotReachedError):  # the export will say so, in its own terms
        if pack := open_pack(source):
            return str(pack.choose(backend, device, weights=backend != "htp" and host.HAS_EXPORTER))
    return source


def default_backend(pte: Path, manifest: Manifest) -> str:
    """The NPU, or the emulator if it can load the file. But a pack is simulated wherever there is a
    simulation, which is far faster than the emulator."""
    emulated = manifest.target.emulator and not _is_packed(pte)
    return "sim" if host.HAS_EXPORTER and not emulated else "htp"


def _is_packed(pte: Path) -> bool:
    return pte.with_name(INDEX).is_file()


def weights_names(manifest: Manifest) -> list[str]:
    """Within a pack. Builds for several chips share the files that are the same."""
    digests = manifest.origin.weights_digests
    if len(digests) != manifest.model.config.layers + 2 or not all(
        re.fullmatch("[0-9a-f]{32}", digest) for digest in digests
    ):
        raise UserError(f"the manifest of {manifest.model.name} misnames its weights", _AGAIN)
    return [f"{WEIGHTS}/{digest}.safetensors" for digest in digests]


def _is_hub_id(source: str) -> bool:
    is_file = source.endswith((".pte", ".toml")) or os.path.lexists(source)
    return not is_file and bool(re.fullmatch(hub.ID, source))


def _within(folder: Path) -> Callable[[str], Path]:
    def find(name: str) -> Path:
        if not (folder / name).is_file():
            raise UserError(f"{folder} lacks {name}", _AGAIN)
        return folder / name

    return find
