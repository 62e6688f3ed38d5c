"""A model's traced graphs: the head, and each kind of layer in each arrangement of attention."""

import functools
from collections.abc import Callable, Mapping

import torch
import xxhash

from llm.model.adapters import with_adapters
from llm.model.attention import Arrangement, Attention, can_centre_keys
from llm.model.block import MLP, Head
from llm.model.graph import Arithmetic, BlockGraph, trace
from llm.model.recurrent import DeltaNet
from llm.model.variants import make_block
from llm.model.walk import run_block
from llm.spec.config import ModelConfig
from llm.spec.layers import KEY_SHIFT, LayerKind, layer_kinds


class Graphs:
    def __init__(
        self,
        config: ModelConfig,
        block: str,
        key_shift: Arithmetic | None = None,
        rotated: bool = False,
        ranks: Callable[[int], Mapping[str, int]] = lambda layer: {},
    ) -> None:
        """`key_shift` adds the layer of the method `centre_keys`, and computes it. `rotated` adds
        the product of the method `rotate_mlp`. `ranks` are those of a layer's adapters."""
        self._kinds, self._block = layer_kinds(config), block
        self._key_shift, self._rotated = key_shift, rotated
        self._traced: dict[tuple[LayerKind, Arrangement, bool, bool], BlockGraph] = {}
        self._ranks = ranks
        self._adapted = functools.cache(
            lambda graph, own: BlockGraph(with_adapters(graph, dict(own)), graph.kind)
        )
        self.head = trace(Head(config))

    def block(self, layer: int, arrangement: Arrangement = "by_head") -> BlockGraph:
        """Layers of one kind, with the same ranks, share a graph."""
        graph, ranks = self.base(layer, arrangement), tuple(self._ranks(layer).items())
        return self._adapted(graph, ranks) if ranks else graph

    def base(self, layer: int, arrangement: Arrangement = "by_head") -> BlockGraph:
        """Without adapters, which have no bearing on how the weights are rounded."""
        return self._trace(layer, arrangement, bool(self._key_shift), self._rotated)

    def unrotated(self, layer: int, arrangement: Arrangement = "by_head") -> BlockGraph:
        """For the weights before `rotate_mlp`, which comes after the channels are measured."""
        return self._trace(layer, arrangement, centred=bool(self._key_shift), rotated=False)

    def plain(self, layer: int) -> BlockGraph:
        """For the checkpoint's own weights, before any method."""
        return self._trace(layer, "by_head", centred=False, rotated=False)

    def _trace(
        self, layer: int, arrangement: Arrangement, centred: bool, rotated: bool
    ) -> BlockGraph:
        kind = self._kinds[layer]
        centred = centred and can_centre_keys(kind.config)
        if (key := (kind, arrangement, centred, rotated)) not in self._traced:
            block = make_block(self._block, kind.config)
            for module in block.modules():
                if isinstance(module, Attention):
                    module.arrangement, module.centred = arrangement, centred
                elif isinstance(module, DeltaNet):
                    module.arrangement = arrangement
                elif isinstance(module, MLP):
                    module.rotated = rotated
            graph = self._traced[key] = BlockGraph(trace(block), kind)
            for node in graph.of("linear"):
                node.arithmetic = self._key_shift if node.name == KEY_SHIFT else None
        return self._traced[key]

    @functools.cached_property
    def key(self) -> list[str]:
        """For the cache. A trace does not show what the user's own functions compute, and they may
        have no file to hash, so such a block is also run on noise."""
        found = {}
        noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        for graph in dict.fromkeys(blocks := [self.plain(i) for i in range(len(self._kinds))]):
            digest = xxhash.xxh3_128(graph.describe().encode())
            if self._block != "standard":
                weights = {n: noise(s) / s[-1] ** 0.5 for n, s in graph.kind.shapes().items()}
                weights |= {n: torch.ones_like(w) for n, w in weights.items() if "norm" in n}
                y, _ = run_block(graph, weights, noise(4, graph.kind.config.hidden))
                digest.update(y.numpy().tobytes())
            found[graph] = digest.hexdigest()
        return [found[graph] for graph in blocks]
