"""Adds LoRA's products to a traced block: `layer(x) + x @ A @ B`.

The walker finds the factors A and B among a layer's weights, and takes zeros for those that are
missing, which gives the base model. On HTP they are inputs of the graph, so the runner can switch.
"""

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from llm.model.graph import Graph, Node

FACTOR = "factor"  # the op of A and B
A, B, LOW, UPDATE, SUM = "lora_a", "lora_b", "lora_low", "lora_update", "adapted"  # in a layer


def with_adapters(graph: Graph, ranks: Mapping[str, int]) -> Graph:
    """`ranks` is by linear layer. Adapters read and write 16 bits, whatever their layer does."""
    nodes: list[Node] = []
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        args, kwargs = old.arguments(new.__getitem__)
        if old.op == "linear_output" and old.args[0].name in ranks:
            new[old] = args[0]
            continue
        nodes.append(replace(old, args=args, kwargs=kwargs))
        if old.op == "linear" and old.name in ranks:
            nodes += _adapter(nodes[-1], ranks[old.name])
        new[old] = nodes[-1]
    return Graph(nodes, [new[node] for node in graph.outputs])


def _adapter(layer: Node, rank: int) -> list[Node]:
    assert isinstance(layer.module, nn.Linear)
    (x,), name = layer.args[0].args, layer.name

    def factor(part: str, *shape: int) -> Node:
        return Node(f"{name}.{part}", FACTOR, call=functools.partial(torch.zeros, shape))

    a, b = factor(A, layer.module.in_features, rank), factor(B, rank, layer.module.out_features)
    low = Node(f"{name}.{LOW}", "matmul", (x, a), call=operator.matmul)
    update = Node(f"{name}.{UPDATE}", "matmul", (low, b), call=operator.matmul)
    output = Node(f"{name}.output", "linear_output", (layer,))
    total = Node(f"{name}.{SUM}", "add", (output, update), call=operator.add)
    return [output, a, low, b, update, total]


def factors(graph: Graph, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All that the graph reads, in its order."""
    return {n.name: weights[n.name] if n.name in weights else n.call() for n in graph.of(FACTOR)}
