"""Rotates the residual stream, so that its few outlier channels no longer set its range, as in
QuaRot (Ashkboos et al., arXiv 2404.00456).

A norm without gains commutes with a rotation, so `fold_norms` must come first. The embedding's and
the head's rows take the same rotation.
"""

import torch
from torch import Tensor

from llm.quant.hadamard import rotate
from llm.spec.layers import LayerKind


class Rotation:
    """A Hadamard rotation, and then a reflection that makes all channels of `sink` equal.

    Attention sinks set the stream's range, and all point the same way. Equal channels are the
    smallest that such a vector can have, and need one sign only: the range shrinks to a third.
    """

    def __init__(self, sink: Tensor) -> None:
        unit = torch.nn.functional.normalize
        self._normal = unit(unit(rotate(sink), dim=0) - len(sink) ** -0.5, dim=0, eps=1e-30)

    def __call__(self, x: Tensor, dim: int = -1) -> Tensor:
        y = rotate(x.movedim(dim, -1))
        y -= 2 * (y @ self._normal)[..., None] * self._normal
        return y.movedim(-1, dim).contiguous()


def rotate_residual(weights: dict[str, Tensor], kind: LayerKind, rotation: Rotation) -> None:
    for linear in kind.linears:
        weight, bias = f"{linear.name}.weight", f"{linear.name}.bias"
        if linear.reads_through:
            weights[weight] = rotation(weights[weight])
        if linear.writes_residual:
            weights |= {n: rotation(weights[n], dim=0) for n in (weight, bias) if n in weights}
