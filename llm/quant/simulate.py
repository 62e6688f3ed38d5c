"""The simulator: a walker's hook that rounds each tensor as HTP stores it."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from llm.model.graph import Node
from llm.model.walk import Visit
from llm.quant.encoding import UNIT
from llm.quant.ranges import MOVES, Encodings
from llm.quant.rounding import RoundedWeights, within
from llm.quant.sums import linear_truncation, truncate_product

Rounding = Callable[[Tensor], Tensor]


def rounds(node: Node, encodings: Encodings) -> bool:
    """Whether storing this node's value loses anything that its sources had not lost."""
    if node.name not in encodings:
        return False
    sources = {encodings[s.name] for s in node.sources() if s.name in encodings}
    return node.op not in MOVES or sources != {encodings[node.name]}


def truncate_softmax(shares: Tensor) -> Tensor:
    """From an exact softmax to HTP's, which rounds down twice: each exponential to 15 bits, and
    each share to 16. So many faint positions lose weight to a sink."""
    powers = (shares / shares.amax(-1, keepdim=True)).mul_(2**15).floor_()
    return powers.div_(powers.sum(-1, keepdim=True) * UNIT.scale).floor_().mul_(UNIT.scale)


def rounding(
    encodings: Encodings,
    stored: RoundedWeights | None,
    round_sums: bool,
    half_scales: bool,
    node: Node,
) -> Rounding | None:
    """From a node's exact value to the one that HTP stores; `None` if they are the same."""
    if not rounds(node, encodings):
        return None
    own = encodings[node.name]
    # torch converts a Python number anew for each op, which takes longer than a small op itself.
    store = replace(own, scale=torch.tensor(own.scale)).simulate  # type: ignore[arg-type]
    if node.op == "masked_softmax":
        return lambda x: store(truncate_softmax(x))
    if node.op == "softmax":  # HTP runs it only along the last axis
        dim = node.kwargs.get("dim", node.args[-1])
        return lambda x: store(truncate_softmax(x) if dim in (-1, x.dim() - 1) else x)
    if all(source.name in encodings for source in node.sources()):
        sources = [encodings[source.name] for source in node.sources()]
        if node.op == "matmul":
            return lambda x: store(truncate_product(x, *sources))
        if node.op == "linear" and stored and not node.arithmetic:  # which truncates by itself
            layer = within(node.name, stored)
            truncate = linear_truncation(layer, sources[0], own, round_sums, half_scales)
            return lambda x: store(truncate(x))
    return store


def simulator(
    encodings: Encodings,
    stored: RoundedWeights | None = None,
    round_sums: bool = False,
    half_scales: bool = False,
) -> Visit:
    """With a block's `stored` weights, it also truncates the sums of the linear layers."""
    rounding_of = functools.partial(rounding, encodings, stored, round_sums, half_scales)
    return applying(functools.cache(rounding_of))


def applying(rounding_of: Callable[[Node], Rounding | None]) -> Visit:
    def visit(node: Node, x: Tensor) -> Tensor:
        own = rounding_of(node)
        return own(x) if own else x

    return visit
