"""What every stage is given. Each part is made on first use."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from llm.base.sources import kit_code, users_code
from llm.checkpoint import Checkpoint
from llm.checkpoint.formats.lora import LoraCheckpoint
from llm.corpus.calibration import CalibrationText
from llm.model.graphs import Graphs
from llm.quant.prepare import Prepared
from llm.quant.transforms.centre_keys import key_shift
from llm.quant.transforms.channels import Channels
from llm.spec.config import ModelConfig
from llm.spec.settings import Settings
from llm.text.chat import bos_id, prefix_id
from llm.text.readout import Readout


@dataclass(frozen=True)
class Model:
    name: str
    checkpoint: Checkpoint
    settings: Settings
    calibration_files: tuple[Path, ...]  # empty for the shipped corpus
    adapters: Mapping[str, LoraCheckpoint] = field(default_factory=dict)  # those that are at hand
    adapter: str | None = None  # the one that is switched on

    @property
    def config(self) -> ModelConfig:
        return self.checkpoint.config

    @property
    def float_checkpoint(self) -> Checkpoint:
        """What the simulation stands for."""
        return self.adapters[self.adapter] if self.adapter else self.checkpoint

    @functools.cached_property
    def graphs(self) -> Graphs:
        settings, methods = self.settings, self.settings.methods
        shift = key_shift if methods.centre_keys else None
        return Graphs(self.config, settings.block, shift, methods.rotate_mlp, settings.ranks)

    @functools.cached_property
    def prefix_id(self) -> int:
        return prefix_id(self.checkpoint.tokenizer())

    @functools.cached_property
    def bos_id(self) -> int | None:
        return bos_id(self.checkpoint.tokenizer())

    @property
    def text_start(self) -> tuple[int, ...]:
        """What the runner puts before raw text."""
        if not self.settings.opening:
            return (self.prefix_id,)
        return () if self.bos_id is None else (self.bos_id,)

    @functools.cached_property
    def vocab_size(self) -> int:
        """The ids from here up are padding."""
        return min(max(self.checkpoint.tokenizer().get_vocab().values()) + 1, self.config.vocab)

    @functools.cached_property
    def calibration(self) -> CalibrationText:
        tokens, mix = self.settings.calibration_tokens, self.settings.mix_calibration
        given = self.calibration_files, self.checkpoint, self.prefix_id, tokens, mix
        return CalibrationText(*given, list if self.settings.generates else self._as_inputs)

    def _as_inputs(self, sequences: list[list[int]]) -> list[list[int]]:
        """The token that ends each input may be unlike any other, and is what an embedder reads."""
        examples = self.readout.examples(self.readout.passages(sequences))
        return [ids[ids[0] == self.prefix_id :] for ids in examples]

    @functools.cached_property
    def readout(self) -> Readout:
        return Readout.of(self.checkpoint, self.settings.task)

    @functools.cached_property
    def prepared(self) -> Prepared:
        return Prepared(self.checkpoint, self.settings.methods, self.graphs, self.prefix_id)

    def with_settings(self, settings: Settings) -> "Model":
        """For other formats. What has been made so far does not depend on them, and is kept."""
        return self._with(settings=settings)

    def with_adapter(self, name: str | None) -> "Model":
        return self._with(adapter=name)

    def with_adapters(self, adapters: Mapping[str, LoraCheckpoint]) -> "Model":
        return self._with(adapters=adapters)

    def _with(self, **fields: object) -> "Model":
        vars(model := copy.copy(self)).update(fields)
        return model

    def apply_scaling(
        self, layer: int, weights: dict[str, Tensor], channels: Channels, *alike: dict[str, Tensor]
    ) -> None:
        """Applies the transforms that depend on a layer's channels and widths."""
        formats, bits = self.settings.formats(layer), self.settings.input_bits(layer)
        self.prepared.apply_scaling(layer, weights, channels, formats, bits, *alike)

    @functools.cached_property
    def code_key(self) -> list[str]:
        """For the cache: the graphs, the family, and the user's own code if that may take part."""
        own = self.settings.plugins or self.settings.block != "standard"
        family = kit_code(type(self.checkpoint.family).__module__)
        return [*self.graphs.key, family, *(users_code() if own else [])]
