"""An adapter's factors A and B, in the form in which they lose the least to 8 bits."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from llm.model.adapters import FACTOR, A, B
from llm.model.graph import Graph
from llm.quant.encoding import Encoding
from llm.quant.hadamard import rotate

_SPARE = 8  # random directions beyond the rank, which keep the subspace well conditioned
# Room for adapters that are added later: twice the largest update, and at least this share of the
# layer's own weights. An update of that size is rounded as finely as int8 rounds those.
_HEADROOM, _LEAST_SHARE = math.sqrt(2), 0.5
_PEAK_OVER_RMS = 4.0  # of a factor


def factorize(layer: str, update: Tensor, rank: int) -> dict[str, Tensor]:
    """A and B whose product is the transpose of `update`, which has at most that rank.

    Each gets the square roots of the singular values. A rotation then spreads the largest
    direction over the whole rank, since one scale must serve all of a factor.
    """
    generator = torch.Generator().manual_seed(0)
    probes = torch.randn(update.shape[1], rank + _SPARE, generator=generator)
    basis = torch.linalg.qr(update @ probes).Q
    left, values, right = torch.linalg.svd(basis.T @ update, full_matrices=False)
    roots = values[:rank, None].sqrt()
    a, b = (
        rotate(torch.nn.functional.pad(rows * roots, (0, 0, 0, rank - len(roots))), dim=0)
        for rows in (right[:rank], (basis @ left[:, :rank]).T)
    )
    balance = (b.abs().max() / a.abs().max()).sqrt().nan_to_num(1)  # which evens their peaks
    return {f"{layer}.{A}": (a * balance).T.contiguous(), f"{layer}.{B}": b / balance}


def factor_encodings(
    graph: Graph, weights: Mapping[str, Tensor], adapters: Iterable[Mapping[str, Tensor]]
) -> dict[str, Encoding]:
    """`weights` are the base model's. HTP's MatMul demands symmetric encodings."""
    adapters, found = list(adapters), {}
    for node in graph.of(FACTOR):
        rms = weights[f"{node.name.rpartition('.')[0]}.weight"].square().mean().sqrt().item()
        rank = node.call().shape[node.name.endswith(A)]
        least = _PEAK_OVER_RMS * math.sqrt(_LEAST_SHARE * rms / math.sqrt(rank))
        peaks = (own[node.name].abs().max().item() for own in adapters if node.name in own)
        peak = max(least, _HEADROOM * max(peaks, default=0))
        found[node.name] = Encoding.covering(-peak, peak, 8, symmetric=True)
    return found
