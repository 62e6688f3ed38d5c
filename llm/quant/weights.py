"""Quantized weights, and the choice of their scales."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchao.quantization import dequantize_affine

from llm.spec.scheme import WeightFormat

MULTIPLIERS = 16  # LPBQ's largest: times a 4-bit value it just fills a signed byte
_ELEMENTS = 2**18  # searched at once, to stay in the CPU's cache


@dataclass(frozen=True)
class Grid:
    """The values that a matrix may take."""

    format: WeightFormat
    scales: Tensor  # float32 [outputs]
    multipliers: Tensor  # uint8 [outputs, blocks]; a single block of ones unless LPBQ

    def steps(self) -> Tensor:
        """The distance between neighbouring values, `[outputs, blocks]`."""
        return self.scales[:, None] * self.multipliers

    def nearest(self, weight: Tensor) -> Tensor:
        # torchao's quantize_affine is slower, and multiplying by 1 / step misrounds some weights.
        steps = self.steps()[..., None]
        values = weight.reshape(*steps.shape[:2], -1) / steps
        return self.store(values.round_().clamp_(*self.format.limits).reshape(weight.shape))

    def store(self, values: Tensor) -> Tensor:
        return values.to(torch.int16 if self.format.bits == 16 else torch.int8)

    def tensors(self, values: Tensor) -> dict[str, Tensor]:
        """The form in which a layer is cached, as suffixes of its name."""
        blocks = {"multipliers": self.multipliers} if self.format.block else {}
        return {"values": values, "scales": self.scales, **blocks}


def dequantize(values: Tensor, scales: Tensor, multipliers: Tensor | None = None) -> Tensor:
    steps = scales[:, None] if multipliers is None else scales[:, None] * multipliers
    block = 1, values.shape[1] // steps.shape[1]
    return dequantize_affine(values, block, steps, None, values.dtype)


def covering_steps(weight: Tensor, format: WeightFormat, dim: int) -> Tensor:
    """The finest steps that hold all of `weight` along `dim`."""
    low, high = format.limits
    return torch.maximum(weight.amax(dim) / high, weight.amin(dim) / low).clamp_(min=1e-12)


def choose_grid(weight: Tensor, format: WeightFormat, importance: Tensor | None = None) -> Grid:
    """Scales that hold the largest weights.

    Given each input's `importance`, per-channel 4-bit scales are searched instead, for the least
    weighted squared error: clipping a few weights is a small price for a finer grid.
    """
    blocks = weight.reshape(len(weight), -1, format.block or weight.shape[1])
    steps = covering_steps(blocks, format, 2)
    if format.block:
        scales = steps.amax(1) / MULTIPLIERS
        return Grid(format, scales, (steps / scales[:, None]).ceil().clamp(1, MULTIPLIERS).byte())
    if format.bits == 4 and importance is not None:
        rows = max(1, _ELEMENTS // weight.shape[1])
        parts = zip(weight.split(rows), steps.split(rows), strict=True)
        steps = torch.cat([_search(*part, format, importance) for part in parts])
    return Grid(format, steps[:, 0], torch.ones(len(weight), 1, dtype=torch.uint8))


def _search(weight: Tensor, steps: Tensor, format: WeightFormat, importance: Tensor) -> Tensor:
    candidates = steps * torch.linspace(0.4, 1, 16)
    errors = []
    for step in candidates.T:
        scaled = weight / step[:, None]
        error = scaled.round().clamp_(*format.limits).sub_(scaled).square_()
        errors.append(error @ importance * step.square())
    return candidates.gather(1, torch.stack(errors, 1).argmin(1, keepdim=True))
