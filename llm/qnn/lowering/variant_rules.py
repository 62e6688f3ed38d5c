"""Rules for ops that the standard block does not use, and variants often do."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch

from llm.qnn.ir import Value
from llm.qnn.lowering.builder import Builder, Declined, register_rule
from llm.qnn.lowering.rules import STEP_FACTOR, add, multiply, near_zero
from llm.quant.encoding import SIGNED_UNIT, UNIT, Encoding

_GELU_BEND = 8.0  # further from zero than this, GELU is ReLU
_GELU_DIP = 0.17  # the most that it lies below ReLU

register_rule("relu")(lambda b, x, inplace=False: _positive(b, x))
register_rule("abs")(lambda b, x: _select(b, "ElementWiseAbs", x))
register_rule("maximum")(lambda b, x, y: _select(b, "ElementWiseMaximum", x, y))
register_rule("minimum")(lambda b, x, y: _select(b, "ElementWiseMinimum", x, y))


def _select(b: Builder, type: str, *inputs: Value) -> Value:
    return b.op(type, [_within_reach(b, x, b.encoding) for x in inputs])


def _within_reach(b: Builder, x: Value, output: Encoding | None) -> Value:
    """For an op whose result is one of its inputs, or its size. These overflow where the output's
    step is thousands of times finer. What the conversion clips, the output would clip too."""
    assert x.encoding and output
    if x.encoding.scale <= output.scale * STEP_FACTOR:
        return x
    reach = max(-output.low, output.high)
    return b.convert(x, Encoding.covering(-reach, reach, x.encoding.bits))


def _positive(b: Builder, x: Value, encoding: Encoding | None = None) -> Value:
    """QNN's Relu fails on more encodings than its maximum does."""
    x = _within_reach(b, x, encoding or b.encoding)
    return b.op("ElementWiseMaximum", [x, b.constant(0.0, x.encoding)], encoding=encoding)


@register_rule("sub")
def subtract(b: Builder, x: Value | float, y: Value | float) -> Value:
    """QNN's subtraction gives garbage for a coarse output with a zero point near its top."""
    if not isinstance(y, Value):
        return add(b, x, -y)
    assert y.encoding
    mirrored = Encoding.covering(-y.encoding.high, -y.encoding.low, 16)
    return add(b, x, b.op("ElementWiseMultiply", [y, b.constant(-1.0)], y.shape, mirrored))


@register_rule("silu")
def silu(b: Builder, x: Value, inplace: bool = False) -> Value:
    return multiply(b, x, b.op("Sigmoid", [near_zero(b, x)], encoding=UNIT))


@register_rule("gelu")
def gelu(b: Builder, x: Value, approximate: str = "none") -> Value:
    """HTP has one Gelu for both of torch's kinds, which differ by less than 0.0005. It is a table
    over the input's whole range, so a wide input gives it only the part near zero."""
    assert x.encoding and b.encoding
    if x.encoding.high - x.encoding.low < 4 * _GELU_BEND:
        return b.op("Gelu", [x])
    near = b.convert(x, Encoding.covering(-_GELU_BEND, _GELU_BEND, 16))
    bent = b.op("Gelu", [near], encoding=near.encoding)
    dip = b.op("ElementWiseSubtract", [bent, _positive(b, near, near.encoding)], None, SIGNED_UNIT)
    relu = _positive(b, x, Encoding.covering(0, b.encoding.high + _GELU_DIP, 16))
    return b.op("ElementWiseAdd", [relu, dip])


@register_rule("square", "pow")
def square(b: Builder, x: Value, exponent: Any = 2) -> Value:
    if exponent != 2:
        raise Declined
    return multiply(b, x, x)


@register_rule("clamp", "clip")
def clamp(b: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    if isinstance(min, Value) or isinstance(max, Value):
        raise Declined
    x = _within_reach(b, x, b.encoding)
    assert x.encoding
    low, high = x.encoding.low if min is None else min, x.encoding.high if max is None else max
    return b.op("ReluMinMax", [x], min_value=float(low), max_value=float(high))


@register_rule("mean")
def mean(b: Builder, x: Value, dim: int | Sequence[int] | None, keepdim: bool = False) -> Value:
    if dim is None:
        raise Declined
    axes = sorted(d % len(x.shape) for d in (dim if isinstance(dim, Sequence) else [dim]))
    assert x.encoding and b.encoding
    # A far coarser output can come out as garbage. The input's range holds its mean too.
    finer = min(b.encoding, x.encoding, key=lambda encoding: encoding.scale)
    return b.convert(b.op("ReduceMean", [x], None, finer, axes=axes, keep_dims=keepdim), b.encoding)


@register_rule("clone", "detach", "float", "to", "type_as")
def copy(b: Builder, x: Value, *_: Any, **__: Any) -> Value:
    if b.example.dtype != torch.float32:
        raise Declined
    return x


@register_rule("dropout")
def dropout(b: Builder, x: Value, p: float = 0.5, training: bool = True, **_: Any) -> Value:
    if training:
        raise Declined
    return x


@register_rule("getitem")
def take(b: Builder, x: Value, index: Any) -> Value:
    """Whole numbers, and slices with a step of 1."""
    given = [i for i in (index if isinstance(index, tuple) else (index,)) if i is not None]
    if not all(type(i) in (int, slice, EllipsisType) for i in given):
        raise Declined
    if ... in given:
        at = given.index(...)
        given[at : at + 1] = [slice(None)] * (len(x.shape) - len(given) + 1)
    for dim, (i, size) in enumerate(zip(given, x.shape, strict=False)):
        start, stop, step = i.indices(size) if isinstance(i, slice) else (i % size, i % size + 1, 1)
        if step != 1:
            raise Declined
        sizes = [n for n in (start, stop - start, size - stop) if n]
        x = b.split(x, sizes, dim)[1 if start else 0]
    return b.reshape(x, b.shape)
