"""Windows, as far as wine is one: the bundles that llm.deploy makes for it, and test programs."""

import contextlib
import os
import shutil
import subprocess

import pytest
from board import CACHE
from devices import SETTINGS, deploy, require

from llm.device.build.cross_build import build_runner
from llm.device.build.toolchains import choose_toolchain
from llm.device.platforms import WINDOWS_X64


def windows_bundle(pte, folder, platform="windows-x64", *flags, status=0):
    environment = {k: v for k, v in os.environ.items() if k not in (*SETTINGS, "QNN_SDK_ROOT")}
    environment["LLM_CACHE_DIR"] = str(CACHE)
    done = deploy(pte, "--bundle", folder, "--platform", platform, *flags, env=environment)
    assert done.returncode == status, done.stderr
    return done.stderr if status else folder


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self, prefix):
        self.drive = prefix / "drive_c"
        self.environment = os.environ | {
            "WINEPREFIX": str(prefix),
            "WINEDEBUG": "-all",
            # It would offer to download the first two, and Python's use of the third crashes it.
            "WINEDLLOVERRIDES": "mscoree,mshtml,wbemprox=",
            "LC_ALL": "C.UTF-8",
        }
        for name in ("QNN_SDK_ROOT", "DISPLAY", "PYTHONPATH"):
            self.environment.pop(name, None)

    def start(self, *command, **options):
        return subprocess.Popen(["wine", *map(str, command)], env=self.environment, **options)

    def run(self, *command, stdin="", status=0, **options):
        done = subprocess.run(
            ["wine", *map(str, command)],
            env=self.environment,
            input=stdin.encode(),
            capture_output=True,
            timeout=120,
            **options,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode(errors="replace")
        assert done.returncode == status, done.stderr
        return done


@contextlib.contextmanager
def started_wine(prefix):
    """Its server stays up meanwhile, which saves seconds for each program."""
    require(
        shutil.which("wine") and shutil.which("wineserver"), "wine, wine64 and wine64-preloader"
    )
    prefix.mkdir(exist_ok=True)
    wine = Wine(prefix)
    quiet = {"env": wine.environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wineserver", "--persistent"], check=True, **quiet)
    try:
        subprocess.run(["wine", "cmd", "/c", "exit"], check=True, **quiet)  # which sets it up
        yield wine
    finally:
        subprocess.run(["wineserver", "--kill"], **quiet)


def compile_for_windows(output, *arguments):
    """With the flags of the runner's own build, so that zig builds its libraries only once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLM_CACHE_DIR", str(CACHE))
        zig = choose_toolchain(WINDOWS_X64, cpu_ops=False).environment
        built = build_runner(WINDOWS_X64, cpu_ops=False).parent
    flags = ["-target", zig["ZIG_TARGET"], "-g0", "-O3", "-DNDEBUG", "-s", f"-L{built}"]
    flags += [
        "-Wall",
        "-Wextra",
        "-Werror",
    ]
    command = [zig["ZIG"], "c++", *flags, *map(str, arguments), "-o", output]
    subprocess.run(command, env=os.environ | zig, check=True)
    return output
