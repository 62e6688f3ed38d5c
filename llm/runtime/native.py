"""Where the compiled runner is: in the installed package, or in a checkout's build folder."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm.base.files import PACKAGE
from llm.base.host import WINDOWS
from llm.errors import UserError

RUNNER = "qnn_llama_runner.exe" if WINDOWS else "qnn_llama_runner"
NAMED_LIBRARIES = "QNN_LLAMA_OP_PACKAGES"  # the variable that lists those that it may load
_PREFIXES = (PACKAGE / "_native", PACKAGE.parent / "build")


class NotBuiltError(UserError):
    pass


def named_libraries() -> list[Path]:
    return [Path(path) for path in os.environ.get(NAMED_LIBRARIES, "").split(":") if path]


def _find(relative: str) -> Path:
    for prefix in _PREFIXES:
        if (prefix / relative).is_file():
            return prefix / relative
    raise NotBuiltError(
        f"the C++ runner is not built ({relative} is missing)",
        "run `make build` in the checkout, or install the package with `pip install .`",
    )


def runner_path() -> Path:
    return _find(f"bin/{RUNNER}")


def chat_ids_path() -> Path:
    return _find("bin/qnn_llama_chat_ids")


def library_path() -> Path:
    return _find("bin/qnn_llama.dll" if WINDOWS else "lib/libqnn_llama.so")


def command_path() -> Path:
    """The runner as a library, whose `main` runs in the caller's process."""
    return _find("lib/libqnn_llama_command.so")


def c_struct(**fields: Any) -> Any:
    """A ctypes structure with these fields."""
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def call_runner(flags: Sequence[str | Path]) -> int:
    """Returns its exit status. Ctrl-C is left to it, so that it finishes its step and saves."""
    signal.signal(signal.SIGINT, lambda *_: None)
    status = subprocess.call([runner_path(), *flags])
    return status if status >= 0 else 128 - status


def main() -> None:
    """The `qnn_llama_runner` on PATH: becomes the binary, which must stay near its libraries."""
    try:
        if WINDOWS:  # where exec would return to the shell while the runner goes on
            sys.exit(call_runner(sys.argv[1:]))
        os.execv(runner_path(), ["qnn_llama_runner", *sys.argv[1:]])
    except UserError as error:
        sys.exit(f"error: {error}")
