"""Rotates the residual stream, so that its few outlier channels no longer set its range.

A norm without gains commutes with a rotation, so `fold_norms` must come first. The embedding's and
the head's rows take the same rotation.
"""

from torch import Tensor

from llm.quant.hadamard import rotate
from llm.quant.transforms.fold_norms import READERS

WRITERS = ("self_attn.o_proj", "mlp.down_proj")


def rotate_residual(weights: dict[str, Tensor]) -> None:
    for name, weight in weights.items():
        layer, kind = name.rsplit(".", 1)
        if layer in WRITERS:
            weights[name] = rotate(weight, dim=0)
        elif kind == "weight" and any(layer in readers for readers in READERS.values()):
            weights[name] = rotate(weight)
