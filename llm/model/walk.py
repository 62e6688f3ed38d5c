"""Runs a traced graph with one layer's weights. Observers and the simulation hook in here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from llm.model import gemm
from llm.model.adapters import FACTOR
from llm.model.delta_rule import DeltaRule, apply_changes
from llm.model.graph import BlockGraph, Graph, Node
from llm.model.positions import causal_mask, chain, rope_rows, taps_of
from llm.spec.layers import LayerKind, Memory, State, Window

Weights = Mapping[str, Tensor]
Visit = Callable[[Node, Tensor], Tensor]  # sees each float tensor, and may replace it
Cache = tuple[Tensor, ...]  # one layer's state, in the order of its `LayerKind`

_CHUNK = 512  # keeps the attention scores of a long sequence small


class Walk:
    """One run of a graph. A value is dropped after its last use."""

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        inputs: Iterable[Tensor],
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
        if node.op == "linear":
            weight, bias = self.weights[f"{node.name}.weight"], f"{node.name}.bias"
            if node.arithmetic:
                return node.arithmetic(args[0], weight, self.weights[bias])
            product = self.product if weight.shape[1] == args[0].shape[-1] else gemm.grouped
            y = product(args[0], weight)
            return y + self.weights[bias] if bias in self.weights else y
        if isinstance(node.module, torch.nn.RMSNorm):
            gain = self.weights[f"{node.name}.weight"]
            return torch.rms_norm(args[0], gain.shape, gain, node.module.eps)
        if isinstance(node.module, DeltaRule):
            return node.module.compute(node.module.own(node.name, self.weights), *args)
        if node.op == FACTOR and node.name in self.weights:
            return self.weights[node.name]
        if node.op == "matmul" and not kwargs:
            return gemm.batched(*args)
        return node.call(*args, **kwargs)


class _ShapeWalk(Walk):
    def __init__(self, graph: Graph, inputs: Iterable[Tensor]) -> None:
        super().__init__(graph, {}, inputs)
        self.seen = dict(self.values)

    def compute(self, node: Node) -> Any:
        if node.module is None:
            value = super().compute(node)
        elif isinstance(node.module, DeltaRule):
            weights = {name: torch.zeros(w.shape) for name, w in node.module.named_parameters()}
            value = node.module.compute(weights, *node.arguments(self.values.__getitem__)[0])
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


def examples(graph: Graph, inputs: Iterable[Tensor]) -> dict[Node, Any]:
    """Each node's value for inputs of these shapes; of a tensor, only shape and type count."""
    walk = _ShapeWalk(graph, inputs)
    walk.run()
    return walk.seen


def empty_cache(kind: LayerKind, slots: int = 0) -> Cache:
    return tuple(torch.zeros(state.shape(slots)) for state in kind.state)


def block_inputs(kind: LayerKind, x: Tensor, cache: Cache, skipped: int = 0) -> dict[str, Tensor]:
    """A block's inputs, in order, for the tokens `x`, `[tokens, hidden]`, after a full cache and
    `skipped` positions that no token has."""
    if kind.config.recurrence:
        positions = lineage(kind, chain(len(x)))
    else:
        past = cache[0].shape[kind.state[0].axis]
        cos, sin = rope_rows(kind.config, past + skipped, len(x))
        positions = {"cos": cos, "sin": sin, "mask": causal_mask(past, len(x))}
    values = x[None, None], *(positions[name] for name in kind.positions), *cache
    return dict(zip(kind.inputs, values, strict=True))


def lineage(kind: LayerKind, ancestors: Tensor) -> dict[str, Tensor]:
    """The inputs that tell a recurrent layer how its tokens follow from each other."""
    assert kind.config.recurrence
    return {"ancestors": ancestors, "taps": taps_of(ancestors, kind.config.recurrence.taps - 1)}


def advanced(kind: LayerKind, state: State, old: Tensor, update: Tensor) -> Tensor:
    """A layer's state after a chain of tokens, for which its block has returned `update`."""
    if isinstance(state, Memory):
        assert kind.config.recurrence
        if update.shape == old.shape:  # and not a change for each token, which is wider
            return update
        return apply_changes(kind.config.recurrence, old[0].float(), update[0, 0])[None]
    joined = torch.cat([old, update], state.axis)
    return joined[:, :, -state.length :].clone() if isinstance(state, Window) else joined


def block_examples(graph: BlockGraph) -> dict[Node, Any]:
    """`examples` for one token after one other."""
    kind = graph.kind
    inputs = block_inputs(kind, torch.zeros(1, kind.config.hidden), empty_cache(kind, 1))
    return examples(graph, inputs.values())


def run_block(
    graph: BlockGraph,
    weights: Weights,
    x: Tensor,
    cache: Cache | None = None,
    visit: Visit | None = None,
    product: gemm.Product = gemm.exact,
    skipped: int = 0,
) -> tuple[Tensor, Cache]:
    """Runs `x`, `[tokens, hidden]`, in chunks. Returns the output and the grown cache."""
    kind, outputs = graph.kind, []
    cache = cache or empty_cache(kind)
    for chunk in x.split(_CHUNK):
        inputs = block_inputs(kind, chunk, cache, skipped).values()
        y, *new = Walk(graph, weights, inputs, visit, product).run()
        cache = tuple(advanced(kind, *own) for own in zip(kind.state, cache, new, strict=True))
        outputs.append(y.reshape(chunk.shape))
    return torch.cat(outputs), cache


def run_alone(
    graph: BlockGraph, weights: Weights, x: Tensor, _: None = None, visit: Visit | None = None
) -> tuple[Tensor, Cache]:
    """As `run_block` with no cache, but each token sees only itself."""
    kind, empty = graph.kind, empty_cache(graph.kind)
    inputs = block_inputs(kind, x, empty)
    if kind.config.recurrence:
        inputs |= lineage(kind, torch.eye(len(x))[None, None])
    else:
        inputs["mask"].fill_(-torch.inf)[0, 0].fill_diagonal_(0)
    y, *new = Walk(graph, weights, inputs.values(), visit).run()
    cache = (advanced(kind, *own) for own in zip(kind.state, empty, new, strict=True))
    return y.reshape(x.shape), tuple(cache)


def run_layers(
    layers: Iterable[Callable[[Tensor, Any], tuple[Tensor, Any]]],
    streams: Sequence[Tensor],
    caches: Sequence[list[Any]] | None = None,
    keep: bool = True,
) -> list[Tensor]:
    """Takes several sequences' residual streams through the model, one layer after another.

    `layers` may be lazy, so that only one layer's weights are in memory. Each is called with a
    stream and its cache for that layer, or with `None` where it has none yet. A sequence's caches
    are a list by layer, into which the grown ones are put if they are to be kept.
    """
    streams = list(streams)
    for index, layer in enumerate(layers):
        for i, x in enumerate(streams):
            cache = caches[i] if caches else []
            if len(x):
                streams[i], grown = layer(x, cache[index] if index < len(cache) else None)
                if caches and keep:
                    cache[index : index + 1] = [grown]
    return streams
