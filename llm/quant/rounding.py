"""Rounds weights to the form in which they are cached, and back."""

from collections.abc import Mapping

from torch import Tensor

from llm.model.graph import Graph
from llm.quant.gptq import Hessians, Rounder
from llm.quant.weights import choose_grid, dequantize
from llm.spec.scheme import WeightFormat

# A linear layer has "<name>.values", ".scales" and, for LPBQ, ".multipliers". The rest stays float.
RoundedWeights = dict[str, Tensor]


def round_matrix(
    weight: Tensor, format: WeightFormat, rounder: Rounder | None = None, anneal: bool = False
) -> RoundedWeights:
    if rounder and format.bits < 16:
        grid, values = rounder.round(weight, format)
        if anneal and format.bits == 4:  # wider formats lose too little to repay the time
            values = rounder.annealer.improve(weight, grid, values)
        return grid.tensors(values)
    grid = choose_grid(weight, format)
    return grid.tensors(grid.nearest(weight))


def round_block(
    graph: Graph,
    weights: Mapping[str, Tensor],
    formats: Mapping[str, WeightFormat],
    hessians: Hessians,
) -> RoundedWeights:
    """With GPTQ for the layers whose Hessian is there, and to the nearest value otherwise."""
    stored = dict(weights)
    for source in graph.of("linear_input"):
        rounder = hessians.rounder(source.name)
        for layer in graph.users[source]:
            weight = stored.pop(f"{layer.name}.weight")
            parts = round_matrix(weight, formats[layer.name], rounder, anneal=True)
            stored |= prefixed(layer.name, parts)
    return stored


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def within(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `prefixed`."""
    start = f"{prefix}."
    return {name[len(start) :]: t for name, t in tensors.items() if name.startswith(start)}


def restore(stored: RoundedWeights) -> dict[str, Tensor]:
    """The float weights that stored ones stand for."""
    weights = {name: t for name, t in stored.items() if name.endswith((".weight", ".bias"))}
    for layer in (name.removesuffix(".values") for name in stored if name.endswith(".values")):
        parts = within(layer, stored)
        weights[f"{layer}.weight"] = dequantize(
            parts["values"], parts["scales"], parts.get("multipliers")
        )
    return weights
