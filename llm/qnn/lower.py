"""The emitter: walks a traced graph, applies the rules, and cuts the ops into segments."""

import contextlib
import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

import llm.qnn.rules  # noqa: F401  (fills the table)
from llm.errors import UserError
from llm.model.graph import CONVERSIONS, Graph, Node
from llm.model.walk import map_tensors
from llm.qnn.builder import RULES, Builder, Declined
from llm.qnn.ir import CpuOp, Filter, Op, Segment, Value
from llm.quant.ranges import MOVES, Encodings


@dataclass(frozen=True)
class Layer:
    """What makes one layer of the shared graph."""

    name: str
    file: Path  # of its rounded weights
    digest: str
    bits: Mapping[str, int]  # of each linear layer's weights
    encodings: Encodings


def lower(
    graph: Graph, examples: Mapping[Node, Any], layer: Layer, inputs: Sequence[Value]
) -> tuple[list[Op | CpuOp], list[Value]]:
    """One layer's ops and outputs, for the shapes of `examples`."""
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    ops: list[Op | CpuOp] = []
    for index, node in enumerate(graph.nodes):
        if node.op == "input":
            continue
        moved = {x.encoding for x in _leaves([values[s] for s in node.sources()], Value)}
        keeps = node.op in MOVES and node.op not in CONVERSIONS and len(moved) == 1
        encoding = moved.pop() if keeps else layer.encodings.get(node.name)
        builder = Builder(f"{layer.name}.{node.name}.{index}", examples[node], encoding)
        args, kwargs = node.arguments(values.__getitem__)
        if not _leaves(examples[node], Tensor):
            values[node] = examples[node]  # a shape, or arithmetic on one
        elif node.op == "getitem" and isinstance(args[0], tuple):
            values[node] = args[0][args[1]]
        elif node.op == "constant" and builder.encoding:
            values[node] = builder.constant(node.call(), builder.encoding)
        else:
            values[node] = _apply(builder, node, (*args, *_weights(node, layer)), kwargs, values)
            ops += builder.ops
    return ops, [values[node] for node in graph.outputs]


def _weights(node: Node, layer: Layer) -> tuple[Any, ...]:
    """The arguments that a module's rule gets after the input."""
    if node.module is None:
        return ()
    with safe_open(layer.file, "pt") as file:
        if isinstance(node.module, nn.RMSNorm):
            return file.get_tensor(f"{node.name}.weight").clone(), node.module.eps
        scales = file.get_tensor(f"{node.name}.scales").clone()
        bias = None if node.module.bias is None else file.get_tensor(f"{node.name}.bias").clone()
    stored = layer.file, layer.digest, node.name, layer.bits[node.name], range(len(scales))
    return Filter(f"{layer.name}.{node.name}.weight", *stored), scales, bias


def _apply(b: Builder, node: Node, args: Any, kwargs: Any, values: Mapping[Node, Any]) -> Any:
    sources = list(dict.fromkeys(node.sources()))
    inputs = tuple(_leaves([values[source] for source in sources], Value))
    rule = RULES.get(node.op)
    if rule and b.encoding and all(x.encoding for x in inputs) and _takes(rule, b, args, kwargs):
        with contextlib.suppress(Declined):
            return rule(b, *args, **kwargs)
    if node.module is not None:
        raise UserError(
            f"{node.name} cannot be lowered for an input of shape {list(args[0].shape)}",
            "give it a float tensor of four dimensions",
        )

    def call(*tensors: Tensor) -> Any:
        real = dict(zip(inputs, tensors, strict=True))
        real_args, real_kwargs = node.arguments(lambda n: _replaced(values[n], real))
        return node.call(*real_args, **real_kwargs)

    def output(example: Tensor) -> Value:
        if example.is_floating_point():
            return b.value(example.shape, b.encoding)
        return b.value(example.shape, None, dtype=str(example.dtype).removeprefix("torch."))

    result = map_tensors(b.example, output)
    b.ops = [CpuOp(node.op, inputs, tuple(_leaves(result, Value)), call)]
    return result


def _takes(rule: Any, builder: Builder, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(rule).bind(builder, *args, **kwargs)
    except TypeError:
        return False
    return True


def _leaves(value: Any, kind: type) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item, kind)]
    return [value] if isinstance(value, kind) else []


def _replaced(value: Any, real: Mapping[Value, Tensor]) -> Any:
    if isinstance(value, Value):
        return real[value]
    return tuple(_replaced(item, real) for item in value) if _leaves(value, Value) else value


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
        if isinstance(op, Op) and not any(y in results for y in op.outputs):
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
