"""Runs the C++ runner on a phone or a board, over adb or ssh."""

import argparse
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol


class Runner(Protocol):
    def run(self, args: list[str], send: Sequence[Path] = (), fetch: Sequence[Path] = ()) -> str:
        """Returns the runner's stdout. `args` has no --model, and names files by bare name."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="an adb serial or ssh://user@host[:port] (default: the attached device that matches)",
    )


def open_runner(pte: Path, device: str | None) -> AbstractContextManager[Runner]:
    """Deploys `pte` to the device, and yields its runner."""
    raise NotImplementedError
