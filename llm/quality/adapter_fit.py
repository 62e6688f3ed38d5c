"""Whether further adapters fit a finished build, whose ranks and encodings can no longer change."""

from collections.abc import Sequence
from typing import cast

from llm.artifact.manifest import Figures
from llm.errors import UserError
from llm.planning.adapters import block_ranks
from llm.quality.check import against_float, check_windows
from llm.quality.diagnose.layers import tensor_errors
from llm.quality.diagnose.verdict import max_kl
from llm.quality.measure.text import Window
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model

_ALIKE = 2  # times the base model's KL; beyond that, the ranges are searched for a cause


def _misfit(name: str, why: str) -> UserError:
    return UserError(
        f"the adapter {name} does not fit the file: {why}", "export again with all the adapters"
    )


def require_ranks(model: Model) -> None:
    room = model.settings.adapter_ranks
    for name, lora in model.adapters.items():
        for layer, rank in block_ranks(lora).items():
            if rank > room.get(layer, 0):
                has = f"has room for {room[layer]}" if layer in room else "takes no adapter there"
                raise _misfit(name, f"it has rank {rank} on {layer}, and the file {has}")


def require_fit(simulation: Simulation) -> dict[str, Figures]:
    """Measures each of the model's adapters as an export's check does, and returns the figures."""
    model = simulation.quantized.model
    for name in model.adapters:
        _require_factors(simulation, name)
    windows, limit, found = check_windows(model), max_kl(model.settings), {}
    usual = against_float(simulation, windows)["kl"]
    for name in model.adapters:
        adapted = simulation.with_adapter(name)
        found[name] = cast(Figures, against_float(adapted, windows))
        kl = found[name]["kl"]
        measured = f"its KL from float is {kl:.3g}, and the base model's is {usual:.3g}"
        if not kl <= limit:
            raise _misfit(name, f"{measured}. A sound build of this scheme stays under {limit:g}")
        if kl > _ALIKE * usual and (clipped := _most_clipped(adapted, windows)):
            raise _misfit(name, f"{measured}. {clipped}")
    return found


def _require_factors(simulation: Simulation, name: str) -> None:
    adapted = simulation.quantized.with_adapter(name)
    excess, where = max(
        (x.abs().max().item() / encodings[factor].high, f"layers.{layer}.{factor}")
        for layer, encodings in enumerate(simulation.encodings.blocks)
        for factor, x in adapted.factors(layer).items()
    )
    if excess > 1:  # A and B have the same peak, so their product has the square
        layer = where.rpartition(".")[0]
        raise _misfit(name, f"its update of {layer} is {excess**2:.2f} times what the range holds")


def _most_clipped(simulation: Simulation, windows: Sequence[Window]) -> str:
    """Of the 16-bit tensors, whose ranges are meant to clip nothing."""
    errors = tensor_errors(simulation, windows)
    clipped = [e for e in errors if e.kind == "activation" and e.bits == 16 and e.clipped]
    worst = min(clipped, key=lambda error: error.alone_db, default=None)
    return f"It takes {worst.name} out of its range" if worst else ""
