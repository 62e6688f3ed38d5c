"""A model's traced graphs: the head, and each kind of layer in each arrangement of attention."""

import functools

import torch
import xxhash

from llm.checkpoint.config import ModelConfig
from llm.model.attention import Arrangement, Attention, can_centre_keys
from llm.model.block import MLP, Head
from llm.model.graph import Graph, trace
from llm.model.variants import make_block
from llm.model.walk import empty_cache, run_block


class Graphs:
    def __init__(
        self, config: ModelConfig, block: str, centred: bool = False, rotated: bool = False
    ) -> None:
        """`centred` and `rotated` add the ops of the methods `centre_keys` and `rotate_mlp`."""
        self._config, self._block, self._centred, self._rotated = config, block, centred, rotated
        self._traced: dict[tuple[ModelConfig, Arrangement, bool, bool], Graph] = {}
        self.head = trace(Head(config))

    def block(self, layer: int, arrangement: Arrangement = "by_head") -> Graph:
        """Layers with equal configs share a graph."""
        return self._trace(layer, arrangement, self._centred, self._rotated)

    def unrotated(self, layer: int) -> Graph:
        """For the weights before `rotate_mlp`, which comes after the channels are measured."""
        return self._trace(layer, "by_head", centred=self._centred, rotated=False)

    def plain(self, layer: int, arrangement: Arrangement = "by_head") -> Graph:
        """For the checkpoint's own weights, before any method."""
        return self._trace(layer, arrangement, centred=False, rotated=False)

    def _trace(self, layer: int, arrangement: Arrangement, centred: bool, rotated: bool) -> Graph:
        config = self._config.of_layer(layer)
        centred = centred and can_centre_keys(config)
        if (key := (config, arrangement, centred, rotated)) not in self._traced:
            block = make_block(self._block, config)
            for module in block.modules():
                if isinstance(module, Attention):
                    module.arrangement, module.centred = arrangement, centred
                elif isinstance(module, MLP):
                    module.rotated = rotated
            self._traced[key] = trace(block)
        return self._traced[key]

    @functools.cached_property
    def key(self) -> list[str]:
        """For the cache. A trace does not show what the user's own functions compute, and they may
        have no file to hash, so such a block is also run on noise."""
        config, found = self._config, {}
        noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        for graph in dict.fromkeys(blocks := [self.plain(i) for i in range(config.layers)]):
            digest = xxhash.xxh3_128(graph.describe().encode())
            if self._block != "standard":
                weights = {n: noise(s) / s[-1] ** 0.5 for n, s in config.layer_shapes().items()}
                weights |= {n: torch.ones_like(w) for n, w in weights.items() if "norm" in n}
                y, _ = run_block(
                    graph, config, weights, noise(4, config.hidden), empty_cache(config)
                )
                digest.update(y.numpy().tobytes())
            found[graph] = digest.hexdigest()
        return [found[graph] for graph in blocks]
