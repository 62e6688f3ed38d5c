"""What HTP's products of 16-bit activations lose before their result is rounded.

They drop the low bits of their integer sums: 8 with 8-bit or 4-bit factors, 16 with 16-bit ones.
The error is always downwards, so it adds up along the residual stream. In the widest scheme it is
larger than all rounding together.

A linear layer sums its unsigned inputs times the weights, and truncates that to whole units of
2^8 or 2^16. It then adds the zero point's term and the bias, each shortened to whole units on its
own. So, in units, a channel whose exact product is y gives

    floor(y + offset) + whole units of bias

where the offset, from -1/2 to 1/2, is what shortening took from the zero point's term.

V68 and V69 (`Soc.half_scales`) turn sums into outputs by a factor with float16's 11 bits. They add
the output's zero point before that, as a part of the bias. So it is shortened with the bias, and
the factor's rounding error would move it by up to 32 steps. The kit picks factors that are exact.

The compiler's process imports this module, so it does without torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from llm.quant.encoding import Encoding

if TYPE_CHECKING:
    from torch import Tensor

LayerArrays = Mapping[
    str, np.ndarray
]  # one layer's "values", "scales", and any "multipliers" or "bias"


def half_precision(factors: np.ndarray) -> np.ndarray:
    """Rounded to float16's 11 bits, with no limit on the exponent."""
    fractions, powers = np.frexp(factors)
    rounded: np.ndarray = np.ldexp(fractions.astype(np.float16).astype(np.float64), powers)
    return rounded


def with_exact_factor(left: Encoding, right: Encoding, output: Encoding) -> Encoding:
    """The nearest encoding for a MatMul's `output` whose factor V68 and V69 need not round."""
    step = left.scale * right.scale
    return replace(output, scale=step / half_precision(np.array(step / output.scale)).item())


def truncate_product(product: Tensor, left: Encoding, right: Encoding) -> Tensor:
    """The result of a MatMul."""
    unit = left.scale * right.scale * 2**right.bits
    return (product / unit).floor_().mul_(unit) if left.bits == 16 else product


def rounding_bias(
    layer: LayerArrays, zero_point: int, bias: np.ndarray, floors: bool
) -> np.ndarray:
    """The whole units of bias that leave each channel the least mean error. Both biases are in
    steps of the integer sums. V68 and V69 floor a bias; the others shorten it towards zero."""
    unit = _unit(layer)
    whole = np.floor(bias / unit - _offsets(layer, zero_point) + 1)
    margin = (1 if floors else np.sign(whole)) / 4  # keeps it safe from HTP's own shortening
    return (whole + margin) * unit


def linear_truncation(
    tensors: Mapping[str, Tensor], x: Encoding, y: Encoding, round_sums: bool, half_scales: bool
) -> Callable[[Tensor], Tensor]:
    """From the exact result of a linear layer, as it is cached, to HTP's."""
    if x.bits < 16:
        return lambda exact: exact
    layer = {name: tensor.numpy() for name, tensor in tensors.items()}
    unit, steps = _unit(layer), layer["scales"].astype(np.float64) * x.scale  # [outputs]
    applied = half_precision(steps / y.scale) * y.scale if half_scales else steps
    zero = y.zero_point * y.scale / applied if half_scales else 0
    bias = np.round(layer.get("bias", 0) / applied) + zero
    bias = rounding_bias(layer, x.zero_point, bias, half_scales) if round_sums else bias
    shorten = np.floor if half_scales else np.round if unit == 2**16 else np.trunc
    whole = shorten(bias / unit) - zero / unit
    # Half a step keeps a sum that lies on the grid from falling below it in float.
    offsets = _offsets(layer, x.zero_point) + (0.5 - layer.get("bias", 0) / steps) / unit
    arrays = steps * unit, offsets, whole, applied * unit
    size, shift, added, factor = map(tensors["scales"].new_tensor, arrays)
    return lambda exact: (exact / size).add_(shift).floor_().add_(added).mul_(factor)


def _unit(layer: LayerArrays) -> int:
    return 2**16 if layer["values"].dtype == np.int16 else 2**8


def _offsets(layer: LayerArrays, zero_point: int) -> np.ndarray:
    values, multipliers = layer["values"], layer.get("multipliers", np.ones((1, 1)))
    blocks = values.reshape(len(values), multipliers.shape[1], -1).sum(2, dtype=np.float64)
    term: np.ndarray = zero_point * (blocks * multipliers).sum(1) / _unit(layer)
    return term - np.floor(term + 0.5)
