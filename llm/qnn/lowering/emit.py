"""The emitter: walks a traced graph, applies the rules, and cuts the ops into segments."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

import llm.qnn.lowering.rules  # these two fill the table
import llm.qnn.lowering.variant_rules  # noqa: F401
from llm.base.plugins import blamed
from llm.errors import UserError
from llm.model.adapters import FACTOR
from llm.model.delta_rule import DeltaRule
from llm.model.graph import CONVERSIONS, Graph, Node
from llm.model.walk import map_tensors
from llm.qnn.ir import CpuOp, Filter, Op, Segment, Value
from llm.qnn.lowering.builder import RULES, Builder, Declined
from llm.qnn.lowering.cpu_ops import fall_back, leaves
from llm.qnn.lowering.delta_rule import lower_delta_rule
from llm.quant.ranges import MOVES, Encodings
from llm.spec.layers import KEY_SHIFT

_RANKS = range(1, 6)  # that HTP's ops take


@dataclass(frozen=True)
class Layer:
    """What makes one layer of the shared graph."""

    name: str
    file: Path | None  # of its rounded weights; without one, the ops only show the layer's form
    digest: str
    bits: Mapping[str, int]  # of each linear layer's weights
    encodings: Encodings
    rounds_sums: bool = False
    half_scales: bool = False  # see `Soc.half_scales`
    biases: Mapping[str, Tensor] = field(default_factory=dict)  # in place of those in the file


def lower(
    graph: Graph, examples: Mapping[Node, Any], layer: Layer, inputs: Sequence[Value]
) -> tuple[list[Op | CpuOp], list[Value]]:
    """One layer's ops and outputs, for the shapes of `examples`."""
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    ops: list[Op | CpuOp] = []
    for index, node in enumerate(graph.nodes):
        if node.op == "input":
            continue
        moved = {x.encoding for x in leaves([values[s] for s in node.sources()], Value)}
        keeps = node.op in MOVES and node.op not in CONVERSIONS and len(moved) == 1
        encoding = next(iter(moved)) if keeps else layer.encodings.get(node.name)
        name = f"{layer.name}.{node.name}.{index}"
        builder = Builder(name, examples[node], encoding, layer.half_scales)
        args, kwargs = node.arguments(values.__getitem__)
        if not leaves(examples[node], Tensor):
            values[node] = examples[node]  # a shape, or arithmetic on one
        elif node.op == "getitem" and isinstance(args[0], tuple):
            values[node] = args[0][args[1]]
        elif node.op == FACTOR:  # which the runner fills: see `factor_buffer`
            values[node] = Value(f"{layer.name}.{node.name}", builder.shape, encoding)
        elif not moved:
            values[node] = _constants(builder, node.call(*args, **kwargs))
        elif isinstance(node.module, DeltaRule):
            values[node] = lower_delta_rule(builder, node.module, _own_weights(node, layer), *args)
        elif node.module is not None:
            values[node] = _apply_to_rows(builder, node, args[0], _weights(node, layer, args[0]))
        else:
            result = _apply(builder, node, args, kwargs)
            values[node] = fall_back(builder, node, values) if result is None else result
        ops += builder.ops
    return ops, [values[node] for node in graph.outputs]


def _constants(b: Builder, result: Any) -> Any:
    """A result that depends on no input. Whole numbers and flags stay tensors, for the CPU."""
    return map_tensors(result, lambda x: b.constant(x, b.encoding) if x.is_floating_point() else x)


def _own_weights(node: Node, layer: Layer) -> dict[str, Tensor]:
    """Of a module that is not rounded."""
    assert node.module is not None
    shapes = {name: weight.shape for name, weight in node.module.named_parameters()}
    if layer.file is None:
        return {name: torch.ones(shape) for name, shape in shapes.items()}
    with safe_open(layer.file, "pt") as file:
        return {name: file.get_tensor(f"{node.name}.{name}").clone() for name in shapes}


def _weights(node: Node, layer: Layer, x: Value) -> tuple[Any, ...]:
    """The arguments that a module's rule gets after its input `x`."""

    def read(part: str) -> Tensor:
        if layer.file is None:
            return torch.ones(len(module.weight))
        with safe_open(layer.file, "pt") as file:
            return file.get_tensor(f"{node.name}.{part}").clone()

    module: Any = node.module
    if isinstance(module, nn.RMSNorm):
        return read("weight"), torch.finfo().eps if module.eps is None else module.eps
    scales, bias = read("scales"), layer.biases.get(f"{node.name}.bias")
    if bias is None and module.bias is not None:
        bias = read("bias")
    rows = range(len(scales))
    stored = layer.file or Path(), layer.digest, node.name, layer.bits[node.name], rows
    rounds = layer.rounds_sums and node.name != KEY_SHIFT
    weight = Filter(f"{layer.name}.{node.name}.weight", *stored, rounds)
    groups = x.shape[-1] // module.in_features
    return (weight, scales, bias, groups) if groups > 1 else (weight, scales, bias)


