"""A file for each model family. Each subclass of `Family` in this folder is found by itself."""

import functools
import importlib
import pkgutil

from llm.checkpoint.families.family import Family
from llm.spec.config import ModelConfig


@functools.cache
def families() -> dict[str, Family]:
    """By `model_type`."""
    found = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, Family) and value is not Family:
                found[value.model_type] = value()
    return found


def family_of(config: ModelConfig) -> Family:
    return families()[config.family]


def titles(conjunction: str) -> str:
    """All of them, as a list in a sentence."""
    *others, last = sorted({family.title for family in families().values()})
    return f"{', '.join(others)} {conjunction} {last}"
