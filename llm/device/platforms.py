"""The kinds of system that the runner is built for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    name: str  # of its CMake preset too
    title: str
    machine: str
    sdk_folder: str  # within the QNN SDK's lib/

    def __str__(self) -> str:
        return self.title


ANDROID = Platform("android", "Android", "aarch64", "aarch64-android")
LINUX = Platform("aarch64-linux", "aarch64 Linux", "aarch64", "aarch64-oe-linux-gcc11.2")
EMULATOR = Platform("emulator", "the emulator on x86-64", "x86_64", "x86_64-linux-clang")
PLATFORMS = {platform.name: platform for platform in (ANDROID, LINUX, EMULATOR)}


def platform_of(machine: str, android: bool) -> Platform | None:
    """`machine` is what `uname -m` prints."""
    if machine == ANDROID.machine:
        return ANDROID if android else LINUX
    return EMULATOR if machine == EMULATOR.machine else None
