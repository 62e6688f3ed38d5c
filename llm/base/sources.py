"""Digests of source code, for cache keys: a result is reused only while its code is unchanged."""

import ast
import sys
import sysconfig
from pathlib import Path

import xxhash

from llm.base import files

# Code in these folders, or in none, is not the user's.
NOT_THE_USERS = (
    f"{files.PACKAGE}/",
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    "<",
)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
# These cannot change a stage's result, but through the token ids, which its key holds anyway.
_UNKEYED = ("llm.base", "llm.corpus", "llm.runtime", "llm.text")


def kit_code(module: str) -> str:
    """Of one of our modules and what it imports of ours, without comments and docstrings."""
    trees: dict[str, str] = {}
    waiting = [module]
    for name in waiting:  # which grows
        stem = files.PACKAGE.parent.joinpath(*name.split("."))
        found = [path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]
        if name in trees or not found or not name.startswith("llm.") or name.startswith(_UNKEYED):
            continue
        tree = ast.parse(found[0].read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
                del node.body[0]
            if isinstance(node, ast.Import):
                waiting += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                waiting += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        trees[name] = ast.dump(tree)
    return xxhash.xxh3_128_hexdigest(repr(sorted(trees.items())).encode())


def users_code() -> list[str]:
    """Of each loaded file that is the user's own: plugins, what they import, and the script."""
    names = {vars(module).get("__file__") for module in list(sys.modules.values()) if module}
    own = (Path(name) for name in names if name and not name.startswith(NOT_THE_USERS))
    return sorted(files.digest(path) for path in own if path.is_file())
