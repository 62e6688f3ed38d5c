"""A simulation with its weights kept in memory, for the many short steps of generation."""

import functools
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from llm.base import console
from llm.model import gemm
from llm.model.graph import Graph, Node
from llm.model.walk import Walk
from llm.pipeline.simulation import Simulation
from llm.pipeline.sweep import load
from llm.quant.ranges import rearranged
from llm.quant.rounding import Stored, restore, within
from llm.quant.scheme import HEAD
from llm.quant.simulate import Rounding, rounding, simulator
from llm.quant.weights import dequantize


class Part:
    """A block or the head. Its inputs must be on their encodings' grids already."""

    def __init__(
        self,
        graph: Graph,
        stored: Stored,
        matrices: Collection[str],
        roundings: Callable[[Node], Rounding | None],
    ) -> None:
        """`matrices` names the layers that are plain products."""
        self._graph, self._product = graph, gemm.Packed()
        self._roundings = {node: roundings(node) for node in graph.nodes if node.op != "input"}
        self._weights: dict[str, Tensor] = {}
        for node in (node for node in graph.nodes if node.module):
            name, layer = node.name, within(node.name, stored)
            if node.op == "linear" and name in matrices and layer["values"].dtype == torch.int8:
                scales, values = layer["scales"], layer.pop("values")
                whole = dequantize(values, torch.ones_like(scales), layer.get("multipliers"))
                self._weights[f"{name}.weight"] = self._product.add(whole, scales.clone())
            own = restore({f"{name}.{key}": tensor for key, tensor in layer.items()})
            # Copies, so that the cache's file need not stay mapped.
            self._weights |= {key: tensor.clone() for key, tensor in own.items()}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return Walk(self._graph, self._weights, inputs, self._visit, self._product).run()

    def _visit(self, node: Node, x: Tensor) -> Tensor:
        own = self._roundings.get(node)
        return own(x) if own else x


class Resident:
    """Any number of threads may run it at once."""

    def __init__(self, simulation: Simulation) -> None:
        quantized, encodings = simulation.quantized, simulation.encodings
        model = quantized.model
        self.config, self.encodings = model.config, encodings
        self.caches = [simulation.cache_encodings(i) for i in range(model.config.layers)]
        self.rescored = simulation.rescored
        self._table = load(quantized.entries.embedding)
        matrices = {HEAD, *(name.removesuffix(".weight") for name in model.config.layer_shapes())}
        self.blocks = []
        for layer in console.progress(range(model.config.layers), "weights"):
            graph = model.graphs.block(layer, stacked=True)  # it has far fewer ops
            stored, own = load(quantized.entries.blocks[layer]), encodings.blocks[layer]
            sums = stored, model.settings.methods.round_sums
            roundings = functools.partial(rounding, rearranged(graph, own), *sums)
            self.blocks.append(Part(graph, stored, matrices, roundings))
        roundings = functools.partial(rounding, encodings.head, None, False)
        self.head = Part(model.graphs.head, load(quantized.entries.head), matrices, roundings)

    def embed(self, ids: Tensor) -> Tensor:
        rows = dequantize(self._table["values"][ids], self._table["scales"][ids])
        return self.encodings.blocks[0]["x"].simulate(rows)

    def queries(self, x: Tensor) -> Tensor:
        assert self.rescored
        return self.rescored.queries(x, simulator(self.encodings.head))
