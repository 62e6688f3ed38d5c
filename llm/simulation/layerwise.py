"""The quantized model as HTP computes it, run in float on the host one layer at a time."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llm.model.graph import BlockGraph
from llm.model.walk import Cache, Visit, Weights, run_alone, run_block, run_layers
from llm.quant.encoding import Encoding
from llm.quant.ranges import Encodings, mask_encoding
from llm.quant.rescoring import Rescorer
from llm.quant.rounding import RoundedWeights, restore
from llm.quant.simulate import simulator
from llm.simulation.opening import OpeningBlock
from llm.simulation.parts import Parts, load
from llm.simulation.quantized import Quantized
from llm.simulation.rescoring import RescoredHead
from llm.spec.layers import layer_kinds


@dataclass
class Start:
    """A sequence's first token and its repeats, which no ordinary step runs."""

    tokens: int
    cache: list[Cache]
    hidden: Tensor  # the prefix has no row here


@dataclass(frozen=True)
class Simulation:
    quantized: Quantized
    encodings: Parts[Encodings]
    half_scales: bool = False  # see `Soc.half_scales`
    opening: Sequence[OpeningBlock] = ()  # empty if the build has no opening step

    def with_adapter(self, name: str | None) -> "Simulation":
        return self.with_weights(self.quantized.with_adapter(name))

    def with_weights(self, quantized: Quantized) -> "Simulation":
        return replace(self, quantized=quantized)

    def unrounded(self) -> "Simulation":
        """The same weights, with no activation of the ordinary steps' blocks rounded."""
        blocks: list[Encodings] = [{} for _ in self.encodings.blocks]
        return replace(self, encodings=replace(self.encodings, blocks=blocks))

    def cache_encodings(self, layer: int) -> list[Encoding]:
        kind = layer_kinds(self.quantized.model.config)[layer]
        return [self.encodings.blocks[layer][state.input] for state in kind.state]

    def mask_encoding(self) -> Encoding:
        graphs = self.quantized.model.graphs
        return mask_encoding((graphs.block(i), own) for i, own in enumerate(self.encodings.blocks))

    def simulator(self, layer: int) -> Visit:
        return self._simulator(self.encodings.blocks[layer], self.stored(layer))

    def stored(self, layer: int, opening: bool = False) -> RoundedWeights:
        """A block's rounded weights, with the biases of the other steps or of the opening one."""
        biases = self.opening[layer].biases if opening else {}
        return load(self.quantized.entries.blocks[layer]) | biases

    def opening_block(self, layer: int) -> tuple[BlockGraph, Weights, Visit]:
        stored, graphs = self.stored(layer, opening=True), self.quantized.model.graphs
        visit = self._simulator(self.opening[layer].encodings, stored)
        return graphs.block(layer, "alone"), restore(stored) | self.quantized.factors(layer), visit

    def _layer(self, layer: int) -> Callable[..., tuple[Tensor, Cache]]:
        graph, weights = self.quantized.model.graphs.block(layer), self.quantized.weights(layer)
        return functools.partial(run_block, graph, weights, visit=self.simulator(layer))

    def _opening_layer(self, layer: int) -> Callable[..., tuple[Tensor, Cache]]:
        graph, weights, visit = self.opening_block(layer)
        return functools.partial(run_alone, graph, weights, visit=visit)

    def _simulator(self, encodings: Encodings, stored: RoundedWeights) -> Visit:
        round_sums = self.quantized.model.settings.methods.round_sums
        return simulator(encodings, stored, round_sums, self.half_scales)

    def start(self, sequences: Sequence[Sequence[int]], layers: int | None = None) -> list[Start]:
        """As the runner starts each sequence: with the stored prefix if that is its first token,
        and with the opening step for any other first token and for each repeat of either."""
        model, quantized = self.quantized.model, self.quantized
        indices = range(model.config.layers)[:layers]
        prefix = [quantized.prefix_cache(layer) for layer in indices]
        starts, opened = [], []
        for ids in sequences:
            stored = ids[0] == model.prefix_id
            assert stored or self.opening, "without an opening step, only the prefix can come first"
            # To a recurrent layer, a repeat is not the same as the first token.
            repeats = self.opening and not model.config.recurrent_layers
            count = len([*itertools.takewhile(ids[0].__eq__, ids)]) if repeats else 1
            if stored and count == 1:
                starts.append(Start(1, list(prefix), torch.empty(0, model.config.hidden)))
            else:
                starts.append(Start(count, [], quantized.embed(torch.tensor(ids[:count]))))
                opened.append((starts[-1], stored))
        if not opened:
            return starts
        streams, caches = [own.hidden for own, _ in opened], [own.cache for own, _ in opened]
        streams = run_layers(map(self._opening_layer, indices), streams, caches)
        for (start, stored), x in zip(opened, streams, strict=True):
            if layers is None:  # the head reads these integers with its own scale
                last = model.graphs.block(model.config.layers - 1, "alone").outputs[0].name
                x = x * (self.encodings.head["x"].scale / self.opening[-1].encodings[last].scale)
            start.hidden = x[1:] if stored else x
            if stored:
                self._put_prefix_first(start.cache, prefix)
        return starts

    def _put_prefix_first(self, caches: list[Cache], prefix: list[Cache]) -> None:
        kinds = layer_kinds(self.quantized.model.config)
        for kind, cache, first in zip(kinds, caches, prefix, strict=False):
            for state, slots, slot in zip(kind.state, cache, first, strict=True):
                slots.narrow(state.axis, 0, 1).copy_(slot)

    def hidden(
        self,
        sequences: Sequence[Sequence[int]],
        caches: Sequence[list[Cache]] | None = None,
        layers: int | None = None,
    ) -> list[Tensor]:
        """The head's input for each token but a leading prefix, or what so many `layers` give.

        A sequence follows its cache, a list that grows.
        """
        model = self.quantized.model
        new = [i for i in range(len(sequences)) if not (caches and caches[i])]
        starts = dict(zip(new, self.start([sequences[i] for i in new], layers), strict=True))
        pasts = caches or [[] for _ in sequences]
        streams = []
        for i, ids in enumerate(sequences):
            if i in starts:
                pasts[i][:], ids = starts[i].cache, ids[starts[i].tokens :]
            streams.append(self.quantized.embed(torch.tensor(ids, dtype=torch.long)))
        blocks = map(self._layer, range(model.config.layers)[:layers])
        streams = run_layers(blocks, streams, pasts, keep=bool(caches))
        for i, start in starts.items():
            streams[i] = torch.cat([start.hidden, streams[i]])
        return streams

    @functools.cached_property
    def rescored(self) -> RescoredHead | None:
        wanted = self.quantized.model.settings.methods.rescore_head
        return RescoredHead(self.quantized) if wanted else None

    @functools.cached_property
    def rescorer(self) -> Rescorer:
        assert self.rescored
        return self.rescored.rescorer(self.encodings.head)

    def logits(self, hidden: Tensor) -> Tensor:
        """As the runner's sampler sees them."""
        visit = simulator(self.encodings.head)
        logits = self.quantized.logits(hidden, visit)
        if not self.rescored:
            return logits
        return self.rescorer.rescore(logits, self.rescored.queries(hidden, visit))
