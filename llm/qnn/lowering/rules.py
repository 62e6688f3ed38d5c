"""The table of rules: how each op of a traced block is written in QNN's ops."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llm.model.graph import CONVERSIONS
from llm.qnn.ir import Filter, Op, Value
from llm.qnn.lowering.builder import Builder, Declined, register_rule
from llm.quant.encoding import UNIT, Encoding
from llm.quant.ranges import MASK_MARGIN, masked
from llm.quant.sums import with_exact_factor

TILE_ROWS = 8  # HTP's tiles are 8 rows high, so tokens laid out in one row fill an eighth of them
TILE_COLUMNS = 4  # of 16-bit values
_LARGEST_HEAD = 256
# Attention over more positions than a context of 8,192 has would spill, and so mixes its values in
# pieces. Splitting the scores' product too, or the softmax, gains nothing.
_LONGEST_SUM, _PIECE = 8192 + 128, 4096
# Limits of HTP's kernels, found by tests/support/op_sweep.py. Each has a margin.
_SUMS_IN_A_STEP = {8: 2**22, 16: 2**30}  # by the weights' bits; it fails from 2.8 times this
_FUSED_SOFTMAX_STEP = 0.25  # the fused masked softmax gives noise from ln 2
# Softmax truncates its input's step to whole units of ln 2 / 2^22. This one, 0.0003, loses little.
_FINEST_SOFTMAX_STEP = 1800.1 * math.log(2) / 2**22
_MASK_DEPTH = 16  # over the depth needed; an addition is only as exact as its coarser input
_TABLE_STEP = 0.5  # the fused SiLU fails from 2
STEP_FACTOR = 1024  # an input's step over the output's; some ops overflow from about 4,096


@register_rule("linear")
def linear(
    b: Builder, x: Value, weight: Filter, scales: Tensor, bias: Tensor | None, groups: int = 1
) -> Value:
    if len(x.shape) != 4:
        raise Declined
    assert x.encoding and b.encoding
    given, low, high = x.encoding.scale, b.encoding.low, b.encoding.high
    if bias is not None:  # the product alone may then be this wide
        low, high = low - bias.max().item(), high - bias.min().item()
    # A channel whose integer sums count for almost nothing in the output's steps, such as a pruned
    # one, comes out of HTP as garbage. It gets a coarser scale, which costs less than a step.
    step = max(b.encoding.scale, (high - low) / b.encoding.largest)
    least = step / x.encoding.scale / _SUMS_IN_A_STEP[max(weight.bits, 8)]
    if scales.min() < least:
        weight, scales = replace(weight, least_scale=least), scales.clamp(min=least)

    rounds = weight.rounds_sums and x.encoding.bits == 16
    zero_point = x.encoding.zero_point if rounds else None

    def convolve(y: Encoding, only_rounds: bool = False) -> Value:
        own = weight
        if b.half_scales:
            own = replace(own, input_over_output=given / y.scale, output_zero_point=y.zero_point)
        inputs: list[Value | Filter] = [x, own]
        added = None if bias is None or only_rounds else bias.float().numpy().tobytes()
        if rounds or added:
            as_bias = replace(own, name=f"{own.name}.bias", bias_unit=given)
            inputs.append(replace(as_bias, bias=added, input_zero_point=zero_point))
        ones, no_padding = [1, 1], [[0, 0], [0, 0]]
        params: dict[str, Any] = {"stride": ones, "dilation": ones, "pad_amount": no_padding}
        return b.op("Conv2d", inputs, b.shape, y, group=groups, **params)

    # HTP adds a bias to the integer sums, whatever encoding it is given. One too large for them,
    # as Qwen2's key biases can be, takes an op of its own.
    if bias is None or (bias / scales).abs().max() / given < 2**30:
        return convolve(b.encoding)
    product = convolve(Encoding.covering(low, high, b.encoding.bits), only_rounds=True)
    wide = b.convert(product, Encoding.covering(low, high, 16))
    total = Encoding.covering(b.encoding.low, b.encoding.high, 16) if b.encoding.bits < 16 else None
    return b.convert(b.op("ElementWiseAdd", [wide, b.constant(bias)], encoding=total), b.encoding)


@register_rule("rms_norm")
def rms_norm(b: Builder, x: Value, gain: Tensor, eps: float) -> Value:
    assert b.encoding
    bias = b.constant(torch.zeros_like(gain), Encoding(16, b.encoding.scale, 0))
    weights, axes = [b.constant(gain), bias], [len(x.shape) - 1]
    # HTP runs an RmsNorm on one thread, so prefill splits its tokens among several such ops.
    pieces = x.shape[2] // TILE_COLUMNS if _tiled(x) and len(gain) > _LARGEST_HEAD else 1
    parts = b.split(x, [x.shape[-2] // pieces] * pieces, -2)
    return concatenate(
        b, [b.op("RmsNorm", [p, *weights], p.shape, epsilon=eps, axes=axes) for p in parts], -2
    )


def _tiled(x: Value) -> bool:
    return len(x.shape) == 4 and x.shape[1] == TILE_ROWS and x.shape[2] % TILE_COLUMNS == 0


@register_rule(*CONVERSIONS, "contiguous", "from_half")
def convert(b: Builder, x: Value) -> Value:
    return b.convert(x, b.encoding)


def near_zero(b: Builder, x: Value) -> Value:
    """For a function that is constant far from zero. HTP's tables for those, and its fusion of
    `x * sigmoid(x)`, fail on very wide ranges."""
    assert x.encoding
    return b.convert(x, Encoding.covering(-16, 16, 16)) if x.encoding.scale > _TABLE_STEP else x


def _values(b: Builder, *operands: Value | float) -> list[Value]:
    return [v if isinstance(v, Value) else b.constant(v) for v in operands]


@register_rule("add")
def add(b: Builder, x: Value | float, y: Value | float) -> Value:
    return b.op("ElementWiseAdd", _values(b, x, y))


@register_rule("mul")
def multiply(b: Builder, x: Value | float, y: Value | float) -> Value:
    """HTP fuses a product with a sigmoid into SiLU, which overflows on a far finer output."""
    inputs, output = _values(b, x, y), b.encoding
    for gate, other in (inputs, inputs[::-1]):
        if output and other.encoding and gate.encoding == UNIT:
            output = replace(output, scale=max(output.scale, other.encoding.scale / STEP_FACTOR))
    return b.convert(b.op("ElementWiseMultiply", inputs, encoding=output), b.encoding)


register_rule("sigmoid")(lambda b, x: b.op("Sigmoid", [near_zero(b, x)]))
register_rule("tanh")(lambda b, x: b.op("Tanh", [near_zero(b, x)]))


@register_rule("matmul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    assert x.encoding and y.encoding and b.encoding
    given, terms = (x.encoding, y.encoding), x.shape[-1]

    def product(left: Value, right: Value, encoding: Encoding) -> Value:
        exact = with_exact_factor(*given, encoding) if b.half_scales else encoding
        return b.op("MatMul", [left, right], encoding=exact)

    if terms <= _LONGEST_SUM or x.encoding != UNIT:
        return product(x, y, b.encoding)
    # Attention's shares add up to one, so each partial sum lies in the range of the values.
    partial = Encoding.covering(y.encoding.low, y.encoding.high, 16)
    sizes = [min(_PIECE, terms - start) for start in range(0, terms - _PIECE // 2, _PIECE)]
    sizes[-1] += terms - sum(sizes)
    pieces = zip(b.split(x, sizes, -1), b.split(y, sizes, -2), strict=True)
    total, *others = (product(*pair, partial) for pair in pieces)
    for other in others:
        total = b.op("ElementWiseAdd", [total, other], encoding=partial)
    return b.convert(total, b.encoding)


@register_rule("div")
def divide(b: Builder, x: Value | float, y: Value | float) -> Value:
    if isinstance(y, Value):
        raise Declined
    return multiply(b, x, 1 / y)


@register_rule("neg")
def negate(b: Builder, x: Value) -> Value:
    return multiply(b, x, -1.0)


@register_rule("softmax")
def softmax(b: Builder, x: Value, dim: int, **_: Any) -> Value:
    if dim % len(x.shape) != len(x.shape) - 1:
        raise Declined
    assert x.encoding
    if x.encoding.scale < _FINEST_SOFTMAX_STEP:
        x = b.convert(x, Encoding(16, _FINEST_SOFTMAX_STEP, x.encoding.zero_point))
    return b.op("Softmax", [x], axis=len(x.shape) - 1)


@register_rule("masked_softmax")
def masked_softmax(b: Builder, scores: Value, mask: Value) -> Value:
    assert scores.encoding and mask.encoding
    wider = masked(scores.encoding)
    if not _tiled(scores) or scores.encoding.scale > _FUSED_SOFTMAX_STEP:
        if mask.encoding.scale > _MASK_DEPTH * wider.scale:  # another layer has far wider scores
            mask = b.convert(mask, Encoding(16, wider.scale, wider.largest))
        return softmax(b, b.op("ElementWiseAdd", [scores, mask], encoding=wider), -1)
    # HTP fuses exactly this pattern of ops. The fused form makes prefill 4% faster but decoding
    # slower, so only prefill uses it.
    visible = b.value(mask.shape, None, dtype="bool")
    b.ops.append(Op("ElementWiseEqual", (mask, b.constant(0.0, mask.encoding)), (visible,), {}))
    column = (*scores.shape[:-1], 1)
    least = b.op("ReduceMin", [scores], column, scores.encoding, axes=[3], keep_dims=True)
    floor = b.op("ElementWiseAdd", [least, b.constant(-MASK_MARGIN)], column, wider)
    return softmax(b, b.op("ElementWiseSelect", [visible, scores, floor], encoding=wider), -1)


@register_rule("reshape", "view", "flatten", "squeeze", "unsqueeze")
def reshape(b: Builder, x: Value, *_: Any, **__: Any) -> Value:
    return b.reshape(x, b.shape)


@register_rule("permute")
def permute(b: Builder, x: Value, *dims: Any) -> Value:
    order = [dim % len(x.shape) for dim in (dims[0] if isinstance(dims[0], Sequence) else dims)]
    moved = [dim for dim in order if x.shape[dim] > 1]
    return b.reshape(x, b.shape) if moved == sorted(moved) else b.op("Transpose", [x], perm=order)


@register_rule("transpose")
def transpose(b: Builder, x: Value, dim0: int, dim1: int) -> Value:
    order = list(range(len(x.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(b, x, order)


@register_rule("cat")
def concatenate(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    if len(tensors) == 1:
        return tensors[0]
    return b.op("Concat", tensors, axis=dim % len(b.shape))


@register_rule("split", "chunk")
def split(b: Builder, x: Value, _: Any, dim: int = 0) -> tuple[Value, ...]:
    return b.split(x, [part.shape[dim] for part in b.example], dim)


@register_rule("fenced")
def fence(b: Builder, x: Value) -> Value:
    """A split and its inverse: free at run time, but the compiler moves no other split past."""
    if x.shape[1] != TILE_ROWS or x.shape[2] % 2:
        return x
    return concatenate(b, b.split(x, [x.shape[2] // 2] * 2, 2), 2)
