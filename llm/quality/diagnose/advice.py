"""From the worst tensors to the setting that would mend them."""

from collections.abc import Sequence
from dataclasses import asdict

from llm.quality.diagnose.layers import TensorError, worst
from llm.simulation.model import Model
from llm.spec.scheme import HEAD

_NAMED = 5
_CLIPPED = 1e-3  # rounding alone explains the error of a tensor with a smaller share


def culprits(errors: Sequence[TensorError]) -> list[str]:
    return [
        f"{e.name}: {e.alone_db:.1f} dB in {e.bits} bits, {e.clipped:.2%} clipped"
        for e in worst(errors, _NAMED)
    ]


def remedies(model: Model, errors: Sequence[TensorError]) -> list[str]:
    """For the worst tensor first."""
    settings = model.settings
    changes: dict[str, list[str]] = {}  # what to do -> the recipe's lines, if any
    for error in worst(errors, _NAMED):
        action, lines = _remedy(model, error)
        changes[action] = sorted({*changes.get(action, ()), *lines})
    advice = [f"{action} {', '.join(lines)}".strip() for action, lines in changes.items()]
    off = [name for name, on in asdict(settings.methods).items() if on is False]
    off = [name for name in off if name != "gptq" or settings.scheme == "16a4w"]
    off = [name for name in off if name != "rescore_head" or settings.format(HEAD).bits == 4]
    if off and settings.block == "standard":
        advice.append(f"under [methods] in the recipe, switch on {', '.join(off)}")
    return advice


def _remedy(model: Model, error: TensorError) -> tuple[str, list[str]]:
    scheme = model.settings.scheme
    if error.kind == "weight":
        if error.bits == 16:
            return "check the checkpoint: even 16 bits do not hold its weights", []
        line = f'"{error.name.removesuffix(".weight")}" = "int{2 * error.bits}"'
        return f"under [weights.{scheme}] in the recipe, set", [line]
    if error.clipped > _CLIPPED or error.bits == 16:
        return "give --calibration text like that which the model will meet, and enough of it", []
    # Only the cache, and the inputs and outputs of linear layers, can have 8 bits.
    graph = model.graphs.head if error.layer is None else model.graphs.block(error.layer)
    scope = error.name.removesuffix(error.tensor)
    layers = [
        scope + n.name for n in graph.of("linear") if error.tensor in (n.name, n.args[0].name)
    ]
    if not layers:
        return "use --kv-bits 16, on a SoC with HTP V73 or newer", []
    return f"under [inputs.{scheme}] in the recipe, set", [f'"{name}" = 16' for name in layers]
