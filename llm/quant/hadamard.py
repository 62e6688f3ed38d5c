"""Orthogonal matrices that spread every channel evenly over all the others."""

import functools
import math

import torch
from torch import Tensor


@functools.cache
def _factors(size: int) -> tuple[Tensor, list[Tensor]]:
    """Random signs, and small matrices whose Kronecker product has `size` rows."""
    signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(size)) * 2.0 - 1
    power = size & -size
    odd = size // power
    # No Hadamard matrix has an odd size. Hartley's is orthogonal at any, and nearly as flat.
    angles = torch.outer(*[torch.arange(odd, dtype=torch.float64)] * 2) * (2 * math.pi / odd)
    factors = [((angles.cos() + angles.sin()) / math.sqrt(odd)).float()] if odd > 1 else []
    while power > 1:
        factor = torch.ones(1, 1)
        while len(factor) < min(power, 64):
            factor = torch.kron(factor, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
        factors.append(factor / math.sqrt(len(factor)))
        power //= len(factor)
    return signs, factors


def rotate(x: Tensor, dim: int = -1) -> Tensor:
    """Applies to the vectors along `dim` the one fixed rotation of their size."""
    x = x.movedim(dim, -1)
    signs, factors = _factors(x.shape[-1])
    y = (x * signs).reshape(-1, x.shape[-1])
    for factor in factors:
        y = (y.reshape(len(y), -1, len(factor)) @ factor).transpose(1, 2).reshape(y.shape)
    return y.reshape(x.shape).movedim(-1, dim).contiguous()
