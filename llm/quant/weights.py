"""Quantized weights, and the choice of their scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm.quant.scheme import WeightFormat

_MULTIPLIERS = 16  # LPBQ's largest: times a 4-bit value it just fills a signed byte
_ROWS = 2**18  # elements searched at once, to stay in the CPU's cache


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
    return (values.reshape(*steps.shape, -1) * steps[..., None]).reshape(values.shape)


def choose_grid(weight: Tensor, format: WeightFormat, importance: Tensor | None = None) -> Grid:
    """Scales that hold the largest weights.

    Given each input's `importance`, 4-bit scales are searched instead, for the least weighted
    squared error: there, clipping a few weights is a small price for a finer grid.
    """
    parts = [
        _grid(rows, format, importance if format.bits == 4 else None)
        for rows in weight.split(max(1, _ROWS // weight.shape[1]))
    ]
    return Grid(format, torch.cat([s for s, _ in parts]), torch.cat([m for _, m in parts]).byte())


def _grid(weight: Tensor, format: WeightFormat, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    low, high = format.limits
    blocks = weight.reshape(len(weight), -1, format.block or weight.shape[1])
    steps = torch.maximum(blocks.amax(2) / high, blocks.amin(2) / low).clamp_(min=1e-12)
    if importance is not None:
        importance = importance.reshape(blocks.shape[1:])

    def best(candidates: Tensor) -> Tensor:
        """For each block, the step among `candidates` with the least error."""
        errors = []
        for step in candidates:
            scaled = blocks / step[..., None]
            error = scaled.round().clamp_(low, high).sub_(scaled).square_().mul_(importance)
            errors.append(error.sum(2) * step.square())
        return candidates.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]

    if not format.block:
        if importance is not None:
            steps = best(steps * torch.linspace(0.45, 1, 12)[:, None, None])
        return steps[:, 0], torch.ones_like(steps)

    scales = steps.amax(1, keepdim=True) / _MULTIPLIERS
    multipliers = (steps / scales).ceil().clamp_(1, _MULTIPLIERS)
    if importance is not None:
        tries = (multipliers + torch.arange(-4, 2)[:, None, None]).clamp_(1, _MULTIPLIERS)
        multipliers = (best(tries * scales) / scales).round()
    return scales[:, 0], multipliers
