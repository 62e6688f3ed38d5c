"""Rounds the weights of one block, and runs the calibration text through it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from llm.model.graph import Node
from llm.model.walk import Walk
from llm.quant.gptq import Rounder
from llm.quant.outliers import token_weights
from llm.quant.scheme import WeightFormat
from llm.quant.weights import choose_grid, dequantize

Stored = dict[
    str, Tensor
]  # "<layer>.values", ".scales" and ".multipliers"; float ".weight", ".bias"
RESIDUAL = True


def round_matrix(
    weight: Tensor,
    format: WeightFormat,
    rounder: Rounder | None = None,
    residual_error: Tensor | None = None,
) -> Stored:
    if rounder is None or format.bits == 16:
        grid = choose_grid(weight, format)
        return grid.tensors(grid.nearest(weight))
    weight = rounder.refit(weight, residual_error)
    grid = choose_grid(weight, format, rounder.importance)
    return grid.tensors(rounder.round(weight, grid))


def round_nearest(weights: Mapping[str, Tensor], formats: Mapping[str, WeightFormat]) -> Stored:
    stored = dict(weights)
    for layer, format in formats.items():
        stored |= prefixed(layer, round_matrix(stored.pop(f"{layer}.weight"), format))
    return stored


def round_gptq(
    ideal: Sequence[Walk], real: Sequence[Walk], formats: Mapping[str, WeightFormat]
) -> Stored:
    """Takes the float and the quantized model through a block in step, a walk for each sequence.

    Each layer is rounded just before it runs, so it sees the errors of all the layers before it.
    """
    graph, weights = ideal[0].graph, dict(ideal[0].weights)
    stored = dict(weights)
    for walk in real:
        walk.weights = weights

    def gather(walks: Sequence[Walk], node: Node) -> Tensor:
        return torch.cat([walk.values[node].flatten(0, -2) for walk in walks])

    counts = token_weights(gather(ideal, graph.inputs[0]).norm(dim=1))
    for source in graph.of("linear_input"):
        layers = graph.users[source]
        for walk in (*ideal, *real):
            walk.run(until=layers[0])
        rounder = Rounder(gather(real, source), gather(ideal, source), counts)
        for layer in layers:
            adds = [u for out in graph.users[layer] for u in graph.users[out] if u.op == "add"]
            streams = [s for add in adds for s in add.sources() if s in real[0].values]
            error = (
                gather(ideal, streams[0]) - gather(real, streams[0])
                if streams and RESIDUAL
                else None
            )
            name = f"{layer.name}.weight"
            rounded = round_matrix(stored.pop(name), formats[layer.name], rounder, error)
            stored |= prefixed(layer.name, rounded)
            weights[name] = dequantize(**rounded)
        del rounder
    return stored


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def within(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    start = f"{prefix}."
    return {name[len(start) :]: t for name, t in tensors.items() if name.startswith(start)}


def restore(stored: Stored) -> dict[str, Tensor]:
    """The float weights that stored ones stand for."""
    weights = {name: t for name, t in stored.items() if name.endswith((".weight", ".bias"))}
    for layer in (name.removesuffix(".values") for name in stored if name.endswith(".values")):
        parts = within(layer, stored)
        weights[f"{layer}.weight"] = dequantize(
            parts["values"], parts["scales"], parts.get("multipliers")
        )
    return weights
