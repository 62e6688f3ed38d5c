"""CPU segments as methods that ExecuTorch traces.

A method takes its encodings as an input, from a section of the file. So one method, traced once
and with one set of scratch buffers, serves all layers and context lengths.
"""

import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from executorch import exir
from executorch.exir import schema
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from llm.artifact.manifest import SegmentRecord
from llm.base.plugins import blamed
from llm.errors import UserError
from llm.qnn.ir import CpuOp, Segment, Value

# The out variants of the quantize ops. It links against executorch.runtime, so it must come second.
importlib.import_module("executorch.kernels.quantized")

_STORED = {8: torch.uint8, 16: torch.uint16}
_FIX = "write it in other torch ops, or give it a rule: see docs/custom-ops.md"


class CpuMethods:
    def __init__(self) -> None:
        self.sections: dict[str, bytes] = {}
        self._methods: dict[Any, tuple[str, Segment]] = {}
        self._section_names: dict[bytes, str] = {}

    def add(self, segment: Segment) -> SegmentRecord:
        fresh = f"cpu{len(self._methods)}", segment
        method, _ = self._methods.setdefault(_form(segment), fresh)
        table = _encodings(segment).numpy().astype("<f8").tobytes()
        section = self._section_names.setdefault(table, f"cpu_encodings{len(self.sections)}")
        self.sections[section] = table
        inputs, ops = [f"section:{section}", *segment.inputs], [op.type for op in segment.ops]
        return SegmentRecord(method, inputs, list(segment.outputs), ops)

    def program(self) -> schema.Program:
        methods = {name: _traced_segment(segment) for name, segment in self._methods.values()}
        return _lowered(methods).executorch_program


def require_kernels(op: CpuOp) -> None:
    """Runs `op` on the kernels that the runner links, and compares the result with torch's."""
    what = f"{op.type} has no rule for HTP and no CPU kernel"
    generator = torch.Generator().manual_seed(0)
    traced_on, tried_on = ([_random(x, generator) for x in op.inputs] for _ in range(2))
    with blamed(what, _FIX):
        traced = _traced(op.call, traced_on)
        if traced.range_constraints:
            raise UserError(
                f"{op.type} gives a shape that depends on its input's values",
                "keep shapes fixed, as torch.where does",
            )
        lowered = _lowered({"forward": traced})
        runtime = Runtime.get()
        (plan,) = lowered.executorch_program.execution_plan
        needed = {f"{kernel.name}.{kernel.overload}".rstrip(".") for kernel in plan.operators}
        if missing := needed - runtime.operator_registry.operator_names:
            raise UserError(f"{what}: ExecuTorch lacks {', '.join(sorted(missing))}", _FIX)
        program = runtime.load_program(lowered.buffer)
        results = program.load_method("forward").execute(tried_on)
        for result, expected in zip(results, op.call(*tried_on), strict=True):
            close = torch.isclose(result.double(), expected.double(), 1e-3, 1e-4, equal_nan=True)
            if close.float().mean() < 0.99:  # a few may fall on the other side of a step
                raise UserError(
                    f"{what}: traced, it gives other results, as code outside torch does", _FIX
                )


def _values(segment: Segment) -> list[Value]:
    """In an order that depends on the segment's form alone."""
    found = (x for op in _ops(segment) for x in (*op.inputs, *op.outputs))
    return list(dict.fromkeys(found))


def _ops(segment: Segment) -> Iterator[CpuOp]:
    return (op for op in segment.ops if isinstance(op, CpuOp))


def _form(segment: Segment) -> Any:
    """All that decides a segment's method."""
    values = _values(segment)

    def places(some: Iterable[Value]) -> tuple[int, ...]:
        return tuple(map(values.index, some))

    return (
        tuple(replace(x, name="") if x.data else (x.shape, _dtype(x)) for x in values),
        tuple((op.call, places(op.inputs), places(op.outputs)) for op in _ops(segment)),
        places(segment.inputs.values()),
        places(segment.outputs.values()),
    )


def _encodings(segment: Segment) -> Tensor:
    """A scale and a zero point for each value."""
    found = (x.encoding for x in _values(segment))
    rows = [(e.scale, e.zero_point) if e else (1, 0) for e in found]
    return torch.tensor(rows, dtype=torch.float64)


def _traced_segment(segment: Segment) -> torch.export.ExportedProgram:
    """Each op's result is quantized, even for the next op, so that it rounds as simulated."""
    values, quantized = _values(segment), torch.ops.quantized_decomposed
    constants = {
        x: torch.tensor(np.frombuffer(x.data, f"<u{x.encoding.bits // 8}")).reshape(x.shape)
        for x in values
        if x.data and x.encoding
    }

    def run(encodings: Tensor, *inputs: Tensor) -> list[Tensor]:
        def converted(convert: Any, tensor: Tensor, x: Value) -> Tensor:
            assert x.encoding
            scale, zero_point = encodings[values.index(x)]
            return convert(tensor, scale, zero_point.long(), 0, x.encoding.largest, _dtype(x))

        def load(x: Value) -> Tensor:
            if x.encoding is None:
                return stored[x]
            return converted(quantized.dequantize_per_tensor.tensor, stored[x], x)

        stored = constants | dict(zip(segment.inputs.values(), inputs, strict=True))
        for op in _ops(segment):
            for y, result in zip(op.outputs, op.call(*map(load, op.inputs)), strict=True):
                stored[y] = (
                    converted(quantized.quantize_per_tensor.tensor, result.float(), y)
                    if y.encoding
                    else result.clone()  # an output needs memory of its own
                )
        return [stored[y] for y in segment.outputs.values()]

    inputs = [_filled(x) for x in segment.inputs.values()]
    return _traced(run, [_encodings(segment), *inputs])


def _dtype(x: Value) -> torch.dtype:
    return _STORED[x.encoding.bits] if x.encoding else getattr(torch, str(x.dtype))


def _filled(x: Value) -> Tensor:
    return torch.full(x.shape, x.encoding.largest if x.encoding else 1, dtype=_dtype(x))


def _random(x: Value, generator: torch.Generator) -> Tensor:
    if x.encoding:
        return torch.randn(x.shape, generator=generator)
    divisor_or_index = 1 if x.dtype != "bool" else 0
    return torch.randint(divisor_or_index, 2, x.shape, generator=generator).to(_dtype(x))


class _Inlining(TorchDispatchMode):
    """Runs the implementation of a `torch.library` op in the open, so that a trace sees its ops."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace in ("aten", "prim", "prims", "quantized_decomposed"):
            return op(*args, **kwargs or {})
        with self:
            return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})


def _traced(function: Callable[..., Any], inputs: Sequence[Tensor]) -> torch.export.ExportedProgram:
    def inlined(tensors: Sequence[Tensor]) -> Any:
        with _Inlining():
            return function(*tensors)

    return torch.export.export(make_fx(inlined)(list(inputs)), (list(inputs),))


def _lowered(methods: dict[str, torch.export.ExportedProgram]) -> exir.ExecutorchProgramManager:
    # Kernels exist for some ops outside the core set too. All buffers are row-major.
    edge = exir.EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)
    planning = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    config = exir.ExecutorchBackendConfig(memory_planning_pass=planning)
    return exir.to_edge(methods, compile_config=edge).to_executorch(config)
