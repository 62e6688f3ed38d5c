"""The scripts of a bundle, which start the runner and the server from any folder."""

import re
import shlex
from collections.abc import Sequence

from llm.device.platforms import ANDROID, Platform
from llm.runtime.native import NAMED_LIBRARIES

MARK = "Written by llm.deploy."
SERVER_ARCHIVE = "server.zip"
UNIT = "qnn-llm@.service"

_RUN_USAGE = 'It takes the runner\'s flags: {start} --prompt "Hello"'
_SERVE_USAGE = "It takes llm.serve's flags: {start} --host 0.0.0.0"
# The runner itself tells FastRPC where the skel is.
_SH = """\
#!{shell}
# {mark} {usage}
here=$(CDPATH= cd "$(dirname "$0")" && pwd) || exit
export LD_LIBRARY_PATH="$here${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
unset QNN_SDK_ROOT
{packages}[ -x "$here/{runner}" ] || chmod +x "$here/{runner}"
exec {command} "$@"
"""
_CMD = """\
@echo off
rem {mark} {usage}
setlocal
set QNN_SDK_ROOT=
{command} %*
exit /b %errorlevel%
"""
# An installer for Windows may put only the launcher `py` on the path.
_FIND_PYTHON = 'if not defined PYTHON (py -V >nul 2>&1 && set "PYTHON=py" || set "PYTHON=python")\n'

UNIT_TEXT = f"""\
# {MARK} It starts the server at boot. In this folder, run:
#   loginctl enable-linger
#   mkdir -p ~/.config/systemd/user && cp {UNIT} ~/.config/systemd/user
#   systemctl --user enable --now "qnn-llm@$(systemd-escape --path "$PWD")"
[Unit]
Description=qnn-llm's server in %f

[Service]
ExecStart=/bin/sh "%f/serve.sh" --host 0.0.0.0
Restart=on-failure
RestartSec=5
NoNewPrivileges=yes

[Install]
WantedBy=default.target
"""


def model_name(platform: Platform, name: str) -> str:
    """In the bundle. cmd reads a script in the console's code page, so it can name only ASCII."""
    return re.sub(r"[^\w .+-]", "_", name, flags=re.ASCII) if platform.windows else name


def run_script(platform: Platform, model: str, libraries: Sequence[str] = ()) -> str:
    """`libraries` are those of the model's op packages."""
    runner, model = _beside(platform, platform.runner), _beside(platform, model)
    return _script(platform, "run", _RUN_USAGE, f"{runner} --model {model}", libraries)


def serve_script(platform: Platform, model: str, libraries: Sequence[str] = ()) -> str:
    """With -I and -S, nothing that is installed on the device replaces a part of the server."""
    python = f'{_FIND_PYTHON}"%PYTHON%"' if platform.windows else '"${PYTHON:-python3}"'
    archive, model = _beside(platform, SERVER_ARCHIVE), _beside(platform, model)
    return _script(platform, "serve", _SERVE_USAGE, f"{python} -I -S {archive} {model}", libraries)


def start_words(platform: Platform, script: str) -> str:
    """What a user types to start a script."""
    return script if platform.windows else f"sh {shlex.quote(script)}"


def _beside(platform: Platform, name: str) -> str:
    return f'"%~dp0{name}"' if platform.windows else f'"$here"/{shlex.quote(name)}'


def _script(
    platform: Platform, stem: str, usage: str, command: str, libraries: Sequence[str]
) -> str:
    usage = usage.format(start=start_words(platform, platform.script(stem)))
    if platform.windows:
        return _CMD.format(mark=MARK, usage=usage, command=command).replace("\n", "\r\n")
    shell = "/system/bin/sh" if platform == ANDROID else "/bin/sh"
    paths = ":".join(_beside(platform, name) for name in libraries)
    packages = paths and f"export {NAMED_LIBRARIES}={paths}\n"
    words = {"runner": platform.runner, "packages": packages, "command": command}
    return _SH.format(shell=shell, mark=MARK, usage=usage, **words)
