"""How a sound build compares with others of its scheme, and which setting would gain the most."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from llm.quality.measure.compare import window_states
from llm.quality.measure.metrics import Tally, row_terms
from llm.quality.measure.text import Window, share_out
from llm.quant.encoding import Encoding
from llm.quant.tuning.budget import CostModel
from llm.simulation.layerwise import Simulation
from llm.simulation.parts import Parts
from llm.spec.scheme import HEAD
from llm.spec.settings import Settings, parameters
from llm.spec.socs import Soc

# KL on the kit's held-out text, by scheme and parameters: the default builds of docs/benchmarks.md.
_USUAL = {
    "16a16w": {135e6: 0.00008},
    "16a8w": {135e6: 0.0012},
    "8a8w": {135e6: 0.018},
    "16a4w": {135e6: 0.05, 360e6: 0.066, 1.7e9: 0.061, 3.1e9: 0.037},
}
_ALIKE = 1.5  # models and texts differ by this factor
_EFFORT_SAVES = 0.07  # of the KL that the weights cause
_TOKENS = 256  # enough to tell the shares of the error apart
_WIDER = {4: ("16a8w", "int8"), 8: ("16a16w", "int16")}


class _Change(NamedTuple):
    saved: float  # of the KL
    setting: str
    slower: float = 1  # in cycles of a decode step


def outlook(simulation: Simulation, soc: Soc, windows: Sequence[Window], kl: float) -> list[str]:
    """`kl` is the simulation's from float, on `windows`."""
    model = simulation.quantized.model
    scheme, count = model.settings.scheme, parameters(model.config)
    size, usual = min(_USUAL[scheme].items(), key=lambda row: abs(math.log(row[0] / count)))
    if kl > _ALIKE * usual:
        standing = f"worse than usual, by {kl / usual:.1f} times"
    else:
        standing = "as usual" if kl > usual / _ALIKE else "better than usual"
    lines = [
        f"the build is {standing}: {scheme} gives a KL of about {usual:g} on mixed text, at "
        f"the nearest size measured ({size / 1e9:.2g} B parameters)"
    ]
    changes = [c for c in _changes(simulation, soc, windows, kl, usual) if c.saved > kl / 20]
    if best := max(changes, default=None):
        lines.append(f"{best.setting} would gain the most: {_gain(best, kl)}")
        free = max((change for change in changes if change.slower <= 1), default=best)
        if free is not best:
            lines.append(f"{free.setting} would gain {_gain(free, kl)}")
    return lines


def _gain(change: _Change, kl: float) -> str:
    price = f"{change.slower:.2f} times the" if change.slower > 1 else "no more"
    return f"an estimated {min(change.saved / kl, 0.99):.0%} less KL, for {price} cycles a token"


def _changes(
    simulation: Simulation, soc: Soc, windows: Sequence[Window], kl: float, usual: float
) -> Iterator[_Change]:
    model, settings = simulation.quantized.model, simulation.quantized.model.settings

    def slower(changed: Settings) -> float:
        before, after = (
            CostModel(model.config, s).of(s.weights).cycles for s in (settings, changed)
        )
        return after / before

    cache = {e for i in range(model.config.layers) for e in simulation.cache_encodings(i)}
    from_cache = _caused_by(simulation, windows, lambda e: e in cache)
    from_inputs = _caused_by(simulation, windows, lambda e: e not in cache)
    from_weights = kl - from_cache - from_inputs
    if soc.wide_matmul:
        yield _Change(from_cache, "--kv-bits 16", slower(replace(settings, kv_bits=16)))
    if settings.scheme == "8a8w":
        yield _Change(from_inputs, "--scheme 16a8w --kv-bits 8")
    bits = min(settings.format(name).bits for name in settings.weights if name != HEAD)
    if bits == 4 or (bits == 8 and soc.wide_matmul):
        scheme, format = _WIDER[bits]
        if scheme != settings.scheme:
            wide = replace(settings, weights=dict.fromkeys(settings.weights, format))
            left = min(_USUAL[scheme].values())
            flags = f"--scheme {scheme}" + " --kv-bits 8" * (settings.kv_bits == 8)
            yield _Change(from_weights - left, flags, slower(wide))
    if settings.effort == "normal" and settings.methods.gptq:
        yield _Change(_EFFORT_SAVES * from_weights, "--effort high")
    if model.calibration_files and not settings.mix_calibration and kl > _ALIKE * usual:
        yield _Change(from_weights - usual, "--mix-calibration")


def _caused_by(
    simulation: Simulation, windows: Sequence[Window], chosen: Callable[[Encoding], bool]
) -> float:
    """The KL that the `chosen` 8-bit tensors add to a simulation that rounds no other 8-bit ones,
    since those would magnify any difference. Independent errors add up, so that is about their
    share of the KL from float."""

    def rounding(narrow: Callable[[Encoding], bool]) -> Simulation:
        parts = simulation.encodings
        kept = [{n: e for n, e in own.items() if e.bits > 8 or narrow(e)} for own in parts]
        return replace(simulation, encodings=Parts.split(kept))

    runs = rounding(lambda _: False), rounding(chosen)
    if runs[0].encodings == runs[1].encodings:
        return 0
    some = share_out(windows, _TOKENS)
    ideal, real = (simulation.logits(torch.cat(window_states(run, some))) for run in runs)
    tally = Tally()
    tally.add(row_terms(ideal, real, torch.full([len(real)], -1)))
    return tally.figures()["kl"]
