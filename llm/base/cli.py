"""What every command shares: its parser's look, and how it ends."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from llm.base.files import DISK_FULL, cache_folder
from llm.errors import UserError, printable

BUILD = "from llm.export; or a pack from llm.pack, as a folder or a hub id"  # as an argument's help


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def parser(command: str, description: str | None, example: str) -> argparse.ArgumentParser:
    return _Parser(
        prog=f"python -m llm.{command}",
        description=description,
        epilog=f"example:\n  python -m llm.{command} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
    )


def add_plugins(add: Callable[..., object], purpose: str) -> None:
    flag = {"dest": "plugins", "action": "append", "default": [], "metavar": "FILE"}
    add("--plugin", **flag, help=f"{purpose}; may be repeated")


def add_files(add: Callable[..., object], flag: str, purpose: str) -> None:
    several = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    add(flag, **several, help=f"{purpose}; may be repeated")


def add_calibration(add: Callable[..., object]) -> None:
    add_files(add, "--calibration", "your own calibration text")
    switch = {"action": "store_true", "default": None}  # None leaves it to the recipe
    add("--mix-calibration", **switch, help="use your text and the kit's corpus, half each")


class _Named(argparse.Action):
    """Gathers NAME=PATH in a dict."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, *_: Any
    ) -> None:
        name, _equals, path = value.partition("=")
        if not path or name in getattr(args, self.dest):
            raise argparse.ArgumentError(
                self, f"'{value}' is not NAME=PATH, with a name of its own"
            )
        setattr(args, self.dest, getattr(args, self.dest) | {name: path})


def add_adapters(add: Callable[..., object], required: bool = False) -> None:
    flag = {"dest": "adapters", "action": _Named, "default": {}, "required": required}
    purpose = "a LoRA adapter that requests can choose by NAME; may be repeated"
    add("--adapter", **flag, metavar="NAME=PATH", help=purpose)


def add_device(add: Callable[..., object]) -> None:
    purpose = "an adb serial or ssh://user@host[:port] (default: the attached device that matches)"
    add("--device", metavar="NAME", help=purpose)


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def run(main: Callable[[], int]) -> NoReturn:
    """Exits with the status of `main`. A user's mistake ends in a message, with no traceback."""
    # By default torch's idle threads spin, which on a busy computer slows it several times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if sys.platform == "win32":  # where a pipe would get the system's code page
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        status = main()
        sys.stdout.flush()
    except UserError as error:
        _fail(error)
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except UnicodeEncodeError as error:  # a library met a name that holds other bytes
        text = error.object[max(error.start - 60, 0) : error.end + 20]
        fix = "use a UTF-8 locale, and names and text that are UTF-8"
        _fail(UserError(f"'{text}' cannot be written as {error.encoding}", fix))
    except OSError as error:
        _fail(UserError(str(error), _make_room(error) if error.errno in DISK_FULL else ""))
    sys.exit(status)


def _make_room(error: OSError) -> str:
    """The fix for a full disk."""
    if not (name := error.filename2 or error.filename):  # a copy names its source first
        return f"free some space on the disk that is full: see df -h . {cache_folder()} $TMPDIR"
    folder = Path(os.fsdecode(name)).absolute().parent
    if folder.is_relative_to(cache_folder()):
        return "free some space, or move the cache with LLM_CACHE_DIR; finished work is kept"
    return f"free some space on the disk of {folder}, or write to another; finished work is kept"


def _fail(error: UserError) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(1)
