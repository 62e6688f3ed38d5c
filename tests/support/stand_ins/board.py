"""An ARM board under qemu: the runner that llm.deploy builds, Qualcomm's real libQnnSystem.so, and
the stand-ins of tests/support/stand_ins/arm for the NPU and FastRPC."""

import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import xxhash
from devices import SETTINGS, deploy, require, script
from paths import ROOT

from llm.device.build.wheels import twin
from llm.device.platforms import LINUX
from llm.qnn import sdk

SOURCES = Path(__file__).parent / "arm"
# The tools and the runner take minutes to get, so all tests, and later runs, share them.
CACHE = ROOT / "build/test-cache"
SYSROOT = "/usr/aarch64-linux-gnu"
BINARY_MAGIC = bytes.fromhex("cdab7856")  # starts the header that ExecuTorch puts before a binary


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    calls: list[str]

    @property
    def counts(self):
        return Counter(call.split()[0] for call in self.calls)

    def numbers(self, name):
        """The arguments of each call of this name."""
        calls = (call.split() for call in self.calls)
        return [tuple(map(int, call[1:])) for call in calls if call[0] == name]


class Board:
    def __init__(self, folder):
        self.qemu = shutil.which("qemu-aarch64")
        require(self.qemu, "qemu-user")
        require(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LLM_CACHE_DIR", str(CACHE))
            self.wheel = twin("onnxruntime-qnn", LINUX, "")
        self.folder, self.system = folder, folder / "system"
        qnn = folder / "sdk/lib/aarch64-oe-linux-gcc11.2"
        self._compile(
            "htp.cpp", qnn / "libQnnHtp.so", f'-DBUILD_ID="v{sdk.version()}.000000000000"'
        )
        self._compile("fastrpc.cpp", self.system / "libcdsprpc.so.1")
        self._compile("system.cpp", folder / "faulty/libQnnSystem.so")
        for path in self.wheel.glob("libQnn*.so"):
            if not (qnn / path.name).exists():
                (qnn / path.name).symlink_to(path)
        for htp in (68, 73, 75):
            (folder / f"sdk/lib/hexagon-v{htp}").mkdir()
            (folder / f"sdk/lib/hexagon-v{htp}/unsigned").symlink_to(self.wheel)
        server = [sys.executable, "-S", SOURCES / "emulator.py", sdk.library_folder()]
        script(folder / "emulator", f"exec {shlex.join(map(str, server))}")
        script(folder / "bin/uname", "echo aarch64")
        defines = [f'-DQEMU="{self.qemu}"', f'-DSYSROOT="{SYSROOT}"']
        self._compile("binfmt.c", folder / "binfmt.so", *defines, compiler="cc")
        # A login on the board has this environment.
        self.environment = {
            "PATH": f"{folder}/bin:{os.defpath}",
            "LD_PRELOAD": str(folder / "binfmt.so"),
            "LD_LIBRARY_PATH": str(self.system),
            "STAND_IN_EMULATOR": str(folder / "emulator"),
            "STAND_IN_SYSTEM": str(self.wheel / "libQnnSystem.so"),
            "STAND_IN_TWINS": str(folder / "twins"),
        }
        (folder / "twins").mkdir()
        self._bundles = {}

    @staticmethod
    def _compile(source, library, *flags, compiler="aarch64-linux-gnu-g++"):
        library.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *flags]
        flags += ["-std=gnu++17", "-fvisibility=hidden"] if source.endswith(".cpp") else []
        subprocess.run([compiler, SOURCES / source, *flags, "-o", library], check=True)

    def add_twin(self, pte):
        """Lets a device build run, on the binaries of this emulator build with its settings."""
        data = pte.read_bytes()
        for start in range(0, len(data), 4096):
            if data.startswith(BINARY_MAGIC, start):
                size = int.from_bytes(data[start + 12 : start + 20], "little")
                binary = data[start + 256 :][:size]
                (self.folder / "twins" / xxhash.xxh64_hexdigest(binary)).write_bytes(binary)

    def attach(self, phones, serial, soc):
        """Puts it behind adb, and returns its folder. Its shell also reads the file `settings`."""
        folder = phones.attach(serial, android=False, sysfs={"machine": soc})
        (folder / "settings").touch()
        environment = self.environment | {"HOME": folder / "home"}
        exports = shlex.join(f"{name}={value}" for name, value in environment.items())
        body = f'export {exports}\n. {shlex.quote(str(folder))}/settings\nexec /bin/sh "$@"'
        script(folder / "bin/sh", body)
        return folder

    def deploy(self, *arguments, stand_in=True):
        environment = {k: v for k, v in os.environ.items() if k not in (*SETTINGS, "QNN_SDK_ROOT")}
        environment["LLM_CACHE_DIR"] = str(CACHE)
        if stand_in:
            environment["QNN_SDK_ROOT"] = str(self.folder / "sdk")
        done = deploy(*arguments, env=environment)
        assert done.returncode == 0, done.stderr
        return done

    def bundle(self, pte):
        if pte not in self._bundles:
            folder = self.folder / f"bundle{len(self._bundles)}"
            self.deploy(pte, "--bundle", folder, "--platform", "aarch64-linux")
            self._bundles[pte] = folder
        return self._bundles[pte]

    def run(self, bundle, *flags, **environment):
        return self.shell(["sh", bundle / "run.sh", *flags], **environment)

    def shell(self, command, **environment):
        log = self.folder / "calls"
        log.write_text("")
        done = subprocess.run(
            ["sh", "-c", '"$@"', "sh", *map(str, command)],
            env=self.environment | {"STAND_IN_LOG": str(log)} | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        assert "broken rule" not in done.stderr, done.stderr
        return Outcome(done.returncode, done.stdout, done.stderr, log.read_text().splitlines())
