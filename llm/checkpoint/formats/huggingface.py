"""Folders that transformers writes: config.json, and safetensors or .bin weights."""

from typing import TYPE_CHECKING

from llm.checkpoint.base import Checkpoint
from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.formats.generation import GENERATION, eos_ids, read_sampling
from llm.checkpoint.formats.hf_config import parse_config
from llm.checkpoint.formats.leftovers import model_tensors
from llm.checkpoint.formats.modules import read_modules
from llm.checkpoint.formats.tensors import FileTensor
from llm.checkpoint.sentence_modules import SentenceModules
from llm.checkpoint.store import AGAIN, TOOL_TEMPLATE, LocalStore, Store
from llm.checkpoint.tokenizer.loading import TOKENIZER_FILES, load_tokenizer
from llm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_WEIGHTS = (  # in transformers' order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, source: str, store: Store, entry: str | None = None) -> None:
        """`entry` names the weights or their index, where the folder's usual ones are not meant."""
        self._store = store
        self._entry = entry
        self._settings = store.config_file("config.json")
        super().__init__(source, parse_config(self._settings, isinstance(store, LocalStore)))

    def download_size(self) -> int:
        return self._store.download_size([*self._weight_files(), *TOKENIZER_FILES])

    def stop_ids(self) -> list[int]:
        """Fine-tuning often updates only one of the three places that name a stop token."""
        ids = [
            *eos_ids(self._generation()),
            *eos_ids(self._settings),
            self.tokenizer().eos_token_id,
        ]
        return [id for id in dict.fromkeys(ids) if id in range(self.config.vocab)]

    def sampling(self) -> dict[str, float]:
        return read_sampling(self._generation())

    def sentence_modules(self) -> SentenceModules | None:
        return read_modules(self._store)

    def _generation(self) -> ConfigFile:
        """Older folders keep these settings in config.json."""
        store = self._store
        return store.config_file(GENERATION) if GENERATION in store.names else self._settings

    def _weight_files(self) -> list[str]:
        store = self._store
        entry = self._entry or weights_entry(store)
        if entry is None:
            shards = any(name.startswith(("model-0", "pytorch_model-0")) for name in store.names)
            raise store.lacks(
                f"the index of its shards ({_WEIGHTS[1]} or {_WEIGHTS[3]})"
                if shards
                else f"weights ({_WEIGHTS[0]} or {_WEIGHTS[2]}, whole or in shards)"
            )
        if not entry.endswith(".index.json"):
            return [entry]
        places = store.config_file(entry).get("weight_map")
        if not isinstance(places, dict):
            raise UserError(f"{store.location}/{entry} has no weight_map", AGAIN)
        files = sorted({str(name) for name in places.values()})
        if missing := [name for name in files if name not in store.names]:
            raise store.lacks(f"the shard{'s' * (len(missing) > 1)} {', '.join(missing)}")
        return files

    def _find_weights(self) -> dict[str, FileTensor]:
        for name in self._store.names.intersection([*TOKENIZER_FILES, TOOL_TEMPLATE, GENERATION]):
            self._store.path(name)  # so that a fetched model is whole without the network
        found: dict[str, FileTensor] = {}
        for file in self._weight_files():
            for name, tensor in model_tensors(self._store.path(file)):
                if ".lora_" in name:
                    raise UserError(
                        f"{tensor.path} holds LoRA factors beside the weights ({tensor.name})",
                        "save the adapter alone, or the model after `merge_and_unload()`",
                    )
                if found.setdefault(name, tensor) is not tensor:
                    cause = f"{name} is in both {found[name].path} and {tensor.path}"
                    raise UserError(cause, "the shards come from different saves: " + AGAIN)
        return found

    def _load_tokenizer(self) -> "PreTrainedTokenizerFast":
        return load_tokenizer(self._store, self.config)


def weights_entry(store: Store) -> str | None:
    return next((name for name in _WEIGHTS if name in store.names), None)
