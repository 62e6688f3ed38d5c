"""From the model that a user names to its recipe."""

import difflib
import os
import re
from pathlib import Path

from llm.base import console, files
from llm.checkpoint.families import titles
from llm.errors import UserError
from llm.planning.recipe import Recipe, read_recipe, shipped


def find_recipe(model: str) -> Recipe:
    """`model` is a recipe's name or file, a Hugging Face id, or a checkpoint's path."""
    files.require_utf8(model)
    path = Path(os.path.expanduser(model))
    if path.suffix.lower() == ".toml":
        return read_recipe(path)
    recipes = shipped()
    if "/" not in model:
        for name, file in recipes.items():
            if _spells(model, name):
                if path.is_dir():
                    console.warn(f"using the recipe {name}; for the folder, write ./{model}")
                return read_recipe(file)
    if os.path.exists(path):
        files.require_utf8(path.resolve())
        return Recipe(path.resolve().name, model)
    if "/" in model:
        by_source = (
            r for r in map(read_recipe, recipes.values()) if r.source.lower() == model.lower()
        )
        return next(by_source, Recipe(path.name, model))
    # Only a name of the same family is a likely typo: gemma3-1b is not llama3.2-1b.
    family = difflib.get_close_matches(_family(model), set(map(_family, recipes)), n=1, cutoff=0.7)
    kin = [name for name in recipes if _family(name) in family]
    close = difflib.get_close_matches(model.lower(), kin, n=1, cutoff=0.5)
    raise UserError(
        f"'{model}' is no recipe, file, folder or Hugging Face id"
        + (f"; did you mean {close[0]}?" if close else ""),
        f"python -m llm.export --list shows the recipes. Name any other model of the supported "
        f"families ({titles('and')}) by its folder or Hugging Face id",
    )


def _spells(typed: str, name: str) -> bool:
    """Case and punctuation do not matter, but numbers do: 1_5b is 1.5b, and 15b is not."""

    def words(text: str) -> tuple[str, list[str]]:
        return re.sub(r"[-_. ]|instruct$", "", text.lower()), re.findall(r"\d+", text)

    decimals = re.findall(r"\d+\.\d+", typed)
    return words(typed) == words(name) and all(number in name for number in decimals)


def _family(name: str) -> str:
    return re.split("[^a-z]", name.lower())[0]
