"""What all formats have in common: a config, weights that are read on demand, and a tokenizer."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, Self

import xxhash

from llm.base.console import busy, warn
from llm.checkpoint.families import family_of
from llm.checkpoint.families.family import EMBEDDING_WEIGHT, FINAL_NORM_WEIGHT, HEAD_WEIGHT
from llm.checkpoint.sentence_modules import SentenceModules
from llm.errors import UserError
from llm.spec.config import ModelConfig
from llm.spec.layers import layer_kinds

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerFast


class Weight(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def require_float(self) -> None: ...

    def read(self, rows: slice = ...) -> "Tensor": ...

    def content(self) -> Iterator[memoryview]: ...


class Checkpoint(ABC):
    """Tensors come as fresh float32 copies, with Hugging Face's names and RoPE order."""

    def __init__(self, source: str, config: ModelConfig) -> None:
        self.source = source
        self.config = config
        self.family = family_of(config)
        self._weights: dict[str, Weight] | None = None
        self._headless = False
        self._fingerprint: str | None = None
        self._tokenizer: PreTrainedTokenizerFast | None = None

    @abstractmethod
    def download_size(self) -> int:
        """The bytes that `fetch` still has to download."""

    @abstractmethod
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply."""

    def sampling(self) -> dict[str, float]:
        """The sampling settings that the model's makers recommend."""
        return {}

    def sentence_modules(self) -> SentenceModules | None:
        """What its files for sentence-transformers say, if it has them."""
        return None

    def drop_head(self) -> None:
        """For an embedder, which need not have one. The embedding stands in for it."""
        self.config, self._headless = replace(self.config, tied=True), True

    @abstractmethod
    def _find_weights(self) -> Mapping[str, Weight]:
        """Downloads the weights if need be, and lists them by Hugging Face's names."""

    @abstractmethod
    def _load_tokenizer(self) -> "PreTrainedTokenizerFast": ...

    def fetch(self) -> None:
        """Downloads the weights if need be, and checks their names, types and shapes.

        This clears `config.tied` if the files hold a head that differs from the embedding.
        """
        self.weights()

    def weights(self) -> Mapping[str, Weight]:
        """All tensors, unread, by Hugging Face's full names. The head is there even if tied."""
        if self._weights is None:
            found = dict(self._find_weights())
            for weight in found.values():
                weight.require_float()
            if self._headless and EMBEDDING_WEIGHT in found:
                found.pop(HEAD_WEIGHT, None)
            if self.config.tied:
                self._resolve_tie(found)
            self._check(found)
            self._weights = {HEAD_WEIGHT: found[EMBEDDING_WEIGHT], **found}
        return self._weights

    def fingerprint(self) -> str:
        """A hash of the config and the weights, however they are split into files.

        This reads every tensor, so it also finds any NaN before the work starts.
        """
        if self._fingerprint is None:
            weights = self.weights()
            digest = xxhash.xxh3_128(self.config.identity().encode())
            with busy("reading the weights"):
                for name in self.family.model_shapes(self.config):
                    for data in weights[name].content():
                        digest.update(data)
            self._fingerprint = digest.hexdigest()
        return self._fingerprint

    def first_layers(self, count: int) -> Self:
        """The same model without its later layers."""
        self.fetch()
        shorter = copy.copy(self)
        shorter.config, shorter._fingerprint = replace(self.config, layers=count), None
        return shorter

    def stored_layer(self, index: int) -> dict[str, "Tensor"]:
        """By the names that the family's own layer has in transformers."""
        if not 0 <= index < self.config.layers:
            raise IndexError(f"layer {index} of {self.config.layers}")
        weights, names = self.weights(), self.family.stored_shapes(layer_kinds(self.config)[index])
        return {name: weights[f"model.layers.{index}.{name}"].read() for name in names}

    def layer(self, index: int) -> dict[str, "Tensor"]:
        """By the block's names, which are Llama's."""
        return self.family.split(self.stored_layer(index), layer_kinds(self.config)[index])

    def embedding(self, rows: slice = slice(None)) -> "Tensor":
        """Includes the embedding's multiplier, which a tied head lacks."""
        return self.weights()[EMBEDDING_WEIGHT].read(rows).mul_(self.config.multipliers.embedding)

    def embed(self, ids: "Tensor") -> "Tensor":
        """Reads each row on its own, since the whole table is too large to hold in float."""
        import torch

        rows = {token: self.embedding(slice(token, token + 1)) for token in set(ids.tolist())}
        return torch.cat([rows[token] for token in ids.tolist()])

    def head(self, rows: slice = slice(None)) -> "Tensor":
        return self.weights()[HEAD_WEIGHT].read(rows)

    def final_norm(self) -> "Tensor":
        """Includes the multiplier of the logits."""
        gain = self.weights()[FINAL_NORM_WEIGHT].read().add_(self.family.gain_offset)
        return gain.mul_(self.config.multipliers.logits)

    def tokenizer(self) -> "PreTrainedTokenizerFast":
        if self._tokenizer is None:
            tokenizer = self._load_tokenizer()
            token, last = max(tokenizer.get_vocab().items(), key=lambda item: item[1])
            if last >= self.config.vocab:
                raise UserError(
                    f"the tokenizer of {self.source} gives {token!r} the id {last}, "
                    f"but the model has only {self.config.vocab} embeddings",
                    "use the model's own tokenizer; after adding tokens, call "
                    "`model.resize_token_embeddings(len(tokenizer))` and save the model again",
                )
            self._tokenizer = tokenizer
        return self._tokenizer

    def _resolve_tie(self, found: dict[str, Weight]) -> None:
        """A tied matrix may be stored under either name or both. If they differ, it is not tied."""
        if HEAD_WEIGHT not in found:
            return
        if _same(found.setdefault(EMBEDDING_WEIGHT, found[HEAD_WEIGHT]), found[HEAD_WEIGHT]):
            del found[HEAD_WEIGHT]
        else:
            warn(f"{self.source} claims a tied head, but holds one of its own: using that one")
            self.config = replace(self.config, tied=False)

    def _check(self, found: Mapping[str, Weight]) -> None:
        expected = self.family.model_shapes(self.config)
        fix = "check that the weights are complete, and belong with this configuration"
        if missing := [name for name in expected if name not in found]:
            raise UserError(f"{self.source} lacks the tensor {_some(missing)}", fix)
        if extra := [name for name in found if name not in expected]:
            cause = f"{self.source} holds {_some(extra)}, which its configuration has no place for"
            raise UserError(cause, fix)
        for name, shape in expected.items():
            if found[name].shape != shape:
                raise UserError(
                    f"{name} in {self.source} has the shape {list(found[name].shape)}, "
                    f"but the configuration asks for {list(shape)}",
                    fix,
                )


def _same(a: Weight, b: Weight, step: int = 8192) -> bool:
    if a is b or a.shape != b.shape:
        return a is b
    pieces = (slice(start, start + step) for start in range(0, a.shape[0], step))
    return all(a.read(rows).equal(b.read(rows)) for rows in pieces)


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
