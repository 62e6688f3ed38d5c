"""The simulator: a walker's hook that rounds each tensor as HTP stores it."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from llm.checkpoint.config import KEY_SHIFT
from llm.model.graph import Node
from llm.model.walk import Visit
from llm.quant.ranges import MOVES, Encodings
from llm.quant.rounding import Stored, within
from llm.quant.sums import linear_truncation, truncate_product

Rounding = Callable[[Tensor], Tensor]


def rounds(node: Node, encodings: Encodings) -> bool:
    """Whether storing this node's value loses anything that its sources had not lost."""
    if node.name not in encodings:
        return False
    sources = {encodings[s.name] for s in node.sources() if s.name in encodings}
    return node.op not in MOVES or sources != {encodings[node.name]}


def rounding(
    encodings: Encodings, stored: Stored | None, round_sums: bool, node: Node
) -> Rounding | None:
    """From a node's exact value to the one that HTP stores; `None` if they are the same."""
    if not rounds(node, encodings):
        return None
    own = encodings[node.name]
    # torch converts a Python number anew for each op, which takes longer than a small op itself.
    store = replace(own, scale=torch.tensor(own.scale)).simulate  # type: ignore[arg-type]
    if all(source.name in encodings for source in node.sources()):
        sources = [encodings[source.name] for source in node.sources()]
        if node.op == "matmul":
            return lambda x: store(truncate_product(x, *sources))
        # The walker itself truncates the sums of KEY_SHIFT.
        if node.op == "linear" and stored and node.name != KEY_SHIFT:
            truncate = linear_truncation(within(node.name, stored), sources[0], round_sums)
            return lambda x: store(truncate(x))
    return store


def simulator(
    encodings: Encodings, stored: Stored | None = None, round_sums: bool = False
) -> Visit:
    """With a block's `stored` weights, it also truncates the sums of the linear layers."""
    return applying(functools.cache(functools.partial(rounding, encodings, stored, round_sums)))


def applying(rounding_of: Callable[[Node], Rounding | None]) -> Visit:
    def visit(node: Node, x: Tensor) -> Tensor:
        own = rounding_of(node)
        return own(x) if own else x

    return visit
