"""Shrinks in `up_proj` the channels whose gate-times-up product peaks, and grows them in
`down_proj`. That product is the widest tensor of a block. This is SmoothQuant's migration of
outliers into the weights (Xiao et al., arXiv 2211.10438), with factors that are searched.

What the product gains, `down_proj` loses, and the right balance depends on the width of both. So
several sets of factors are tried, and the one with the least expected noise is kept. Channels
that peak below zero are negated, so that the range is wide on one side only.
"""

import torch
from torch import Tensor

from llm.quant.transforms.channels import Channels, levelling, scale_outputs
from llm.quant.transforms.rotate_mlp import for_rotated_input
from llm.quant.weights import choose_grid
from llm.spec.layers import HADAMARD
from llm.spec.scheme import WeightFormat

_PRODUCT = "mlp.down_proj.input"
# Activations get headroom, GPTQ removes part of the weights' noise, and only the former's noise
# parts HTP from the simulation. So their steps count as this much larger.
_CAUTION = 4
_QUIET = 0.3  # of the mean energy: GPTQ's damping hides a channel with less
_ROWS = 128  # of down_proj: enough to judge by


def scale_mlp(
    weights: dict[str, Tensor],
    channels: Channels,
    format: WeightFormat,
    bits: dict[str, int],
    rotated: bool,
    *alike: dict[str, Tensor],
) -> None:
    """`format` is that of `down_proj`, and `bits` the input width of each linear layer. If the
    product will be `rotated`, `down_proj` meets its channels mixed. `alike` get its factors."""
    down = weights["mlp.down_proj.weight"]
    sample = down[:: max(1, len(down) // _ROWS)]
    columns = down.square().mean(0).sqrt().clamp(min=1e-12)
    peaks, rms, up = channels.peaks(_PRODUCT), channels.rms(_PRODUCT), "mlp.up_proj"
    reach = channels.reach(_PRODUCT)
    gates = rms / channels.rms(up).clamp(min=1e-12)

    def noise(divisors: Tensor) -> float:
        """In an output of `down_proj`: from its weights, from the product, and from `up_proj`."""
        scaled, energy = sample * divisors, (rms / divisors).square()
        if rotated:  # among mixed channels, GPTQ moves errors to the quiet ones
            scaled = for_rotated_input(scaled)
            energy = (energy + _QUIET * energy.mean()).log().mean().exp().expand(len(energy))
        steps = choose_grid(scaled, format).steps().square().mean(0)
        total = steps @ energy.reshape(len(steps), -1).sum(1)
        for ends, gains, width in (
            (reach.sort(0).values, columns, bits[HADAMARD if rotated else "mlp.down_proj"]),
            (channels.peaks(up).expand(2, -1), columns * gates, bits[up]),
        ):
            step = _CAUTION * (ends / divisors).amax(1).sum() / 2**width
            total += (step * gains * divisors).square().sum()
        return total.item()

    bases = [levelling(rms / columns, strength) for strength in (0, 0.25, 0.5)]
    bases += [levelling(rms, strength) * levelling(1 / columns, 1) for strength in (0, 0.25)]
    bases += [levelling(channels.peaks(up), 1)]
    candidates = [
        torch.maximum(base, peaks / (peaks / base).max().clamp(min=1e-20) * 2**halvings)
        for base in bases
        for halvings in range(9)
    ]
    divisors = min(candidates, key=noise) * torch.where(reach[0] < reach[1], -1, 1)
    for own in (weights, *alike):
        scale_outputs(own, up, 1 / divisors)
        own["mlp.down_proj.weight"] = own["mlp.down_proj.weight"] * divisors
