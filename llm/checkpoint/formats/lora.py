"""A PEFT LoRA adapter. As a checkpoint, it is merged into its base's weights as they are read."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from llm.base.console import warn
from llm.checkpoint.base import Checkpoint, Weight
from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.families.family import EMBEDDING_WEIGHT, HEAD_WEIGHT
from llm.checkpoint.formats.generation import GENERATION, eos_ids, read_sampling
from llm.checkpoint.formats.leftovers import model_tensors
from llm.checkpoint.formats.modules import read_modules
from llm.checkpoint.formats.tensors import FileTensor
from llm.checkpoint.sentence_modules import SentenceModules
from llm.checkpoint.store import AGAIN, Store
from llm.checkpoint.tokenizer.loading import has_whole_tokenizer, load_tokenizer
from llm.errors import UserError
from llm.spec.layers import layer_kinds

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerFast

_MERGE = "merge the adapter with peft (`merge_and_unload()`), save the model, and export that"
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")

# These choose the tensors that an adapter has, which its file shows, or only matter to training.
_HARMLESS = frozenset(
    """astra_config auto_mapping base_model_name_or_path bias corda_config eva_config
    exclude_modules fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config
    lora_dropout lora_ga_config megatron_config megatron_core modules_to_save peft_version
    qalora_group_size revision runtime_config target_modules task_type""".split()  # noqa: SIM905
)
# PEFT's options that change what an adapter computes. It names a new method use_* or *_config.
_VARIANT = re.compile(
    r"use_.*|.*_config|alora_invocation_tokens|layer_replication|lora_bias|target_parameters"
    r"|trainable_token_indices"
)


@dataclass(frozen=True)
class Merged:
    """`base + scale * b @ a`. An embedding's factors are stored for its transpose."""

    base: Weight
    a: FileTensor
    b: FileTensor
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def require_float(self) -> None:
        for part in (self.base, self.a, self.b):
            part.require_float()

    def read(self, rows: slice = slice(None)) -> "Tensor":
        a, b = self.a.read(), self.b.read()
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return self.base.read(rows).addmm_(left[rows], right, alpha=self.scale)

    def update(self) -> "Tensor":
        """What it adds to a linear layer's weight."""
        return (self.b.read() @ self.a.read()).mul_(self.scale)

    def content(self) -> Iterator[memoryview]:
        yield memoryview(self.scale.hex().encode())
        for part in (self.base, self.a, self.b):
            yield from part.content()


