"""A graph of QNN ops as plain data: cheap to hash, and to hand to the compiler's process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm.quant.encoding import Encoding

BUILT_IN = "qti.aisw"

Param = bool | int | float | list[Any]


@dataclass(frozen=True)
class Value:
    """A tensor. Only the CPU can use one with no encoding, whose torch `dtype` is then given."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding | None
    data: bytes | None = None  # of a constant
    dtype: str | None = None


@dataclass(frozen=True)
class Filter:
    """A linear layer's rounded weights, which stay in the cache until they are compiled."""

    name: str
    file: Path = field(repr=False)  # the repr is a cache key: the content counts, not the place
    digest: str
    layer: str
    bits: int
    rows: range
    rounds_sums: bool = False  # the method `round_sums`
    # If given, this stands for a bias, in units of this times each channel's scale.
    bias_unit: float | None = None
    bias: bytes | None = None  # float32; without it, the bias only rounds the sums
    input_zero_point: int | None = None  # of a bias that rounds the sums
    least_scale: float = 0.0  # a channel with a finer scale is rounded again, to this one
    # Only with `Soc.half_scales`: the input's scale over the output's, and the output's zero point.
    input_over_output: float | None = None
    output_zero_point: int = 0


@dataclass(frozen=True)
class Op:
    type: str
    inputs: tuple[Value | Filter, ...]
    outputs: tuple[Value, ...]
    params: dict[str, Param]
    package: str = BUILT_IN


@dataclass(frozen=True)
class CpuOp:
    """An op with no rule. `call` takes the real values of `inputs`, and gives the outputs'."""

    type: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    call: Callable[..., Any] = field(repr=False)


@dataclass(frozen=True)
class Segment:
    """Ops that run in one call, as one method of the program: all on HTP or all on the CPU."""

    method: str
    ops: tuple[Op | CpuOp, ...]
    inputs: dict[str, Value]  # by buffer name
    outputs: dict[str, Value]  # in the order in which the ops create them

    @property
    def on_cpu(self) -> bool:
        return isinstance(self.ops[0], CpuOp)
