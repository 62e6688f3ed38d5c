"""QNN's libraries for a device. They are the user's own copies: none is part of this package."""

import importlib.metadata
import mmap
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.version import Version

from llm import console
from llm.artifact.container import Manifest
from llm.device.elf import needed_libraries
from llm.device.platforms import ANDROID, EMULATOR, LINUX, Platform
from llm.errors import UserError
from llm.files import cache_folder
from llm.qnn import sdk

_HTP = "libQnnHtp.so"
_WHEEL = "onnxruntime-qnn"
_BUILD_ID = re.compile(rb"v(\d+\.\d+\.\d+)\.\d{12}")  # v2.49.40.260810104044


def qnn_files(platform: Platform, target: Manifest) -> dict[str, Path]:
    """By their names on the device, for a file with this `target` in its manifest."""
    htp, wanted = target["htp"], target["qnn_version"]
    fix = f"set QNN_SDK_ROOT to Qualcomm's AI Runtime SDK (QAIRT), version {wanted} or newer"
    if platform == EMULATOR:
        folder = skels = sdk.library_folder()
    elif root := os.environ.get("QNN_SDK_ROOT"):
        folder = Path(root, "lib", platform.sdk_folder)
        if platform == LINUX and not folder.is_dir():  # an SDK for boards with another compiler
            folder = max(Path(root, "lib").glob("aarch64-oe-linux-*"), default=folder)
        skels = Path(root, "lib", f"hexagon-v{htp}", "unsigned")
    elif platform == ANDROID:
        raise UserError("QNN's libraries for Android come only with Qualcomm's SDK", fix)
    else:
        folder = skels = _linux_wheel()
    if platform == LINUX and folder != skels:
        fix += f", or unset it to use the libraries of the {_WHEEL} package"

    paths = [folder / _HTP, folder / "libQnnSystem.so"]
    if platform != EMULATOR:
        paths += [folder / f"libQnnHtpV{htp}Stub.so", skels / f"libQnnHtpV{htp}Skel.so"]
        if target["op_packages"]:  # QNN registers a package's CPU side in its compiler
            paths.append(folder / "libQnnHtpPrepare.so")
    if paths[0].is_file():  # before the others, which an old SDK lacks for a new HTP
        _check_version(paths[0], wanted, fix)
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is missing", fix)
    files = {path.name: path for path in paths}
    # The x86-64 wheel brings a C++ library of its own.
    return files | needed_libraries(paths, []) if platform == EMULATOR else files


def _check_version(library: Path, wanted: str, fix: str) -> None:
    version = _version(library)
    if not version:
        raise UserError(f"{library} holds no QNN version, so it is damaged or not Qualcomm's", fix)
    if Version(version) < Version(wanted):
        raise UserError(
            f"the file was compiled by QNN {wanted}, and {library} is older: {version}", fix
        )


def _version(library: Path) -> str | None:
    """Read from its bytes, since a library for another processor cannot be asked."""
    if not library.stat().st_size:
        return None
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        found = _BUILD_ID.search(data)
        return found[1].decode() if found else None


def _linux_wheel() -> Path:
    """The libraries of the aarch64 twin of the wheel that compiles here, fetched once."""
    fix = "set QNN_SDK_ROOT to Qualcomm's AI Runtime SDK (QAIRT)"
    try:
        version = importlib.metadata.version(_WHEEL)
    except importlib.metadata.PackageNotFoundError:
        raise UserError(f"{_WHEEL} is not installed", f"install it, or {fix}") from None
    folder = cache_folder() / f"{_WHEEL}-{version}-aarch64"
    if folder.is_dir():
        return folder
    console.say(f"download   {_WHEEL} {version} for aarch64, to {folder}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        command = [sys.executable, "-m", "pip", "download", f"{_WHEEL}=={version}", "--no-deps"]
        command += ["--only-binary=:all:", "--platform=manylinux_2_34_aarch64", f"--dest={work}"]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise UserError(
                f"cannot download {_WHEEL} for aarch64: {done.stderr.strip()[-300:]}",
                f"check that `python -m pip` works and reaches its index, or {fix}",
            )
        with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
            wheel.extractall(work)
        if not folder.is_dir():  # another deployment may have been quicker
            Path(work, "onnxruntime_qnn").rename(folder)
    return folder
