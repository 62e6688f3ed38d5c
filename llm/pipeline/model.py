"""A model on its way through an export: its checkpoint, settings, graphs and calibration text."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from llm import corpus
from llm.artifact.chat import chat_format, prefix_id
from llm.artifact.tokenizer import pack_tokenizer
from llm.checkpoint import Checkpoint
from llm.checkpoint.config import ModelConfig
from llm.model.attention import Attention
from llm.model.block import Head
from llm.model.graph import Graph, trace
from llm.model.variants import make_block
from llm.model.walk import empty_cache, run_block
from llm.pipeline.settings import Settings
from llm.quant import prepare
from llm.quant.transforms.channels import Channels

_SEQUENCE = 513  # with the prefix; what a weight sees hardly changes further on
_VOCABULARY_ROWS = 8192


@dataclass(frozen=True)
class Text:
    tables: bytes  # the tokenizer section
    described: dict[str, Any]  # the manifest's `text`


@dataclass(frozen=True)
class Model:
    name: str
    checkpoint: Checkpoint
    settings: Settings
    calibration: tuple[Path, ...]  # empty for the shipped corpus

    @property
    def config(self) -> ModelConfig:
        return self.checkpoint.config

    @functools.cached_property
    def block(self) -> Graph:
        return trace(make_block(self.settings.block, self.config))

    @functools.cached_property
    def block_key(self) -> str:
        """For the cache. A trace does not show what a `torch.library` op computes; a trial does."""
        if not any("::" in node.op for node in self.block.nodes):
            return self.block.describe()
        noise = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        config = self.config
        weights = {n: noise(s) / s[-1] ** 0.5 for n, s in config.layer_shapes().items()}
        weights |= {n: torch.ones_like(w) for n, w in weights.items() if "norm" in n}
        y, _ = run_block(self.block, config, weights, noise(4, config.hidden), empty_cache(config))
        return self.block.describe() + xxhash.xxh3_128_hexdigest(y.numpy().tobytes())

    @functools.cached_property
    def stacked_block(self) -> Graph:
        """The same block, arranged for a few tokens."""
        block = make_block(self.settings.block, self.config)
        for module in block.modules():
            if isinstance(module, Attention):
                module.stacked = True
        return trace(block)

    @functools.cached_property
    def head(self) -> Graph:
        return trace(Head(self.config))

    @functools.cached_property
    def prefix_id(self) -> int:
        return prefix_id(self.checkpoint.tokenizer())

    @functools.cached_property
    def text(self) -> Text:
        tokenizer = self.checkpoint.tokenizer()
        described = {
            "prefix_id": self.prefix_id,
            "stop_ids": self.checkpoint.stop_ids(),
            "vocab_size": min(max(tokenizer.get_vocab().values()) + 1, self.config.vocab),
            "sampling": self.checkpoint.sampling(),
            "chat": chat_format(tokenizer),
        }
        return Text(pack_tokenizer(tokenizer), described)

    @functools.cached_property
    def documents(self) -> list[corpus.Document]:
        return corpus.read_documents(self.calibration or corpus.default_files())

    @functools.cached_property
    def sequences(self) -> list[list[int]]:
        """Calibration ids. Each sequence follows the prefix."""
        return self._sequences(_SEQUENCE, self.settings.calibration_tokens)

    def long_sequence(self, context: int) -> list[int]:
        """One that fills a context. Too little text is repeated: late positions turn keys anew."""
        ids = itertools.chain(*self._sequences(context, 2 * context))
        return list(itertools.islice(itertools.cycle(ids), self._room(context)))

    def _room(self, context: int) -> int:
        return min(context, self.config.max_positions) - 1

    def _sequences(self, context: int, budget: int) -> list[list[int]]:
        tokenizer, length = self.checkpoint.tokenizer(), self._room(context)
        return corpus.sequences(self.documents, tokenizer, self.prefix_id, length, budget)

    @functools.cached_property
    def prepared(self) -> prepare.Prepared:
        return prepare.Prepared(self.checkpoint, self.settings.methods, self.block, self.prefix_id)

    def level(self, layer: int, weights: dict[str, Tensor], channels: Channels) -> None:
        widths = self.settings.formats(layer), self.settings.input_bits(layer)
        prepare.level(weights, channels, self.config, self.settings.methods, *widths)

    def vocabulary_parts(self) -> list[slice]:
        """The embedding and the head are too large to hold in float, and go in these rows."""
        vocab = self.config.vocab
        return [
            slice(i, min(i + _VOCABULARY_ROWS, vocab)) for i in range(0, vocab, _VOCABULARY_ROWS)
        ]
