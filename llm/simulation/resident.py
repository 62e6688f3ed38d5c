"""A simulation with its weights kept in memory, for the many short steps of generation."""

import copy
import functools
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from llm.base import console
from llm.model import gemm
from llm.model.adapters import FACTOR
from llm.model.graph import Graph, Node
from llm.model.walk import Visit, Walk, Weights
from llm.quant.encoding import Encoding
from llm.quant.ranges import Encodings, rearranged
from llm.quant.rounding import RoundedWeights, prefixed, restore, within
from llm.quant.simulate import Rounding, applying, rounding, simulator
from llm.quant.weights import dequantize
from llm.simulation.layerwise import Simulation
from llm.simulation.parts import load
from llm.spec.scheme import HEAD


class Part:
    """A block or the head. It leaves its inputs unrounded, since they come from integers."""

    def __init__(
        self,
        graph: Graph,
        stored: RoundedWeights,
        matrices: Collection[str],
        rounding_of: Callable[[Node], Rounding | None],
    ) -> None:
        """`matrices` names the linear layers that are plain products. Nothing of `stored` is kept,
        so that the cache's file does not stay in memory too."""
        self._graph, self._product = graph, gemm.Packed()
        self._visit = _visit(graph, rounding_of)
        self._weights: dict[str, Tensor] = {}
        for node in (node for node in graph.nodes if node.module):
            layer = within(node.name, stored)
            if node.op == "linear" and node.name in matrices and layer["values"].itemsize == 1:
                scales, values = layer["scales"].clone(), layer.pop("values")
                integers = dequantize(values, torch.ones_like(scales), layer.get("multipliers"))
                self._weights[f"{node.name}.weight"] = self._product.add(integers, scales)
            self._weights |= {n: t.clone() for n, t in restore(prefixed(node.name, layer)).items()}

    def variant(
        self, graph: Graph, biases: RoundedWeights, rounding_of: Callable[[Node], Rounding | None]
    ) -> "Part":
        """Another graph on the same weights, which are not copied."""
        part = copy.copy(self)
        part._graph, part._visit = graph, _visit(graph, rounding_of)
        part._weights = self._weights | biases
        return part

    @property
    def factor_shapes(self) -> dict[str, torch.Size]:
        return {node.name: node.call().shape for node in self._graph.of(FACTOR)}

    def __call__(self, *inputs: Tensor, factors: Weights | None = None) -> list[Tensor]:
        weights = {**self._weights, **factors} if factors else self._weights
        return Walk(self._graph, weights, inputs, self._visit, self._product).run()


def _visit(graph: Graph, rounding_of: Callable[[Node], Rounding | None]) -> Visit:
    computed = (node for node in graph.nodes if node.op not in ("input", FACTOR))
    return applying({node: rounding_of(node) for node in computed}.get)


class Resident:
    """Any number of threads may run it at once."""

    def __init__(self, simulation: Simulation) -> None:
        quantized, encodings = simulation.quantized, simulation.encodings
        model, round_sums = quantized.model, quantized.model.settings.methods.round_sums
        self.config, self.encodings, self.rescored = model.config, encodings, simulation.rescored
        self.caches = [simulation.cache_encodings(i) for i in range(model.config.layers)]
        self._table = load(quantized.entries.embedding)
        self._query_visit = simulator(encodings.head)
        # The head comes first, since it passes through memory as one large float32 matrix.
        rounding_of = functools.partial(rounding, encodings.head, None, False, False)
        if model.settings.generates:
            with console.busy("head"):
                stored = load(quantized.entries.head)
                self.head = Part(model.graphs.head, stored, [HEAD], rounding_of)
        self.blocks: list[Part] = []
        self.opening: list[Part] = []
        self.opening_output: Encoding | None = None

        def rounding_with(
            own: Encodings, stored: RoundedWeights
        ) -> Callable[[Node], Rounding | None]:
            return functools.partial(rounding, own, stored, round_sums, simulation.half_scales)

        for layer in console.progress(range(model.config.layers), "weights"):
            graph = model.graphs.block(layer, "stacked")  # it has far fewer ops
            own = rearranged(graph, encodings.blocks[layer])
            stored, matrices = simulation.stored(layer), [own.name for own in graph.kind.linears]
            self.blocks.append(Part(graph, stored, matrices, rounding_with(own, stored)))
            if simulation.opening:
                graph, block = model.graphs.block(layer, "alone"), simulation.opening[layer]
                rounds = rounding_with(block.encodings, stored | block.biases)
                self.opening.append(self.blocks[-1].variant(graph, block.biases, rounds))
                self.opening_output = block.encodings[graph.outputs[0].name]

    def embed(self, ids: Tensor) -> Tensor:
        rows = dequantize(self._table["values"][ids], self._table["scales"][ids])
        return self.encodings.blocks[0]["x"].simulate(rows)

    def queries(self, x: Tensor) -> Tensor:
        assert self.rescored
        return self.rescored.queries(x, self._query_visit)