class LoraCheckpoint(Checkpoint):
    def __init__(
        self, source: str, store: Store, open_base: Callable[[Store, ConfigFile], Checkpoint]
    ) -> None:
        self._store = store
        settings = store.config_file("adapter_config.json")
        self._read_settings(settings)
        self._base = open_base(store, settings)
        what = "an adapter for a classifier, or for embeddings without their modules.json,"
        embeds = settings.get("task_type") == "FEATURE_EXTRACTION" and self.sentence_modules()
        if not embeds:
            settings.only("task_type", ("CAUSAL_LM", "SEQ_2_SEQ_LM"), what)
        self._replaced, self._factors = _list_adapter(store)
        config = self._base.config
        # Training the embedding or the head unties them, and they may have grown by added tokens.
        if {EMBEDDING_WEIGHT, HEAD_WEIGHT} & {*self._replaced, *self._factors}:
            what = "an adapter that is shared by the embedding and the head"
            settings.only("ensure_weight_tying", (False,), what, _MERGE)
            config = replace(config, tied=False)
        if EMBEDDING_WEIGHT in self._replaced:
            config = replace(config, vocab=self._replaced[EMBEDDING_WEIGHT].shape[0])
        super().__init__(source, config)

    def download_size(self) -> int:
        return self._base.download_size()

    def stop_ids(self) -> list[int]:
        own = eos_ids(self._store.optional_config(GENERATION))
        ids = [*self._base.stop_ids(), *own, self.tokenizer().eos_token_id]
        return [id for id in dict.fromkeys(ids) if id in range(self.config.vocab)]

    def sampling(self) -> dict[str, float]:
        if GENERATION in self._store.names:
            return read_sampling(self._store.config_file(GENERATION))
        return self._base.sampling()

    def sentence_modules(self) -> SentenceModules | None:
        return read_modules(self._store) or self._base.sentence_modules()

    def drop_head(self) -> None:
        self._base.drop_head()
        super().drop_head()

    def layer_ranks(self) -> dict[tuple[int, str], int]:
        """By layer and matrix. Refuses an adapter that does more than add to the layers' matrices,
        since nothing else can be switched at run time. It needs none of the base's weights."""
        shapes, ranks = self.family.model_shapes(self.config), {}
        for name in [*self._replaced, *self._factors]:
            place = _IN_LAYER.fullmatch(name)
            if name in self._replaced or not place:
                raise UserError(
                    f"{self.source} changes {name}, and only LoRA factors of the layers' "
                    "projections can be switched at run time",
                    "name the adapter as the model, which merges it",
                )
            a, _, _ = self._checked(name, shapes.get(name))
            ranks[int(place[1]), place[2]] = a.shape[0]
        return ranks

    def layer_updates(self, index: int) -> dict[str, "Tensor"]:
        """As `layer`, but each adapted matrix is only what the adapter adds to it."""
        stored, weights = self._base.stored_layer(index), self.weights()
        for name in stored:
            full = f"model.layers.{index}.{name}"
            if full in self._factors and isinstance(merged := weights[full], Merged):
                stored[name] = merged.update()
        return self.family.split(stored, layer_kinds(self.config)[index])

    def _read_settings(self, settings: ConfigFile) -> None:
        if "lora_parameters" in settings or "adapters.safetensors" in self._store.names:
            raise UserError(
                f"{self._store.location} holds an MLX adapter, which is not supported",
                "merge it into its float base model with `mlx_lm.fuse`, and export that",
            )
        settings.only("peft_type", ("LORA",), "an adapter other than LoRA", _MERGE)
        settings.only("use_dora", (False,), "DoRA", _MERGE)
        plain = (True, False, "gaussian", "eva", "orthogonal")
        settings.only("init_lora_weights", plain, "an adapter that alters its base model", _MERGE)
        self._alpha = settings.number("lora_alpha", 8)
        self._rank = settings.count("r", 8)
        self._alphas = _overrides(settings, "alpha_pattern")
        self._ranks = _overrides(settings, "rank_pattern")
        self._rank_stabilized = settings.flag("use_rslora")
        others = settings.unread(_HARMLESS | {"ensure_weight_tying"})
        unknown = [key for key in others if settings.get(key)]
        for key in filter(_VARIANT.fullmatch, unknown):
            raise settings.refusal(key, f"the setting {key}", _MERGE)
        if unknown:  # peft passes over them too
            warn(f"{settings.where} has unknown keys, which have no effect: {', '.join(unknown)}")

    def _find_weights(self) -> dict[str, Weight]:
        found: dict[str, Weight] = {**self._base.weights(), **self._replaced}
        if not self._base.config.tied:  # which only the base model's weights may have shown
            self.config = replace(self.config, tied=False)
        for name in self._factors:
            factors = self._checked(name, found[name].shape if name in found else None)
            found[name] = Merged(found[name], *factors, transposed=name == EMBEDDING_WEIGHT)
        return found

    def _checked(
        self, name: str, shape: tuple[int, ...] | None
    ) -> tuple[FileTensor, FileTensor, float]:
        """A, B and the scale, for a matrix of that shape in the base model."""
        factors = self._factors[name]
        fix = f"check that the adapter was trained on {self._base.source}"
        if shape is None or len(shape) != 2:
            raise UserError(f"{self.source} adapts {name}, which its base model lacks", fix)
        if len(factors) != 2:
            raise UserError(f"{self.source} has only one of LoRA's two factors for {name}", AGAIN)
        module = name.removesuffix(".weight")
        rank = int(_first_match(self._ranks, module, self._rank))
        outputs, inputs = shape[::-1] if name == EMBEDDING_WEIGHT else shape
        a, b = factors["A"], factors["B"]
        if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
            raise UserError(
                f"the LoRA factors of {name} in {self.source} are {list(b.shape)} and "
                f"{list(a.shape)}, but should be {[outputs, rank]} and {[rank, inputs]}",
                fix,
            )
        alpha = _first_match(self._alphas, module, self._alpha)
        return a, b, alpha / (rank**0.5 if self._rank_stabilized else rank)

    def _load_tokenizer(self) -> "PreTrainedTokenizerFast":
        base = None if has_whole_tokenizer(self._store) else self._base.tokenizer()
        return load_tokenizer(self._store, self.config, base)


def _list_adapter(store: Store) -> tuple[dict[str, FileTensor], dict[str, dict[str, FileTensor]]]:
    """Replacements for whole tensors, and the factors A and B, by the name that they alter."""
    safe, pickled = "adapter_model.safetensors", "adapter_model.bin"
    path = store.path(pickled if pickled in store.names and safe not in store.names else safe)
    replaced: dict[str, FileTensor] = {}
    factors: dict[str, dict[str, FileTensor]] = {}
    for name, tensor in model_tensors(path):
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(f"{match[1]}.weight", {})[match[2]] = tensor
        elif ".modules_to_save." in name:  # the trained copy, which outranks the frozen one
            replaced[re.sub(r"\.modules_to_save(\.default)?\.", ".", name)] = tensor
        else:
            replaced.setdefault(re.sub(r"\.(base_layer|original_module)\.", ".", name), tensor)
    if not factors:
        raise UserError(f"{path} holds no LoRA weights", "save the adapter again")
    return replaced, factors


def _overrides(settings: ConfigFile, key: str) -> dict[re.Pattern[str], float]:
    """A pattern has to match the end of a module's name, from a dot on."""
    values = ConfigFile(settings.get(key, {}), f"{key} in {settings.where}")
    try:
        return {re.compile(rf"(^|\.)({p})$"): values.number(p) for p in settings.get(key, {})}
    except re.error as error:
        raise UserError(f"{values.where} has a broken pattern: {error}", "correct it") from None


def _first_match(overrides: dict[re.Pattern[str], float], module: str, default: float) -> float:
    return next((value for pattern, value in overrides.items() if pattern.search(module)), default)
