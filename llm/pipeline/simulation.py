"""The quantized model as HTP computes it, run in float on the host one layer at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.model.walk import KeysValues, Visit, run_block
from llm.pipeline.quantized import Quantized
from llm.pipeline.rescoring import RescoredHead
from llm.pipeline.sweep import Parts, load
from llm.quant.encoding import Encoding
from llm.quant.ranges import Encodings, mask_encoding
from llm.quant.rescoring import Rescorer
from llm.quant.simulate import simulator


@dataclass(frozen=True)
class Simulation:
    quantized: Quantized
    encodings: Parts[Encodings]
    half_scales: bool = False  # see `Soc.half_scales`

    def cache_encodings(self, layer: int) -> list[Encoding]:
        return [self.encodings.blocks[layer][name] for name in ("k_cache", "v_cache")]

    def mask_encoding(self) -> Encoding:
        graphs = self.quantized.model.graphs
        return mask_encoding((graphs.block(i), own) for i, own in enumerate(self.encodings.blocks))

    def simulator(self, layer: int) -> Visit:
        stored, model = load(self.quantized.entries.blocks[layer]), self.quantized.model
        round_sums = model.settings.methods.round_sums
        return simulator(self.encodings.blocks[layer], stored, round_sums, self.half_scales)

    def start(self) -> list[KeysValues]:
        """A cache that holds the prefix."""
        return [self.quantized.prefix_cache(i) for i in range(self.quantized.model.config.layers)]

    def hidden(
        self,
        sequences: Sequence[Sequence[int]],
        caches: Sequence[list[KeysValues]] | None = None,
        layers: int | None = None,
    ) -> list[Tensor]:
        """The head's input for each sequence. It follows the prefix, or its cache, which grows.

        With `layers`, it is what that many layers give.
        """
        model = self.quantized.model
        streams = [self.quantized.embed(torch.tensor(ids)) for ids in sequences]
        for layer in range(model.config.layers)[:layers]:
            weights, visit = self.quantized.weights(layer), self.simulator(layer)
            graph, prefix = model.graphs.block(layer), self.quantized.prefix_cache(layer)
            for i, x in enumerate(streams):
                cache = caches[i][layer] if caches else prefix
                streams[i], cache = run_block(graph, model.config, weights, x, cache, visit)
                if caches:
                    caches[i][layer] = cache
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
