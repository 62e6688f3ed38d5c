"""Telling a checkpoint's format from the names of its files."""

from pathlib import Path, PurePosixPath

from llm.checkpoint.base import Checkpoint
from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.formats.huggingface import HuggingFaceCheckpoint, weights_entry
from llm.checkpoint.formats.llama2c import Llama2cCheckpoint, model_files
from llm.checkpoint.formats.lora import LoraCheckpoint
from llm.checkpoint.formats.meta import MetaCheckpoint
from llm.checkpoint.store import HubStore, Store, locate
from llm.errors import UserError

_ADAPTER = "adapter_config.json"
_BASE = "base_model_name_or_path"
_FOREIGN = {
    ".gguf": "GGUF",
    ".ggml": "GGML",
    ".onnx": "ONNX",
    ".pte": "an exported ExecuTorch program",
    ".h5": "TensorFlow's HDF5",
    ".msgpack": "Flax's msgpack",
    ".npz": "NumPy's npz",
}


def open_checkpoint(source: str) -> Checkpoint:
    """Opens a folder, a file, a Hugging Face id, or `owner/repo/path` within a hub repository.

    Only the configuration is read or downloaded; llama2.c keeps that in its one weights file.
    """
    store, file = locate(source)
    source = f"{store.location}/{file}" if file else store.location
    if _ADAPTER in store.names and (file or "adapter_").startswith("adapter_"):
        if not file:
            _refuse_doubt(store)
        return LoraCheckpoint(source, store, _open_base)
    return _open_model(source, store, file)


def open_adapter(source: str, base: Checkpoint) -> LoraCheckpoint:
    """On `base`, whatever model the adapter itself names, as peft loads one."""
    store, _ = locate(source)
    if _ADAPTER not in store.names:
        raise store.lacks(_ADAPTER, "name a folder that peft has saved, or its Hugging Face id")
    return LoraCheckpoint(store.location, store, lambda *_: base)


def _open_model(source: str, store: Store, file: str | None) -> Checkpoint:
    if file:
        return _open_file(source, store, file)
    if "config.json" in store.names and weights_entry(store):
        return HuggingFaceCheckpoint(source, store)
    if weights := _meta_files(store):
        return MetaCheckpoint(source, store, weights[0])
    for name in sorted(store.names):
        if not name.endswith(".pte"):  # export's own output, perhaps
            _refuse_foreign(store, name)
    if "config.json" in store.names:  # enough for a plan; `fetch` says what is missing
        return HuggingFaceCheckpoint(source, store)
    if weights_entry(store) or any(name.endswith(".safetensors") for name in store.names):
        adapter = any(name.startswith("adapter_model.") for name in store.names)
        raise store.lacks(_ADAPTER if adapter else "config.json")
    models = model_files(store)
    if len({PurePosixPath(name).stem for name in models}) > 1:
        cause = f"{store.location} holds several models: {', '.join(models)}"
        raise UserError(cause, f"name one, as in {store.location}/{models[0]}")
    if models:
        return Llama2cCheckpoint(source, store, models[0])
    raise store.lacks(
        "a model: it has no config.json, consolidated.00.pth, adapter_config.json or llama2.c file",
        "name the folder that holds the weights",
    )


def _open_file(source: str, store: Store, file: str) -> Checkpoint:
    _refuse_foreign(store, file)
    if file.endswith(".pth"):
        return MetaCheckpoint(source, store, file)
    if file in model_files(store):
        return Llama2cCheckpoint(source, store, file)
    if file.startswith("adapter_"):
        raise store.lacks(_ADAPTER)
    if file in ("config.json", "params.json") or "-of-" in file:  # one part stands for the whole
        return _open_model(source, store, None)
    if file.endswith((".safetensors", ".bin", ".index.json")):
        return HuggingFaceCheckpoint(source, store, file)
    raise UserError(f"{source} is not a model's weights", "name the checkpoint's folder")


def _refuse_doubt(store: Store) -> None:
    """Weights beside an adapter may be its base, or have it merged in. Nothing in them tells."""
    weights = weights_entry(store)
    if weights and not _is_own_base(store, store.config_file(_ADAPTER)):
        raise UserError(
            f"{store.location} holds both an adapter and a model's weights, which may have the "
            "adapter merged in already: which is meant?",
            f"name {store.location}/{weights} for those weights as they are, or "
            f"{store.location}/{_ADAPTER} for the adapter on the base model that it names; if the "
            f'weights are that base, set {_BASE} to "." there',
        )


def _is_own_base(store: Store, settings: ConfigFile) -> bool:
    named, folder = str(settings.get(_BASE) or _ADAPTER), Path(store.location).resolve()
    return any(Path(start, named).resolve() == folder for start in (".", folder))


def _open_base(store: Store, settings: ConfigFile) -> Checkpoint:
    """The model that an adapter names as its base."""
    if weights_entry(store) and _is_own_base(store, settings):
        return HuggingFaceCheckpoint(store.location, store)
    fix = f"set {_BASE} in {settings.where} to the base model's folder or Hugging Face id"
    if not settings.get(_BASE):
        raise UserError(f"{settings.where} names no base model", fix)
    try:
        base, file = locate(str(settings.get(_BASE)), also_in=store.location)
    except UserError as error:
        cause = f"the adapter's base model cannot be opened: {error.cause}"
        raise UserError(cause, f"{fix}; for a gated one, log in with `hf auth login`") from None
    if isinstance(base, HubStore):  # Unsloth writes its own name as the revision
        download = f"download that revision, and {fix}"
        settings.only("revision", ("main", "unsloth"), "a base model at another revision", download)
    if _ADAPTER in base.names and not weights_entry(base):
        raise UserError(f"the adapter's base model, {base.location}, is an adapter too", fix)
    return _open_model(base.location, base, file)


def _meta_files(store: Store) -> list[str]:
    return sorted(n for n in store.names if n.startswith("consolidated") and n.endswith(".pth"))


def _refuse_foreign(store: Store, name: str) -> None:
    if kind := _FOREIGN.get(PurePosixPath(name).suffix.lower()):
        raise UserError(
            f"{store.location}/{name} is {kind}, which is not supported as a checkpoint",
            "use the model that it was made from, with float weights in safetensors",
        )
