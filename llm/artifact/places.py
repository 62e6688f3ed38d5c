"""Keeps this computer's folders out of a .pte, which is shipped to strangers.

A file names its inputs by a path from its own folder, or by name alone if that path would pass
through the root or the folder of all homes. The cache remembers the whole path, beside the weights.
Inputs that would share a name are numbered: ./data.txt, ./2/data.txt.
"""

import itertools
import os
from pathlib import Path

import xxhash

from llm.base.cache import CacheDir


def shorten(name: str, pte: Path, weights_key: str, soc: str, taken: dict[str, str]) -> str:
    """What is no absolute path, such as a Hugging Face id, stays as it is.

    `taken` gathers the short names in this file, with the path that each stands for.
    """
    if not os.path.isabs(name):
        return name
    folder = pte.parent.resolve()
    near = Path(os.path.commonpath([name, folder])) not in Path.home().parents
    rest = os.path.relpath(name, folder) if near else Path(name).name
    numbered = (f"./{number}/{Path(name).name}" for number in itertools.count(2))
    for short in itertools.chain([f"./{rest}"], numbered):
        # `locate` looks beside the file first, where it must not find another input.
        beside = os.path.normpath(folder / short)
        if (beside == name or not os.path.exists(beside)) and taken.setdefault(short, name) == name:
            break
    with (weights := CacheDir(weights_key)).locked():
        weights.put(_entry(short, soc), lambda path: path.write_bytes(os.fsencode(name)))
    return short


def locate(name: str, pte: Path, weights_key: str, soc: str) -> str:
    """The inverse of `shorten`, as far as this computer allows."""
    if not name.startswith("./"):
        return name
    if os.path.exists(beside := os.path.normpath(pte.parent.resolve() / name)):
        return beside
    remembered = CacheDir(weights_key).find(_entry(name, soc))
    return os.fsdecode(remembered.path.read_bytes()) if remembered else name


def _entry(name: str, soc: str) -> str:
    """Builds for several SoCs share their weights, but not their op packages."""
    return f"place-{xxhash.xxh3_64_hexdigest(os.fsencode(soc + name))}"
