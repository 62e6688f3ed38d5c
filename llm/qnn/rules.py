"""The table of rules: how each op of a traced block is written in QNN's ops."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from llm.qnn.builder import Builder, Declined, register_rule
from llm.qnn.ir import Filter, Op, Value
from llm.quant.encoding import Encoding


@register_rule("linear")
def linear(b: Builder, x: Value, weight: Filter, bias: Filter | None) -> Value:
    if len(x.shape) != 4:
        raise Declined
    inputs: list[Value | Filter] = [x, weight, *([bias] if bias else [])]
    ones, no_padding = [1, 1], [[0, 0], [0, 0]]
    return b.op("Conv2d", inputs, stride=ones, dilation=ones, pad_amount=no_padding, group=1)


@register_rule("rms_norm")
def rms_norm(b: Builder, x: Value, gain: Tensor, eps: float) -> Value:
    assert b.encoding
    bias = b.constant(torch.zeros_like(gain), Encoding(16, b.encoding.scale, 0))
    return b.op("RmsNorm", [x, b.constant(gain), bias], epsilon=eps, axes=[len(x.shape) - 1])


@register_rule("linear_input", "cached", "contiguous")
def convert(b: Builder, x: Value) -> Value:
    return b.convert(x, b.encoding)


def _elementwise(type: str) -> Callable[..., Value]:
    def rule(b: Builder, x: Value | float, y: Value | float) -> Value:
        return b.op(type, [v if isinstance(v, Value) else b.constant(v) for v in (x, y)])

    return rule


register_rule("add")(_elementwise("ElementWiseAdd"))
register_rule("sub")(_elementwise("ElementWiseSubtract"))
multiply = register_rule("mul")(_elementwise("ElementWiseMultiply"))


@register_rule("div")
def divide(b: Builder, x: Value | float, y: Value | float) -> Value:
    if isinstance(y, Value):
        raise Declined
    return multiply(b, x, 1 / y)


@register_rule("neg")
def negate(b: Builder, x: Value) -> Value:
    return multiply(b, x, -1.0)


@register_rule("sigmoid")
def sigmoid(b: Builder, x: Value) -> Value:
    return b.op("Sigmoid", [x])


@register_rule("tanh")
def tanh(b: Builder, x: Value) -> Value:
    return b.op("Tanh", [x])


@register_rule("softmax")
def softmax(b: Builder, x: Value, dim: int, **_: Any) -> Value:
    if dim % len(x.shape) != len(x.shape) - 1:
        raise Declined
    return b.op("Softmax", [x], axis=len(x.shape) - 1)


@register_rule("matmul")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    return b.op("MatMul", [x, y])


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
    if len(b.example) == 1:
        return (x,)
    parts = tuple(b.value(part.shape, x.encoding) for part in b.example)
    ends = list(itertools.accumulate(part.shape[dim] for part in parts))
    b.ops.append(Op("Split", (x,), parts, {"axis": dim % len(x.shape), "split_index": ends[:-1]}))
    return parts
