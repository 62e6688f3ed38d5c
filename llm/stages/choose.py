"""Chooses the format of each layer that the recipe leaves open, by how much its rounding hurts."""

import json
import statistics
from collections import Counter
from dataclasses import asdict, replace

from llm.base import console
from llm.base.cache import CacheDir
from llm.base.sources import kit_code
from llm.quant.tuning.budget import CostModel, Formats
from llm.quant.tuning.sensitivity import sensitivities
from llm.simulation.model import Model

_CODE = kit_code(sensitivities.__module__)
TOKENS = 2048
_LENGTH = 128  # of each sequence
_HARMLESS = 0.01  # of the mean cost: such a layer is not widened just to use up the budget


def choose_formats(model: Model, lpbq: bool) -> Model:
    """`lpbq` says whether the SoC has it."""
    if not (layers := model.settings.open_layers):
        return model
    costs, cost_model = layer_costs(model, TOKENS), CostModel(model.config, model.settings)
    least = _HARMLESS * statistics.mean(costs.values())
    costs = {name: costs[name] * (costs[name] > least) for name in layers}
    chosen = cost_model.allocate(costs, cost_model.usual_budget(), lpbq)
    say_choice({name: chosen[name] for name in layers}, cost_model.of(chosen).bits)
    return model.with_settings(replace(model.settings, weights=chosen, open_layers=()))


def say_choice(chosen: Formats, bits: float) -> None:
    counts = ", ".join(f"{n} {format}" for format, n in Counter(chosen.values()).most_common())
    console.say(f"formats    {counts}: {bits:.2f} bits a weight in the blocks")


def layer_costs(model: Model, tokens: int) -> dict[str, float]:
    """The KL that each layer would add as `int4`, on that many tokens of the calibration text."""
    everything = [name for name in model.settings.weights if name.startswith("layers.")]
    narrow = CostModel(model.config, model.settings).narrowest(everything)
    settings = replace(model.settings, weights=narrow)
    sequences = model.calibration.sample(_LENGTH, min(tokens, settings.calibration_tokens))
    inputs = {
        "checkpoint": model.checkpoint.fingerprint(),
        "code": [_CODE, model.code_key],
        "settings": [asdict(settings.methods), settings.inputs],
        "text": [model.prefix_id, sequences],
    }
    cached = CacheDir.of("sensitivity", model.name, inputs)
    with cached.locked():
        entry = cached.get(
            "costs",
            lambda path: path.write_text(
                json.dumps(sensitivities(model.prepared, settings, sequences))
            ),
        )
    return dict(json.loads(entry.path.read_text()))
