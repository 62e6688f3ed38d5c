"""The observer: watches a graph run, and gives each of its tensors an encoding."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from llm.model.adapters import FACTOR, LOW, SUM
from llm.model.graph import CONVERSIONS, Graph, Node
from llm.model.walk import map_tensors
from llm.quant.encoding import HALF, SIGNED_UNIT, UNIT, Encoding
from llm.quant.sums import with_exact_factor

Encodings = dict[str, Encoding]

# Ops that only move values, and so keep their input's encoding.
MOVES = frozenset(
    {"reshape", "view", "flatten", "squeeze", "unsqueeze", "contiguous", "permute", "transpose"}
    | {"split", "chunk", "getitem", "cat", "fenced", *CONVERSIONS}
)
_FIXED_BY_OP = {"softmax": UNIT, "masked_softmax": UNIT, "sigmoid": UNIT, "tanh": SIGNED_UNIT}
_FIXED_BY_OP |= {"delta_rule": HALF}
_FIXED_BY_INPUT = {"cos": SIGNED_UNIT, "sin": SIGNED_UNIT}
_FIXED_BY_INPUT |= dict.fromkeys(("ancestors", "taps", "s_cache"), HALF)

# For text unlike the corpus, a 16-bit range reaches well beyond what 199 rows in 200 need, the more
# so the heavier their tail, and a little beyond the largest, which may be a hundred times that.
_HEADROOM, _PEAK_HEADROOM = (1.5, 3.0), 1.1
# In an 8-bit range, clipping counts for more than rounding: it hits single tokens hard.
_CLIP_PENALTY = 4.0
_CLOSED_GATE = -10.0  # below this, x * sigmoid(x) is zero whatever x is
# Masked scores saturate this far below the lowest real one, where softmax gives exactly zero.
MASK_MARGIN = 20.0


class Observer:
    """A walker's hook that records each token's extremes, `[2, tokens]`, for every tensor.

    Some tensors must share an encoding: those of one name, the input and output of an op that only
    moves values, and a cache and its update. So do an adapted layer's output, its update and their
    sum, which makes that sum exact. A union-find over the nodes groups them. A group whose encoding
    HTP or the caller has fixed keeps it; any other gets one that covers all its members.
    """

    def __init__(
        self,
        graph: Graph,
        examples: Mapping[Node, Any],
        given: Encoding,
        input_bits: Mapping[str, int],
        kv_bits: int,
    ) -> None:
        """`given` is the encoding of the first input; `input_bits` is by linear layer."""
        self._graph = graph
        self._parent: dict[Node, Node] = {}
        self._bits: dict[Node, int] = {}
        self._fixed = {graph.inputs[0]: given}
        self._extremes: dict[Node, list[Tensor]] = defaultdict(list)
        self._counts: dict[Node, int] = defaultdict(int)
        self._watched: set[Node] = set()
        self._by_name: dict[str, Node] = {}
        caches = graph.inputs[len(graph.inputs) - len(graph.outputs) + 1 :]
        narrow = caches if any(graph.of("cached")) else []  # a recurrent state has 16 bits
        for node in graph.nodes:
            if _is_float(examples[node]) and node.name != "mask":
                self._bits[node] = kv_bits if node.op == "cached" or node in narrow else 16
                if node.op == "linear_input":
                    self._bits[node] = max(input_bits[user.name] for user in graph.users[node])
                elif node.op == "linear":
                    # HTP has no product of 8 bits into 16: it would ignore the narrowing.
                    self._bits[node] = self._bits[node.args[0]]
                self._place(node)
                twin = self._by_name.setdefault(node.name, node)
                self._parent[self._root(node)] = self._root(twin)
                for term in node.sources() if node.name.endswith(f".{SUM}") else ():
                    self._parent[self._root(term)] = self._root(node)
        for cache, update in zip(caches, graph.outputs[1:], strict=True):
            self._parent[self._root(update)] = self._root(cache)
        self._symmetric = {self._root(cache) for cache in caches}  # HTP's MatMul demands it

    def _place(self, node: Node) -> None:
        self._parent[node] = node
        fixed = _FIXED_BY_INPUT.get(node.name) if node.op == "input" else _FIXED_BY_OP.get(node.op)
        roots = list(dict.fromkeys(self._root(s) for s in node.sources() if s in self._parent))
        widths = {self._bits[root] for root in roots}
        if node.op in MOVES and node.op not in CONVERSIONS and len(widths) == 1:
            (self._bits[node],) = widths
        joinable = len({self._fixed.get(root) for root in roots}) == 1
        if fixed:
            self._fixed[node] = fixed
        elif node.op in MOVES and widths == {self._bits[node]} and joinable:
            for member in (node, *roots):
                self._parent[member] = roots[0]
        elif node not in self._fixed and node.op != FACTOR:
            self._watched.add(node)

    def _root(self, node: Node) -> Node:
        while self._parent[node] is not node:
            node = self._parent[node]
        return node

    def __call__(self, node: Node, x: Tensor) -> Tensor:
        if node in self._watched and x.numel():
            root = self._root(node)
            rows = torch.atleast_2d(x).flatten(0, -2)
            self._extremes[root].append(torch.stack([rows.amin(1), rows.amax(1)]))
            self._counts[root] += x.numel()
        return x

    def encodings(self, given: Encodings | None = None) -> Encodings:
        """For every float tensor but the mask, which all layers share. Those named in `given` get
        that encoding, as do their groups. Adapters' factors must be among them."""
        roots = {self._root(node) for node in self._parent}
        named = {self._root(self._by_name[name]): e for name, e in (given or {}).items()}
        fixed = self._fixed | named
        chosen = {root: fixed.get(root) or self._choose(root) for root in roots}
        for node in self._graph.of("matmul"):
            if node.name.endswith(f".{LOW}"):
                x, a = (chosen[self._root(source)] for source in node.sources())
                chosen[node] = _for_any_adapter(chosen[node], x, a, len(node.args[1].call()))
        for node in self._graph.of("matmul"):  # this saves V68 and V69 a conversion after each
            tensors = [self._root(n) for n in (*node.sources(), node) if n in self._parent]
            if len(tensors) == 3 and tensors[2] not in fixed:
                chosen[tensors[2]] = with_exact_factor(*(chosen[root] for root in tensors))
        return {node.name: chosen[self._root(node)] for node in self._parent}

    def _feeds_silu(self, node: Node) -> bool:
        """Whether `node` is a linear layer whose output is used only as `x * sigmoid(x)`."""
        users = self._graph.users[self._graph.users[node][0]] if node.op == "linear" else []
        return [u.op for u in users] == ["sigmoid", "mul"] and users[0] in users[1].sources()

    def _choose(self, root: Node) -> Encoding:
        lows, highs = torch.cat(self._extremes[root], dim=1)
        if self._feeds_silu(root):
            lows = lows.clamp(min=_CLOSED_GATE)
        low, high = lows.min().item(), highs.max().item()
        bits, symmetric = self._bits[root], root in self._symmetric
        if bits == 16:
            return _roomy(lows, highs, symmetric)

        def noise(e: Encoding) -> float:
            clipped = (e.low - lows).relu().square() + (highs - e.high).relu().square()
            return self._counts[root] * e.scale**2 / 12 + _CLIP_PENALTY * clipped.sum().item()

        # One end at a time, since the noise of clipping at either does not depend on the other.
        shares = torch.linspace(1, 0.2, 33).tolist()
        if symmetric:
            return min(
                (Encoding.covering(low * s, high * s, bits, True) for s in shares), key=noise
            )
        low = min((low * s for s in shares), key=lambda x: noise(Encoding.covering(x, high, bits)))
        return min((Encoding.covering(low, high * s, bits) for s in shares), key=noise)


