"""The runner's flags on a command line of ours, and the local files that they name."""

import codecs
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llm.device.transfer import is_save
from llm.errors import UserError

_PROMPTS = ("--prompt", "--prompt-file", "--ids-file", "--request")
_TEXTS = ("--prompt", "--system", "--system_prompt", "--stop")
_READ = ("--prompt-file", "--ids-file", "--request", "--restore")
_WRITTEN = ("--save", "--output", "--output_path", "--dump-logits")
_LIMIT = 16 * 2**20  # the runner's, for a prompt


@dataclass
class Invocation:
    args: list[str]
    stdin: bool  # whether the runner will read it
    send: dict[str, Path] = field(default_factory=dict)  # by their names in `args`
    fetch: dict[str, Path] = field(default_factory=dict)


def split_flags(argv: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Takes out the flags with free text or a file, whose values no parser of ours may look at."""
    taken, rest, words = [], [], iter(argv)
    for word in words:
        flag, equals, attached = word.partition("=")
        if flag not in _TEXTS + _READ + _WRITTEN:
            rest.append(word)
        elif (value := attached if equals else next(words, None)) is None:
            raise UserError(f"{flag} needs a value")
        else:
            taken.append((flag, value))
    return taken, rest


def make_invocation(
    taken: list[tuple[str, str]], others: list[str], pte: Path, work: Path
) -> Invocation:
    """Copies the files that the runner reads to `work`, since one may be a pipe."""
    prompted = any(flag in _PROMPTS for flag, _ in taken)
    call = Invocation([], stdin="--chat" in others or not prompted)
    _check_written(taken, pte)
    for flag, value in taken:
        name = f"{len(call.args) // 2}-{Path(value).name}" if flag not in _TEXTS else value
        if flag in _PROMPTS and flag in _READ and value == "-":
            call.stdin, name = True, value
        elif flag in _READ:
            call.send[name] = _copy(flag, Path(value), work / name)
        elif flag in _WRITTEN:
            call.fetch[name] = _resolved(value)
        call.args += [flag, name]
    call.args += others
    return call


def _copy(flag: str, path: Path, copy: Path) -> Path:
    try:
        source = path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}", f"check {flag}") from error
    with source, copy.open("wb") as target:
        if flag == "--restore" and path.is_file():
            shutil.copyfileobj(source, target)
        elif target.write(source.read(_LIMIT + 1)) > _LIMIT:
            raise UserError(
                f"{path} has more than {_LIMIT >> 20} MiB, which is the limit",
                "give a regular file" if flag == "--restore" else "shorten it",
            )
    return copy


def _check_written(taken: list[tuple[str, str]], pte: Path) -> None:
    """The rules of runner_cpp/src/cli/outputs.cpp. On the device the runner sees only copies."""
    files = [(flag, Path(value)) for flag, value in taken if flag in _READ + _WRITTEN]
    files += [("--model", pte), *(("", Path(f"/dev/std{x}")) for x in ("in", "out", "err"))]
    for flag, path in files:
        if flag not in _WRITTEN:
            continue
        target = _resolved(path)
        if (path.exists() and not path.is_file()) or not os.access(target.parent, os.W_OK):
            raise UserError(f"cannot write the file {path}", f"check {flag}")
        sharing = (flag, "--restore") if flag == "--save" else (flag,)
        for other in (other for by, other in files if by not in sharing):
            if target == _resolved(other) or (
                path.exists() and other.exists() and path.samefile(other)
            ):
                raise UserError(f"{flag} would overwrite {other}", "choose another name")
        if path.exists() and path.stat().st_size:
            _check_kind(flag, path)


def _check_kind(flag: str, path: Path) -> None:
    if not (is_save(path) if flag == "--save" else _may_be_an_output(path)):
        kind = "not a saved conversation" if flag == "--save" else "neither UTF-8 text nor a .npy"
        raise UserError(
            f"{flag} would overwrite {path}, which is {kind}",
            "choose another name, or delete that file",
        )


def _may_be_an_output(path: Path) -> bool:
    """Saves and models start with small binary numbers: two NULs in a row, or no UTF-8."""
    with path.open("rb") as file:
        start = file.read(4096)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return start.startswith(b"\x93NUMPY")
    return b"\0\0" not in start[:16]


def _resolved(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve() would raise on a loop of links
