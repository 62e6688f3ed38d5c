"""Finds the runner that was built for a platform, and the libraries that it needs."""

import os
import re
from pathlib import Path

from llm import native
from llm.device.elf import needed_libraries, read_elf
from llm.device.platforms import EMULATOR, Platform, platform_of
from llm.errors import UserError

RUNNER = "qnn_llama_runner"


def named_runner(runner: Path | None) -> Path | None:
    """From --runner or LLM_DEVICE_RUNNER: the program, or the folder that it was built in."""
    if not runner and (name := os.environ.get("LLM_DEVICE_RUNNER")):
        runner = Path(name)
    if runner and runner.is_dir():
        return runner / RUNNER if (runner / RUNNER).is_file() else runner / "bin" / RUNNER
    return runner


def preset_runner(platform: Platform) -> Path | None:
    """In this package's checkout, or in the one that is the current folder."""
    checkouts = (Path(native.__file__).resolve().parents[1], Path.cwd())
    places = (root / "build" / platform.name / "bin" / RUNNER for root in checkouts)
    return next((path for path in places if path.is_file()), None)


def built_for(runner: Path) -> Platform:
    elf = read_elf(runner)
    platform = platform_of(elf.machine, elf.android)
    if not platform:
        raise UserError(f"{runner} is built for {elf.machine}", "build it for aarch64")
    return platform


def find_runner(platform: Platform, runner: Path | None) -> Path:
    runner = named_runner(runner)
    if platform == EMULATOR:
        runner, fix = runner or native.runner_path(), "leave out --runner and LLM_DEVICE_RUNNER"
    else:
        runner = runner or preset_runner(platform)
        fix = (
            f"build one with the CMake preset '{platform.name}', as docs/runner.md describes; "
            "if it is built elsewhere, name it with --runner or LLM_DEVICE_RUNNER"
        )
    if not runner:
        raise UserError(f"there is no runner for {platform}", fix)
    if (built := built_for(runner)) != platform:
        raise UserError(f"{runner} is built for {built}, not for {platform}", fix)
    return runner


def runner_files(runner: Path) -> dict[str, Path]:
    """By their names on the device. Android's programs have no run path to find libraries by."""
    home = runner.resolve().parent
    folders = [home, home.parent / "lib"]
    for root in filter(None, (_configured_root(home.parent), os.environ.get("EXECUTORCH_ROOT"))):
        folders += sorted({path.parent for path in Path(root).glob("lib*/**/*.so")})
    return {RUNNER: runner} | needed_libraries([runner], folders)


def _configured_root(build: Path) -> str | None:
    cache = build / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    found = re.search(r"^EXECUTORCH_ROOT:\w+=(.+)$", text, re.MULTILINE)
    return found[1] if found else None
