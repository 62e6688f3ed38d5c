"""Reads the quantized weights back from the cache, one part at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from llm.base.cache import Entry
from llm.model import gemm
from llm.model.walk import Cache, Visit, Walk
from llm.quant.rounding import restore, within
from llm.quant.transforms.channels import Channels
from llm.quant.weights import dequantize
from llm.simulation.adapter import Adapter
from llm.simulation.model import Model
from llm.simulation.parts import Parts, Tensors, load
from llm.spec.layers import LayerKind, layer_kinds
from llm.spec.scheme import HEAD

ROWS = "exact"  # the name under which a head's own 8-bit rows are cached


def prefix_tensors(kind: LayerKind, cache: Cache) -> Tensors:
    """What the prefix leaves in a layer, under the names that `Quantized.prefix_cache` reads."""
    return {f"prefix.{state.name}": x for state, x in zip(kind.state, cache, strict=True)}


@dataclass(frozen=True)
class Quantized:
    model: Model
    entries: Parts[Entry]
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # the model says which is on

    @property
    def variants(self) -> list["Quantized"]:
        """The base model, and then each adapter."""
        return [self.with_adapter(name) for name in (None, *self.adapters)]

    @property
    def tested_adapter(self) -> str | None:
        """The one that is on when graphs are tested, since the base model's zeros would hide a
        fault in the factors. The runner's self-test takes the same."""
        return next(iter(self.adapters), None)

    def with_adapter(self, name: str | None) -> "Quantized":
        return replace(self, model=self.model.with_adapter(name))

    def embed(self, ids: Tensor) -> Tensor:
        table = load(self.entries.embedding)
        return dequantize(table["values"][ids], table["scales"][ids])

    def weights(self, layer: int) -> dict[str, Tensor]:
        return restore(load(self.entries.blocks[layer])) | self.factors(layer)

    def factors(self, layer: int) -> dict[str, Tensor]:
        """Of the adapter that is on. The simulator rounds them, as it does other inputs."""
        own = self.adapters[self.model.adapter].blocks[layer] if self.model.adapter else {}
        return {name: x for name, x in own.items() if not name.startswith("prefix.")}

    def channels(self, layer: int) -> Channels:
        return Channels(within("channels", load(self.entries.blocks[layer])))

    def float_weights(self, layer: int) -> dict[str, Tensor]:
        """The same block, transformed but not rounded."""
        weights = self.model.prepared.block_weights(layer)
        self.model.apply_scaling(layer, weights, self.channels(layer))
        return weights | self.factors(layer)

    def prefix_cache(self, layer: int) -> Cache:
        name, kind = self.model.adapter, layer_kinds(self.model.config)[layer]
        stored = self.adapters[name].blocks[layer] if name else load(self.entries.blocks[layer])
        return tuple(stored[f"prefix.{state.name}"].clone() for state in kind.state)

    def prefix_logits(self) -> Tensor:
        if self.model.adapter:
            return self.adapters[self.model.adapter].prefix_logits.clone()
        return load(self.entries.head)["prefix.logits"].clone()

    def logit_parts(
        self,
        x: Tensor,
        visit: Visit | None = None,
        product: Callable[[], gemm.Product] = lambda: gemm.exact,
    ) -> Iterator[Tensor]:
        """The head's output for `x`, `[tokens, hidden]`, a part of the vocabulary at a time.

        A rescored head gives only its estimates here.
        """
        stored = load(self.entries.head)
        for rows in self.model.config.vocabulary_parts():
            weight = dequantize(**{name: t[rows] for name, t in within(HEAD, stored).items()})
            weights = {"norm.weight": stored["norm.weight"], f"{HEAD}.weight": weight}
            yield Walk(self.model.graphs.head, weights, [x], visit, product()).run()[0]

    def logits(self, x: Tensor, visit: Visit | None = None) -> Tensor:
        return torch.cat(list(self.logit_parts(x, visit)), dim=-1)
