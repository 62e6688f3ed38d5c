"""Writes a choice of formats as a recipe."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import tomlkit

from llm.base import files
from llm.planning.recipe import Recipe
from llm.quant.tuning.budget import NOISE, Formats
from llm.spec.scheme import EMBEDDING, HEAD, last_match

SCHEME = "16a4w"


def write_tuned(recipe: Recipe, chosen: Formats, budget: str, output: Path) -> None:
    """`recipe` with the blocks' formats of `chosen`. What it says of other layers is kept."""
    own = recipe.weights.get(SCHEME, {})
    named = {name: last_match(name, {"*": ""}, own) for name in (EMBEDDING, HEAD)}
    table = {name: format for name, format in named.items() if format} | _patterns(chosen)
    weights = {**recipe.weights, SCHEME: table}
    tuned = replace(recipe, scheme=SCHEME, weights=weights, measured=False, shipped=False)
    defaults = asdict(Recipe(recipe.name, ""))
    with files.whole(output) as partial:
        partial.write_text(
            f"# [weights.{SCHEME}] was chosen by python -m llm.tune, for {budget}.\n"
            + tomlkit.dumps({k: v for k, v in asdict(tuned).items() if v != defaults[k]})
        )


def _patterns(chosen: Formats) -> dict[str, str]:
    """For each kind of layer, its commonest format and then the exceptions."""
    table = {}
    in_blocks = (name.split(".", 2)[2] for name in chosen if name.startswith("layers."))
    for kind in dict.fromkeys(in_blocks):
        layers = {name: format for name, format in chosen.items() if name.endswith(kind)}
        table[f"*.{kind}"] = usual = Counter(layers.values()).most_common(1)[0][0]
        for format in (format for format in NOISE if format != usual):
            numbers = [name.split(".")[1] for name in layers if layers[name] == format]
            if numbers:
                which = numbers[0] if len(numbers) == 1 else f"{{{','.join(numbers)}}}"
                table[f"layers.{which}.{kind}"] = format
    return table
