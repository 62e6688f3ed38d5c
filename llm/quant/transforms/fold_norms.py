"""Moves the gains of the norms into the layers that follow them."""

import torch
from torch import Tensor

from llm.spec.layers import LayerKind


def fold_norms(weights: dict[str, Tensor], kind: LayerKind) -> None:
    readers = {own.name: own.reads_through for own in kind.linears if own.reads_through}
    for name, norm in readers.items():
        weights[f"{name}.weight"] = weights[f"{name}.weight"] * weights[f"{norm}.weight"]
    for norm in readers.values():
        weights[f"{norm}.weight"] = torch.ones_like(weights[f"{norm}.weight"])
