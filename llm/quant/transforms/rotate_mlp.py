"""QuaRot's online Hadamard product before `down_proj` (Ashkboos et al., arXiv 2404.00456).

The gate-times-up product has a few huge channels, and `down_proj` a few huge weights. No rotation
of them folds into the layers before, since the product is not linear. So HTP runs one, on groups
of channels, as a grouped convolution, and `down_proj` takes its inverse.
"""

import functools

import torch
from torch import Tensor

from llm.model.block import hadamard_size
from llm.quant.hadamard import rotate
from llm.spec.layers import HADAMARD


@functools.cache
def _matrix(size: int) -> Tensor:
    """A group's rotation, as int8 weights hold it. That is exact if `size` is a power of two."""
    matrix = rotate(torch.eye(size)).T
    steps = matrix.abs().amax(1, keepdim=True) / 127
    return (matrix / steps).round() * steps


def for_rotated_input(weight: Tensor) -> Tensor:
    size = hadamard_size(weight.shape[1])
    inverse = _matrix(size).double().inverse().float()
    return (weight.reshape(-1, size) @ inverse).reshape(weight.shape)


def rotate_mlp(weights: dict[str, Tensor]) -> None:
    down = weights["mlp.down_proj.weight"]
    size = hadamard_size(down.shape[1])
    weights[f"{HADAMARD}.weight"] = _matrix(size).repeat(down.shape[1] // size, 1)
    weights["mlp.down_proj.weight"] = for_rotated_input(down)
