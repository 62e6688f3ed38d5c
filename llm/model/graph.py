"""A module traced once, for all shapes and layers, into a flat list of named nodes."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.fx
from torch import nn
from torch.fx.node import map_aggregate

from llm.errors import UserError
from llm.model import marks
from llm.model.delta_rule import DeltaRule
from llm.spec.layers import LayerKind

CONVERSIONS = ("linear_input", "linear_output", "cached")  # where only the width may change
_FIELDS = {"values": 0, "indices": 1}  # of what topk, sort and max return

Arithmetic = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # x, weight, bias


@dataclass(eq=False)
class Node:
    """One value. Nodes in `args` and `kwargs` stand for their values.

    `op` is "input", "constant", "linear", "rms_norm" or "delta_rule" (whose weights go by the
    node's name), an adapter's "factor", one of `CONVERSIONS`, or else the name of `call`.
    """

    name: str
    op: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    call: Callable[..., Any] = lambda x: x
    module: nn.Module | None = None
    arithmetic: Arithmetic | None = None  # of a linear layer that is no plain product

    def __repr__(self) -> str:
        return self.name

    def __post_init__(self) -> None:
        self._sources: list[Node] = []
        self._flat = False
        self.arguments(self._sources.append)
        self._flat = self._sources == [a for a in self.args if isinstance(a, Node)]

    def sources(self) -> list["Node"]:
        return self._sources

    def arguments(self, value: Callable[["Node"], Any]) -> tuple[Any, Any]:
        """`args` and `kwargs` with `value(node)` in place of each node."""
        if self._flat:  # as most are, and this is several times as fast
            return tuple([value(a) if isinstance(a, Node) else a for a in self.args]), self.kwargs
        both: Any = (self.args, self.kwargs)
        both = map_aggregate(both, lambda a: value(a) if isinstance(a, Node) else a)
        return both[0], both[1]


class Graph:
    def __init__(self, nodes: list[Node], outputs: list[Node]) -> None:
        self.nodes = nodes
        self.outputs = outputs
        self.inputs = [node for node in nodes if node.op == "input"]
        self.users: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            for source in node.sources():
                self.users[source].append(node)
        self.last_uses: dict[Node, list[Node]] = {node: [] for node in nodes}
        for source, users in self.users.items():
            if users and source not in outputs:
                self.last_uses[users[-1]].append(source)

    def of(self, op: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.op == op)

    def describe(self) -> str:
        """All that decides what the graph computes, for cache keys."""
        lines = [
            (n.name, n.op, n.args, n.kwargs, n.module, n.op == "constant" and n.call().tolist())
            for n in self.nodes
        ]
        return repr((lines, self.outputs))


class BlockGraph(Graph):
    def __init__(self, graph: Graph, kind: LayerKind) -> None:
        super().__init__(graph.nodes, graph.outputs)
        self.kind = kind


class _Tracer(torch.fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) in (nn.Linear, nn.RMSNorm, DeltaRule)


def op_name(target: Any) -> str:
    """One name for an op however it is spelt: `torch.frac` and `x.frac()` are both "frac"."""
    if isinstance(target, str):
        return target
    target = getattr(target, "_opoverload", target)  # what torch.library.custom_op returns
    packet = getattr(target, "overloadpacket", target)
    name = getattr(packet, "_qualified_op_name", None) or target.__name__
    name = name.removeprefix("aten::")
    if name in ("linear", "rms_norm"):  # these names are the layers'
        return f"functional_{name}"
    return {"truediv": "div", "concat": "cat"}.get(name, name)


def trace(module: nn.Module) -> Graph:
    try:
        traced = _Tracer().trace(module)
    except (torch.fx.proxy.TraceError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{type(module).__name__} cannot be traced: {error}",
            "a block must run the same tensor ops whatever its inputs hold",
        ) from error
    nodes: list[Node] = []
    known: dict[torch.fx.Node, Any] = {}
    linear_inputs: dict[Node, Node] = {}
    taken: Counter[str] = Counter()

    def unique(source: torch.fx.Node, name: str) -> str:
        name = _scoped(source, name)
        taken[name] += 1
        return name if taken[name] == 1 else f"{name}_{taken[name] - 1}"

    *body, end = traced.nodes
    for source in body:
        args: Any
        args, kwargs = torch.fx.map_arg((source.args, source.kwargs), known.__getitem__)
        target = source.target
        if target is marks.named:
            known[source] = args[0]
            if args[0].module is None and args[0].op != "input":
                args[0].name = _scoped(source, args[1])
            continue
        if source.op == "placeholder":
            node = Node(target, "input")
        elif source.op == "get_attr":
            node = _constant(target, operator.attrgetter(target)(module))
        elif source.op == "call_module":
            leaf = module.get_submodule(target)
            node = Node(
                target,
                "delta_rule" if isinstance(leaf, DeltaRule) else "rms_norm",
                args,
                module=leaf,
            )
            if isinstance(leaf, nn.Linear):
                if args[0] not in linear_inputs:
                    linear_inputs[args[0]] = Node(f"{target}.input", "linear_input", args)
                    nodes.append(linear_inputs[args[0]])
                nodes.append(Node(target, "linear", (linear_inputs[args[0]],), module=leaf))
                node = Node(f"{target}.output", "linear_output", (nodes[-1],))
        else:
            if target is marks.cached and args[0].op == "linear_output":
                args = args[0].args  # one conversion is enough
            if target is getattr and args[1] in _FIELDS:
                target, args = operator.getitem, (args[0], _FIELDS[args[1]])
            call = _method(target) if source.op == "call_method" else target
            node = Node(unique(source, op_name(target)), op_name(target), args, dict(kwargs), call)
        known[source] = node
        nodes.append(node)
    outputs = [known[output] for output in end.args[0]]
    used = set(outputs)
    for node in reversed(nodes):
        used.update(node.sources() if node in used else ())
    return Graph([node for node in nodes if node in used or node.op == "input"], outputs)


def _scoped(source: torch.fx.Node, name: str) -> str:
    scopes = [path for path, _ in source.meta.get("nn_module_stack", {}).values()]
    return ".".join([*scopes[-1:], name])


def _constant(name: str, value: torch.Tensor) -> Node:
    if value.is_meta:
        raise UserError(
            f"the block reads the weight {name} directly",
            "use weights through nn.Linear and nn.RMSNorm, and keep constants in buffers",
        )
    return Node(name, "constant", call=value.detach)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)
