"""Devices to deploy to: phones behind a stand-in for adb, and a real sshd on loopback."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

TOOLS = ("cat", "chmod", "df", "dirname", "mkdir", "mv", "rm", "tail", "uname")
SETTINGS = ("ANDROID_SERIAL", "EXECUTORCH_ROOT", "LLM_DEVICE_DIR", "LLM_DEVICE_RUNNER")
SETTINGS += ("ANDROID_NDK_ROOT", "ANDROID_NDK_HOME", "ANDROID_NDK", "ANDROID_HOME")
SETTINGS += ("ANDROID_SDK_ROOT", "GRADLE_USER_HOME", "LLM_QNN_ARCHIVE")


def require(installed, package):
    if not installed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {package}")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def deploy(*args, **options):
    command = [sys.executable, "-m", "llm.deploy", *map(str, args)]
    options.setdefault("input", "")
    return subprocess.run(command, capture_output=True, text=True, errors="replace", **options)


class Phones:
    """Puts the stand-in first on PATH, so that no real adb is ever asked."""

    def __init__(self, folder, patch):
        self.folder = folder / "phones"
        self.folder.mkdir()
        self.adb = folder / "bin/adb"
        command = [sys.executable, "-S", str(Path(__file__).with_name("adb_stand_in.py"))]
        script(self.adb, f'PHONES={shlex.quote(str(self.folder))} exec {shlex.join(command)} "$@"')
        patch.setenv("PATH", f"{self.adb.parent}:{os.environ['PATH']}")
        for name in SETTINGS:
            patch.delenv(name, raising=False)

    def attach(self, serial, soc="", state="device", machine=None, android=True, sysfs=None):
        """It has Android's own shell and tools, mksh and toybox, if this computer has them."""
        phone = self.folder / serial
        for name in ("bin", "data/local/tmp", "sys/devices/soc0"):
            (phone / name).mkdir(parents=True)
        (phone / "state").write_text(state)
        (phone / "bin/sh").symlink_to(shutil.which("mksh") or "/bin/sh")
        for tool in TOOLS:
            (phone / "bin" / tool).symlink_to(shutil.which("toybox") or shutil.which(tool))
        (phone / "bin/md5sum").symlink_to(shutil.which("md5sum"))  # Debian's toybox has a slow one
        if android:
            answers = f"ro.soc.model) echo '{soc}' ;; ro.build.version.sdk) echo 34 ;;"
            script(phone / "bin/getprop", f'case "$1" in {answers} esac')
        if machine:
            script(phone / "bin/uname", f"echo {machine}")
        for name, value in (sysfs or {}).items():
            (phone / "sys/devices/soc0" / name).write_text(f"{value}\n")
        return phone


def take_pushed(phone):
    """The names of the files pushed since the last call, without each run's own script."""
    log = phone / "pushed"
    names = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return [name for name in names if not name.startswith("tmp")]


@contextlib.contextmanager
def sshd(folder, patch, **environment):
    """Yields the URL of a server whose logins have `folder`/home as their home."""
    settings = " ".join(f'"{k}={v}"' for k, v in ({"HOME": folder / "home"} | environment).items())
    server, client = shutil.which("sshd", path="/usr/sbin:/usr/bin"), shutil.which("ssh")
    require(server and client, "openssh-server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # which the system's own service would make
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "home").mkdir()
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nAuthenticationMethods publickey\n"
        f"PermitUserRC no\nSetEnv {settings}\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
        f"UserKnownHostsFile {folder}/known\n"
    )
    script(folder / "bin/ssh", f'exec {client} -F {folder}/ssh_config "$@"')
    patch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
    for name in SETTINGS:
        patch.delenv(name, raising=False)
    log = folder / "log"
    log.touch()
    with subprocess.Popen([server, "-D", "-f", folder / "sshd_config", "-E", log]) as process:
        try:
            wait_until(lambda: "listening" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        finally:
            process.terminate()


def python_for(platform, folder):
    """conda-forge's, for win-64 or linux-aarch64."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    command = ["micromamba", "create", "-qy", "-p", folder, "--platform", platform]
    subprocess.run([*command, "-c", "conda-forge", "python=3.12"], check=True)
    return folder


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
