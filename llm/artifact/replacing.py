"""Keeps a command that writes a .pte from replacing another of the user's builds without a word."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from llm.artifact.manifest import read_manifest
from llm.base import console
from llm.base.files import locked
from llm.errors import UserError
from llm.spec.settings import Settings


@dataclass(frozen=True)
class Build:
    """The file that is to be written. `None` stands for what the command is there to renew."""

    source: str
    task: str | None
    soc: str
    shared_weights: bool
    adapters: Mapping[str, str | None]  # name -> fingerprint
    settings: Settings | None = None


def announce(path: Path, new: Build, named: bool) -> str | None:
    """Before the work. Another build is replaced only if `named` with -o, and is returned."""
    if other := _other_build(path, new):
        if not named:
            fix = f"name another file with -o, or replace this one with -o {path}"
            raise UserError(f"{path} already holds {other}", fix)
        console.warn(f"{path} holds {other}, which this command will replace")
    return other


@contextlib.contextmanager
def writing(path: Path, new: Build, announced: str | None) -> Iterator[None]:
    """For writing `path`, which another command may have written since `announce`."""
    with locked(path.parent):
        other = _other_build(path, new)
        if other and other != announced:
            raise UserError(
                f"{path} now holds {other}, which was written while this command ran",
                "run it again with -o and another name; finished work is kept",
            )
        yield


def _other_build(path: Path, new: Build) -> str | None:
    """What `path` holds, unless that is nothing, or an earlier form of `new`."""
    if not path.exists():
        return None
    try:
        old = read_manifest(path)
    except UserError:
        return "something that this release cannot read"
    differences = []
    if old.recipe.task != new.task:
        differences.append(f"made to {old.recipe.task}")
    elif new.settings not in (None, old.recipe):
        differences.append("with other settings")
    lost = [
        own.name
        for own in old.program.adapters
        if new.adapters.get(own.name, "") not in (None, own.fingerprint)
    ]
    if lost:
        differences.append(f"with the adapter{'s' * (len(lost) > 1)} {', '.join(lost)}")
    origin = old.model.source, old.target.soc, old.target.shared_weights
    if not differences and origin == (new.source, new.soc, new.shared_weights):
        return None
    kind = "an emulator" if old.target.emulator else "a device"
    return ", ".join([f"{kind} build of {old.model.source} for {old.target.soc}", *differences])
