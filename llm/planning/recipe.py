"""A recipe: every setting of an export. docs/recipes.md describes the keys."""

import difflib
import math
import os
import re
import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from llm.base import files
from llm.base.limits import TOO_DEEP, too_deep
from llm.errors import UserError
from llm.spec.methods import Methods
from llm.spec.scheme import SCHEMES, WEIGHT_FORMATS
from llm.spec.settings import TASKS

EFFORTS = ("normal", "high")
_MAX_BYTES = 2**18
_MAX_DOTS = 2000  # on a line: tomllib's time and memory grow with the square of a key's parts
_MAX_NUMBER = 2**24
_MAX_CHOICES = 4096  # that a pattern's braces stand for


@dataclass(frozen=True)
class Recipe:
    """`None` leaves a setting to `llm.planning.settings`, which knows the model and the SoC."""

    name: str
    source: str
    scheme: str | None = None
    kv_bits: int | None = None
    context: tuple[int, ...] | None = None
    prefill: int | None = None
    verify: int | None = None
    shards: int | None = None
    calibration_tokens: int | None = None
    block: str = "standard"
    plugins: tuple[str, ...] = ()
    measured: bool = False
    methods: Mapping[str, bool] = field(default_factory=dict)
    weights: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by scheme, by pattern
    inputs: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    mix_calibration: bool = False
    effort: str = "normal"
    cycle_budget: float = 1.1
    raw_text: bool = True
    adapters: Mapping[str, str] = field(default_factory=dict)  # name -> folder or Hugging Face id
    task: str | None = None
    shipped: bool = False  # ours, so its widths are defaults that adapt to the SoC and the weights

    def changed(self, where: str, /, **settings: Any) -> "Recipe":
        """With checked settings in place of its own; those that are `None` are left alone."""
        _known(settings, [f.name for f in fields(self) if f.name != "shipped"], "key", where)
        given = {k: _checked(k, v, where) for k, v in settings.items() if v is not None}
        return replace(self, **given)


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(files.shipped("recipes").glob("*.toml"))}


def read_recipe(path: Path) -> Recipe:
    try:
        recipe = Recipe(path.stem, "").changed(str(path), **_read_toml(path))
    except (OSError, ValueError, RecursionError) as error:
        why = TOO_DEEP if isinstance(error, RecursionError) else error
        fix = "a recipe is a TOML file in UTF-8, as docs/recipes.md describes"
        raise UserError(f"cannot read the recipe {path}: {why}", fix) from None
    if not recipe.source:
        raise UserError(f"{path} names no model", 'add source = "<Hugging Face id or folder>"')

    def located(source: str) -> str:
        beside = path.parent / os.path.expanduser(source)
        return str(beside.resolve()) if os.path.exists(beside) else source

    return replace(
        recipe,
        source=located(recipe.source),
        adapters={name: located(source) for name, source in recipe.adapters.items()},
        shipped=path in shipped().values(),
        plugins=tuple(str((path.parent / plugin).resolve()) for plugin in recipe.plugins),
    )


def _read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it has more than {_MAX_BYTES >> 10} KiB")
    text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    if any(line.count(".") > _MAX_DOTS for line in text.split("\n")):
        raise ValueError(f"a line has more than {_MAX_DOTS:,} dots")
    if too_deep(settings := tomllib.loads(text)):
        raise ValueError(TOO_DEEP)
    return settings


def _known(names: Iterable[Any], known: Iterable[Any], what: str, where: str) -> None:
    choices = list(known)
    for name in names:
        if name not in choices or type(name) is float:  # 8.0 equals 8
            spelt = [str(choice) for choice in choices]
            close = difflib.get_close_matches(str(name), spelt, n=1)
            hint = f"did you mean {close[0]}? " if close else ""
            raise UserError(
                f"{where}: unknown {what} {name!r}", f"{hint}choose from {', '.join(spelt)}"
            )


def _checked(key: str, value: Any, where: str) -> Any:
    def require(condition: bool, expected: str) -> None:
        if not condition:
            raise UserError(f"{where}: {key} must be {expected}, not {reprlib.repr(value)}")

    def all_are(values: Iterable[Any], kind: type) -> bool:
        return all(type(item) is kind for item in values)

    if key == "scheme":
        _known([value], SCHEMES, "scheme", where)
    elif key == "task":
        _known([value], TASKS, "task", where)
    elif key == "effort":
        _known([value], EFFORTS, "effort", where)
    elif key == "cycle_budget":
        require(type(value) in (int, float) and 1 <= value <= 2, "a number from 1 to 2")
    elif key == "kv_bits":
        require(type(value) is int and value in (8, 16), "8 or 16")
    elif key == "context":
        value = value if isinstance(value, list | tuple) else [value]
        sound = all_are(value, int) and 1 < min(value, default=0) <= max(value) <= _MAX_NUMBER
        require(sound, f"one or more lengths above 1, up to {_MAX_NUMBER:,}")
        return tuple(sorted(set(value)))
    elif key == "verify":
        require(type(value) is int and (value == 0 or 2 <= value <= 32), "0, or from 2 to 32")
    elif key in ("prefill", "shards", "calibration_tokens"):
        require(
            type(value) is int and 0 < value <= _MAX_NUMBER,
            f"a positive whole number, up to {_MAX_NUMBER:,}",
        )
    elif key == "plugins":
        require(isinstance(value, list | tuple) and all_are(value, str), "a list of Python files")
        return tuple(value)
    elif key in ("measured", "mix_calibration", "raw_text"):
        require(type(value) is bool, "true or false")
    elif key == "adapters":
        sound = type(value) is dict and all_are([*value, *value.values()], str)
        expected = "a table of names and folders (put a name with a dot in quotes)"
        require(sound and "\0" not in "".join(value.values()), expected)
    elif key == "methods":
        require(type(value) is dict and all_are(value.values(), bool), "a table of true or false")
        _known(value, [f.name for f in fields(Methods)], "method", where)
    elif key in ("weights", "inputs"):
        require(type(value) is dict and all_are(value.values(), dict), f"tables like [{key}.16a4w]")
        _known(value, SCHEMES, "scheme", where)
        choices = WEIGHT_FORMATS if key == "weights" else (8, 16)
        _known((v for t in value.values() for v in t.values()), choices, f"width of {key}", where)
        for pattern in (pattern for table in value.values() for pattern in table):
            sizes = (max(2, len(group.split(","))) for group in re.findall(r"\{([^{}]*)", pattern))
            require(math.prod(sizes) <= _MAX_CHOICES, f"patterns of at most {_MAX_CHOICES} choices")
    else:
        require(type(value) is str, "a string")
        require("\0" not in value, "free of NUL characters")
        require(key != "name" or bool(value.strip()), "a name for the file")
        files.require_utf8(value)
    return value
