"""Runs a traced graph with one layer's weights. Observers and the simulation hook in here."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from llm.checkpoint.config import KEY_SHIFT, ModelConfig
from llm.model import gemm
from llm.model.graph import Graph, Node
from llm.model.positions import causal_mask, rope_rows

Weights = Mapping[str, Tensor]
Visit = Callable[[Node, Tensor], Tensor]  # sees each float tensor, and may replace it
KeysValues = tuple[Tensor, Tensor]

_CHUNK = 512  # keeps the attention scores of a long sequence small


class Walk:
    """One run of a graph. A value is dropped after its last use."""

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        inputs: Sequence[Tensor],
        visit: Visit | None = None,
        product: gemm.Product = gemm.exact,
    ) -> None:
        self.graph, self.weights, self.visit, self.product = graph, weights, visit, product
        self.values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))

    def run(self) -> list[Tensor]:
        for node in self.graph.nodes:
            value = self.values[node] if node.op == "input" else self.compute(node)
            self.values[node] = self._visited(node, value)
            for source in self.graph.last_uses[node]:
                del self.values[source]
        return [self.values[node] for node in self.graph.outputs]

    def _visited(self, node: Node, value: Any) -> Any:
        if self.visit is None:
            return value
        if isinstance(value, Tensor):
            return self.visit(node, value) if value.is_floating_point() else value
        # The parts of a split are visited one by one, as they are taken.
        if isinstance(value, list | tuple) and node.op not in ("split", "chunk"):
            return type(value)([self._visited(node, item) for item in value])
        return value

    def compute(self, node: Node) -> Any:
        args, kwargs = node.arguments(self.values.__getitem__)
        if node.name == KEY_SHIFT:
            return _key_shift(
                args[0], *(self.weights[f"{KEY_SHIFT}.{p}"] for p in ("weight", "bias"))
            )
        if node.op == "linear":
            weight = self.weights[f"{node.name}.weight"]
            product = self.product if weight.shape[1] == args[0].shape[-1] else gemm.grouped
            y = product(args[0], weight)
            bias = self.weights.get(f"{node.name}.bias")
            return y if bias is None else y + bias
        if isinstance(node.module, torch.nn.RMSNorm):
            gain = self.weights[f"{node.name}.weight"]
            return torch.rms_norm(args[0], gain.shape, gain, node.module.eps)
        if node.op == "matmul" and not kwargs:
            return gemm.batched(*args)
        return node.call(*args, **kwargs)


def _key_shift(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """This layer gives a small difference of huge numbers, so its rounding errors are large. They
    are nearly the same for every position, and harmless if the prefix's keys have them too. So even
    in float it is computed as on HTP: 16-bit rows, int8 weights, and truncated sums."""
    scales = weight.abs().amax(1).clamp(min=1e-12) / 127
    sums = (rows * 2**15).round().clamp(max=2**15 - 1) @ (weight.T / scales).round()
    return ((sums / 256).floor() * 256 / 2**15 + (bias / scales).round()) * scales


class _ShapeWalk(Walk):
    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        super().__init__(graph, {}, inputs)
        self.seen = dict(self.values)

    def compute(self, node: Node) -> Any:
        if node.module is None:
            value = super().compute(node)
        else:
            shape = self.values[node.args[0]].shape
            value = torch.ones(*shape[:-1], getattr(node.module, "out_features", shape[-1]))
        self.seen[node] = map_tensors(value, lambda t: t.to("meta"))
        return value


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return tuple(map_tensors(item, change) for item in value)
    return value


def examples(graph: Graph, inputs: Sequence[Tensor]) -> dict[Node, Any]:
    """Each node's value for inputs of these shapes; of a tensor, only shape and type count."""
    walk = _ShapeWalk(graph, inputs)
    walk.run()
    return walk.seen


def empty_cache(config: ModelConfig, slots: int = 0) -> KeysValues:
    zeros = torch.zeros(1, config.kv_heads, slots, config.head_dim)
    return zeros.mT, zeros


def block_inputs(config: ModelConfig, x: Tensor, cache: KeysValues) -> list[Tensor]:
    """A block's inputs for the tokens `x`, `[tokens, hidden]`, that follow a full cache."""
    past, tokens = cache[1].shape[2], len(x)
    return [x[None, None], *rope_rows(config, past, tokens), causal_mask(past, tokens), *cache]


def run_block(
    graph: Graph,
    config: ModelConfig,
    weights: Weights,
    x: Tensor,
    cache: KeysValues,
    visit: Visit | None = None,
    product: gemm.Product = gemm.exact,
) -> tuple[Tensor, KeysValues]:
    """Runs `x`, `[tokens, hidden]`, in chunks. Returns the output and the grown cache."""
    outputs = []
    for chunk in x.split(_CHUNK):
        y, k, v = Walk(graph, weights, block_inputs(config, chunk, cache), visit, product).run()
        cache = torch.cat([cache[0], k], dim=3), torch.cat([cache[1], v], dim=2)
        outputs.append(y.reshape(chunk.shape))
    return torch.cat(outputs), cache


def run_alone(
    graph: Graph,
    config: ModelConfig,
    weights: Weights,
    x: Tensor,
    visit: Visit | None = None,
    product: gemm.Product = gemm.exact,
) -> tuple[Tensor, KeysValues]:
    """As `run_block` from position 0, but each token sees only itself."""
    mask = torch.full((len(x), len(x)), -torch.inf).fill_diagonal_(0)[None, None]
    inputs = [x[None, None], *rope_rows(config, 0, len(x)), mask, *empty_cache(config)]
    y, k, v = Walk(graph, weights, inputs, visit, product).run()
    return y.reshape(x.shape), (k, v)
