"""Arithmetic in fp16, for rules that take many ops."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from llm.qnn.ir import Value
from llm.qnn.lowering.builder import Builder
from llm.qnn.lowering.rules import TILE_COLUMNS, TILE_ROWS
from llm.quant.encoding import HALF

Operand = Value | Tensor | float

_LEAST_EXPONENT = -30.0  # HTP's Exp gives NaN far below this
_GREATEST_EXPONENT = 11.0  # whose power fp16 holds


def tiled_shape(rows: int) -> tuple[int, int, int]:
    """The axes before the channels, in what `Halves.tiled` returns."""
    return (1, 1, rows) if rows % TILE_COLUMNS else (1, rows // TILE_COLUMNS, TILE_COLUMNS)


class Halves:
    """Adds ops to a builder, and works out the shapes of their results."""

    def __init__(self, builder: Builder) -> None:
        self.b = builder

    def op(
        self, type: str, inputs: Sequence[Operand], shape: Sequence[int], **params: Any
    ) -> Value:
        values = [x if isinstance(x, Value) else self.constant(x) for x in inputs]
        return self.b.op(type, values, shape, HALF, **params)

    def constant(self, x: Tensor | float) -> Value:
        return self.b.constant(x, HALF)

    def convert(self, x: Value) -> Value:
        return self.b.convert(x, HALF)

    def _each(self, name: str, *inputs: Operand) -> Value:
        shape = torch.broadcast_shapes(*(getattr(x, "shape", ()) for x in inputs))
        return self.op(name, inputs, shape)

    def add(self, x: Operand, y: Operand) -> Value:
        return self._each("ElementWiseAdd", x, y)

    def subtract(self, x: Operand, y: Operand) -> Value:
        return self._each("ElementWiseSubtract", x, y)

    def multiply(self, x: Operand, y: Operand) -> Value:
        return self._each("ElementWiseMultiply", x, y)

    def maximum(self, x: Operand, y: Operand) -> Value:
        return self._each("ElementWiseMaximum", x, y)

    def minimum(self, x: Operand, y: Operand) -> Value:
        return self._each("ElementWiseMinimum", x, y)

    def sigmoid(self, x: Value) -> Value:
        return self._each("Sigmoid", x)

    def silu(self, x: Value) -> Value:
        """The compiler may fuse this into the op before, as a table that is 20 dB less exact. It
        does after a convolution without dilation, and after a sum of rows that fill no tiles."""
        return self.multiply(x, self.sigmoid(x))

    def slow_silu(self, x: Value) -> Value:
        """Exact after any op."""
        exponents = self.minimum(self.multiply(x, -1.0), _GREATEST_EXPONENT)
        powers = self._each("ElementWiseExp", exponents)
        return self._each("ElementWiseDivide", x, self.add(powers, 1.0))

    def exp(self, x: Value) -> Value:
        return self._each("ElementWiseExp", self.maximum(x, _LEAST_EXPONENT))

    def matmul(self, x: Value, y: Value) -> Value:
        if x.shape[3] == 1:  # HTP gets these wrong
            return self.multiply(x, y)
        return self.op("MatMul", [x, y], (*x.shape[:3], y.shape[3]))

    def rms_norm(self, x: Value, gain: float, eps: float) -> Value:
        """HTP gives noise for many shapes whose second axis is not 1."""
        rows = self.flat(x)
        weights = torch.full([x.shape[3]], gain), torch.zeros(x.shape[3])
        normed = self.op("RmsNorm", [rows, *weights], rows.shape, epsilon=eps, axes=[3])
        return self.reshape(normed, *x.shape)

    def delayed(self, x: Value, until: Value) -> Value:
        """`x` as it is, but only once `until` is computed. The two have the same channels."""
        return self.minimum(x, self.maximum(self.last_row(until), torch.finfo(torch.half).max))

    def tiled(self, x: Value) -> Value:
        """The same rows in a column of HTP's tiles, so that each 32 neighbours fill one."""
        return self.reshape(x, *tiled_shape(math.prod(x.shape[:3])), x.shape[3])

    def across(self, x: Value) -> Value:
        """The same rows in a row of tiles, which is faster if they will not be split."""
        return self.reshape(x, 1, math.gcd(math.prod(x.shape[:3]), TILE_ROWS), -1, x.shape[3])

    def flat(self, x: Value) -> Value:
        """The same rows as a plain matrix, which the right side of a product must be."""
        return self.reshape(x, 1, 1, -1, x.shape[3])

    def last_row(self, x: Value) -> Value:
        return self.part(self.part(x, x.shape[1] - 1, 1, 1), x.shape[2] - 1, 1, 2)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.b.reshape(x, torch.empty(x.shape, device="meta").reshape(shape).shape)

    def transpose(self, x: Value) -> Value:
        x = self.flat(x)
        shape = 1, 1, x.shape[3], x.shape[2]
        if 1 in shape[2:]:
            return self.reshape(x, *shape)
        return self.b.op("Transpose", [x], shape, x.encoding, perm=[0, 1, 3, 2])

    def split(self, x: Value, sizes: int | Sequence[int], dim: int) -> tuple[Value, ...]:
        """Into parts of these sizes, or into so many equal ones."""
        sizes = [x.shape[dim] // sizes] * sizes if isinstance(sizes, int) else sizes
        if math.prod(x.shape[:3]) > 1:
            return self.b.split(x, sizes, dim)
        ends = itertools.accumulate(sizes)  # HTP splits a single row wrongly
        return tuple(self.part(x, end - n, n, dim) for end, n in zip(ends, sizes, strict=True))

    def part(self, x: Value, start: int, count: int, dim: int) -> Value:
        ranges = [[0, size, 1] for size in x.shape]
        ranges[dim] = [start, start + count, 1]
        shape = [end - first for first, end, _ in ranges]
        return (
            x
            if count == x.shape[dim]
            else self.b.op("StridedSlice", [x], shape, x.encoding, ranges=ranges)
        )

    def join(self, parts: Sequence[Value], dim: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return self.b.op("Concat", parts, shape, parts[0].encoding, axis=dim)