def _apply_to_rows(b: Builder, node: Node, x: Value, weights: Sequence[Any]) -> Value:
    """A layer, which HTP runs on [1, H, W, C] whatever shape its input has."""
    shape = b.shape
    if len(x.shape) != 4 or x.shape[0] != 1:
        b.example = b.example.reshape(1, 1, -1, shape[-1])
        x = b.reshape(x, (*b.shape[:-1], x.shape[-1]))
    result = _apply(b, node, (x, *weights), {})
    if result is None:
        raise UserError(f"the rule for {node.op} declines {node.name}", "layers must run on HTP")
    return b.reshape(result, shape)


def _apply(b: Builder, node: Node, args: Any, kwargs: Any) -> Any:
    """What the node's rule gives; `None` if it has none for these arguments."""
    rule, given = RULES.get(node.op), [args, list(kwargs.values())]
    inputs, results = leaves(given, Value), leaves(b.example, Tensor)
    fits = (
        b.encoding
        and all(x.encoding for x in inputs)
        and all(len(x.shape) in _RANKS and all(x.shape) for x in (*inputs, *results))
        and (node.module is not None or not leaves(given, Tensor))
    )
    if not (rule and fits and _takes(rule, b, args, kwargs)):
        return None
    with blamed(f"the rule for {node.op} fails on {node.name}", "mend it, or raise llm.Declined"):
        try:
            result = rule(b, *args, **kwargs)
        except Declined:
            return None
    found, wanted = ([list(y.shape) for y in ys] for ys in (leaves(result, Value), results))
    if found != wanted:
        raise UserError(
            f"the rule for {node.op} gives the shapes {found}, where torch gives {wanted}",
            "return what Builder.op does, one value for each result",
        )
    return b.convert(result, b.encoding) if isinstance(result, Value) else tuple(result)


def _takes(rule: Any, builder: Builder, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(rule).bind(builder, *args, **kwargs)
    except TypeError:
        return False
    return True


def cut(method: str, ops: Sequence[Op | CpuOp], results: Mapping[Value, str]) -> list[Segment]:
    """Segments that alternate between HTP and the CPU. `results` names the buffers to fill."""
    ops = _needed(_without_repeats(ops, results), results)
    runs = [tuple(run) for _, run in itertools.groupby(ops, type)]
    reads = [
        dict.fromkeys(x for op in run for x in op.inputs if isinstance(x, Value) and x.data is None)
        for run in runs
    ]
    segments = []
    for i, run in enumerate(runs):
        made = dict.fromkeys(value for op in run for value in op.outputs)
        wanted = set(results).union(*reads[i + 1 :])
        segments.append(
            Segment(
                method if len(runs) == 1 else f"{method}_{i}",
                run,
                {results.get(x, x.name): x for x in reads[i] if x not in made},
                {results.get(x, x.name): x for x in made if x in wanted},
            )
        )
    return segments


def _without_repeats(ops: Sequence[Op | CpuOp], results: Mapping[Value, str]) -> list[Op | CpuOp]:
    """What every head and layer derives from the mask and the RoPE rows is computed once."""
    first: dict[str, Op] = {}
    same: dict[Any, Any] = {}
    kept: list[Op | CpuOp] = []
    for op in ops:
        op = replace(op, inputs=tuple(same.get(x, x) for x in op.inputs))
        if isinstance(op, CpuOp):
            first.clear()  # cheaper to compute again than to carry into the next segment
        elif not any(y in results for y in op.outputs):
            inputs = [
                replace(x, name="") if getattr(x, "data", None) else x.name for x in op.inputs
            ]
            outputs = [replace(y, name="") for y in op.outputs]
            twin = first.setdefault(repr((op.type, op.package, op.params, inputs, outputs)), op)
            if twin is not op:
                same.update(zip(op.outputs, twin.outputs, strict=True))
                continue
        kept.append(op)
    return kept


def _needed(ops: Sequence[Op | CpuOp], results: Mapping[Value, str]) -> list[Op | CpuOp]:
    wanted: set[Value | Filter] = set(results)
    needed = []
    for op in reversed(ops):
        if wanted.intersection(op.outputs):
            wanted.update(op.inputs)
            needed.append(op)
    return needed[::-1]
