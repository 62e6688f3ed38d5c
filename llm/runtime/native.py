"""Where the compiled runner is: in the installed package, or in a checkout's build folder."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from llm.base.files import PACKAGE
from llm.errors import UserError

_PREFIXES = (PACKAGE / "_native", PACKAGE.parent / "build")


class NotBuiltError(UserError):
    pass


def _find(relative: str) -> Path:
    for prefix in _PREFIXES:
        if (prefix / relative).is_file():
            return prefix / relative
    raise NotBuiltError(
        f"the C++ runner is not built ({relative} is missing)",
        "run `make build` in the checkout, or install the package with `pip install .`",
    )


def runner_path() -> Path:
    return _find("bin/qnn_llama_runner")


def chat_ids_path() -> Path:
    return _find("bin/qnn_llama_chat_ids")


def library_path() -> Path:
    return _find("lib/libqnn_llama.so")


def command_path() -> Path:
    """The runner as a library, whose `main` runs in the caller's process."""
    return _find("lib/libqnn_llama_command.so")


def c_struct(**fields: Any) -> Any:
    """A ctypes structure with these fields."""
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def main() -> None:
    """The `qnn_llama_runner` on PATH: becomes the binary, which must stay near its libraries."""
    try:
        os.execv(runner_path(), ["qnn_llama_runner", *sys.argv[1:]])
    except UserError as error:
        sys.exit(f"error: {error}")