def rearranged(graph: Graph, encodings: Encodings) -> Encodings:
    """A block's encodings for another arrangement of it. The ops that only move values have other
    names there, or the same names in other places, so they take their sources' encoding."""
    found: Encodings = {}
    for node in graph.nodes:
        moved = {found[source.name] for source in node.sources() if source.name in found}
        keeps = node.op in MOVES and node.op not in CONVERSIONS and len(moved) < 2
        if encoding := next(iter(moved), None) if keeps else encodings.get(node.name):
            found[node.name] = encoding
    return found


def masked(scores: Encoding) -> Encoding:
    """For scores plus mask. Hidden scores saturate at its bottom."""
    return Encoding.covering(scores.low - MASK_MARGIN, scores.high, 16)


def mask_encoding(layers: Iterable[tuple[Graph, Encodings]]) -> Encoding:
    """Deep enough to push the highest score of any layer to the bottom of its range."""
    ranges = [
        masked(own[n.args[0].name]) for graph, own in layers for n in graph.of("masked_softmax")
    ]
    return Encoding.covering(-max((e.high - e.low for e in ranges), default=0), 0, 16)


def _roomy(lows: Tensor, highs: Tensor, symmetric: bool) -> Encoding:
    sizes = torch.maximum(-lows, highs)
    bulk = sizes.topk(len(sizes) // 200 + 1).values[-1]
    room = (bulk * (bulk / sizes.median().clamp(min=1e-20)).clamp(*_HEADROOM)).item()
    low, high = lows.min().item() * _PEAK_HEADROOM, highs.max().item() * _PEAK_HEADROOM
    return Encoding.covering(min(low, -room), max(high, room), 16, symmetric)


def _for_any_adapter(seen: Encoding, x: Encoding, a: Encoding, terms: int) -> Encoding:
    """For `x @ A`. Steps below the noise that x's own rounding brings would gain nothing, and the
    wider range has room for adapters that calibration has not seen."""
    least = x.scale * a.high * math.sqrt(terms) / 8 * 2**15
    return Encoding.covering(min(2 * seen.low, -least), max(2 * seen.high, least), 16)


def _is_float(value: Any) -> bool:
    found: list[bool] = []
    map_tensors(value, lambda tensor: found.append(tensor.is_floating_point()))
    return any(found)
