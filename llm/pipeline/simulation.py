"""The quantized model as HTP computes it, run in float on the host one layer at a time."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.model.graph import Graph
from llm.model.walk import KeysValues, Visit, Weights, run_alone, run_block
from llm.pipeline.opening import OpeningBlock
from llm.pipeline.quantized import Quantized
from llm.pipeline.rescoring import RescoredHead
from llm.pipeline.sweep import Parts, load
from llm.quant.encoding import Encoding
from llm.quant.ranges import Encodings, mask_encoding
from llm.quant.rescoring import Rescorer
from llm.quant.rounding import Stored, restore
from llm.quant.simulate import simulator


@dataclass
class Start:
    """A sequence's first token and its repeats, which no ordinary step runs."""

    tokens: int
    cache: list[KeysValues]
    hidden: Tensor  # the prefix has no row here


@dataclass(frozen=True)
class Simulation:
    quantized: Quantized
    encodings: Parts[Encodings]
    half_scales: bool = False  # see `Soc.half_scales`
    opening: Sequence[OpeningBlock] = ()  # empty if the build has no opening step

    def cache_encodings(self, layer: int) -> list[Encoding]:
        return [self.encodings.blocks[layer][name] for name in ("k_cache", "v_cache")]

    def mask_encoding(self) -> Encoding:
        graphs = self.quantized.model.graphs
        return mask_encoding((graphs.block(i), own) for i, own in enumerate(self.encodings.blocks))

    def simulator(self, layer: int) -> Visit:
        return self._simulator(self.encodings.blocks[layer], self.stored(layer))

    def stored(self, layer: int, opening: bool = False) -> Stored:
        """A block's rounded weights, with the biases of the other steps or of the opening one."""
        biases = self.opening[layer].biases if opening else {}
        return load(self.quantized.entries.blocks[layer]) | biases

    def opening_block(self, layer: int) -> tuple[Graph, Weights, Visit]:
        stored, graphs = self.stored(layer, opening=True), self.quantized.model.graphs
        visit = self._simulator(self.opening[layer].encodings, stored)
        return graphs.block(layer, "alone"), restore(stored), visit

    def _simulator(self, encodings: Encodings, stored: Stored) -> Visit:
        round_sums = self.quantized.model.settings.methods.round_sums
        return simulator(encodings, stored, round_sums, self.half_scales)

    def start(self, sequences: Sequence[Sequence[int]], layers: int | None = None) -> list[Start]:
        """As the runner starts each sequence: with the stored prefix if that is its first token,
        and with the opening step for any other first token and for each repeat of either."""
        model, quantized = self.quantized.model, self.quantized
        starts, streams = [], {}
        for i, ids in enumerate(sequences):
            stored = int(ids[0] == model.prefix_id)
            assert stored or self.opening, "without an opening step, only the prefix can come first"
            count = len([*itertools.takewhile(ids[0].__eq__, ids)]) if self.opening else 1
            starts.append(Start(count, [], torch.empty(0, model.config.hidden)))
            if count > stored:
                streams[i] = quantized.embed(torch.tensor(ids[:count]))
        for layer in range(model.config.layers)[:layers]:
            caches = {}
            if streams:
                graph, weights, visit = self.opening_block(layer)
                for i, x in streams.items():
                    streams[i], caches[i] = run_alone(graph, model.config, weights, x, visit)
            prefix = quantized.prefix_cache(layer)
            for i, start in enumerate(starts):
                keys, values = caches.get(i, prefix)
                if i in caches and sequences[i][0] == model.prefix_id:
                    keys[..., :1], values[:, :, :1] = prefix
                start.cache.append((keys, values))
        for i, x in streams.items():
            if layers is None:  # the head reads these integers with its own scale
                last = model.graphs.block(model.config.layers - 1, "alone").outputs[0].name
                x = x * (self.encodings.head["x"].scale / self.opening[-1].encodings[last].scale)
            starts[i].hidden = x[int(sequences[i][0] == model.prefix_id) :]
        return starts

    def hidden(
        self,
        sequences: Sequence[Sequence[int]],
        caches: Sequence[list[KeysValues]] | None = None,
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
        for layer in range(model.config.layers)[:layers]:
            block = model.graphs.block(layer), model.config, self.quantized.weights(layer)
            visit = self.simulator(layer)
            for i, x in enumerate(streams):
                if len(x):
                    streams[i], grown = run_block(*block, x, pasts[i][layer], visit)
                    if caches:
                        caches[i][layer] = grown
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
