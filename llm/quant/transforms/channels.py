"""What the transforms share: how large each channel gets, and how to rescale one."""

import torch
from torch import Tensor

from llm.model.graph import Node

_SPREAD = 1e3  # no channel is rescaled by more, so that a dead one cannot blow up


class ChannelPeaks(dict[str, Tensor]):
    """A walker's hook that keeps the largest magnitude in each channel, around every layer."""

    def __call__(self, node: Node, x: Tensor) -> Tensor:
        if node.op in ("linear", "linear_input", "rms_norm"):
            peaks = x.abs().flatten(0, -2).amax(0)
            self[node.name] = torch.maximum(peaks, self.get(node.name, peaks))
        return x


def levelling(sizes: Tensor, strength: float) -> Tensor:
    """Divisors that bring `sizes` together: wholly at a `strength` of 1, not at all at 0."""
    typical = sizes.median().clamp(min=sizes.max() / _SPREAD**2).clamp(min=1e-20)
    return (sizes / typical).clamp(1 / _SPREAD, _SPREAD) ** strength


def scale_outputs(weights: dict[str, Tensor], layer: str, factors: Tensor) -> None:
    """Multiplies the outputs of a linear layer or a norm, channel by channel."""
    for name in (f"{layer}.weight", f"{layer}.bias"):
        if name in weights:
            weights[name] = weights[name] * factors.reshape(-1, *[1] * (weights[name].ndim - 1))
