"""What the transforms share: how large each channel gets, and how to rescale one."""

import torch
from torch import Tensor

from llm.model.graph import Node
from llm.quant.outliers import token_weights

_SPREAD = 1e3  # no channel is rescaled by more, so that a dead one cannot blow up


class Channels(dict[str, Tensor]):
    """A walker's hook that keeps each channel's peak and energy, around every layer."""

    def __call__(self, node: Node, x: Tensor) -> Tensor:
        if node.op in ("linear", "linear_input", "rms_norm"):
            rows = x.flatten(0, -2)
            squares = rows.square()
            weights = token_weights(squares.sum(1).sqrt()).square()
            seen = self.get(node.name, torch.zeros(4, rows.shape[1]))
            reach = torch.maximum(seen[:2], torch.stack([rows.amax(0), -rows.amin(0)]))
            sums = torch.stack([seen[2] + weights @ squares, seen[3] + len(rows)])
            self[node.name] = torch.cat([reach, sums])
        return x

    def reach(self, name: str) -> Tensor:
        """How far each channel goes above zero, and how far below."""
        return self[name][:2]

    def peaks(self, name: str) -> Tensor:
        return self.reach(name).amax(0)

    def rms(self, name: str) -> Tensor:
        return (self[name][2] / self[name][3]).sqrt()


def levelling(sizes: Tensor, strength: float) -> Tensor:
    """Divisors that bring `sizes` together: wholly at a `strength` of 1, not at all at 0."""
    typical = sizes.median().clamp(min=sizes.max() / _SPREAD**2).clamp(min=1e-20)
    return (sizes / typical).clamp(1 / _SPREAD, _SPREAD) ** strength


def scale_outputs(weights: dict[str, Tensor], layer: str, factors: Tensor) -> None:
    """Multiplies the outputs of a linear layer or a norm, channel by channel."""
    for name in (f"{layer}.weight", f"{layer}.bias"):
        if name in weights:
            weights[name] = weights[name] * factors.reshape(-1, *[1] * (weights[name].ndim - 1))
