"""Reads modules.json and the other files of sentence-transformers."""

from dataclasses import replace

from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.formats.tensors import list_tensors
from llm.checkpoint.sentence_modules import SentenceModules
from llm.checkpoint.store import AGAIN, Store, locate
from llm.errors import UserError

MODULES = "modules.json"
_POOLINGS = {"lasttoken": "last", "mean": "mean", "weightedmean": "weighted_mean"}
_OLDER_KEYS = {  # each a flag that starts with "pooling_mode_"
    **{"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "lasttoken": "lasttoken"},
    **{"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean"},
}
_FIX = "only last-token or mean pooling, dense layers and normalizing can follow the model"


def read_modules(store: Store) -> SentenceModules | None:
    if MODULES not in store.names:
        return None
    found = _with_text_settings(store, SentenceModules(normalize=False))
    listed = store.json(MODULES)
    if not isinstance(listed, list):
        raise UserError(f"{store.location}/{MODULES} is not a list", AGAIN)
    kinds: list[str] = []
    for entry in (ConfigFile(own, f"{store.location}/{MODULES}") for own in listed):
        kind, path = str(entry.get("type")).rpartition(".")[2], str(entry.get("path", ""))
        in_order = (kind == "Transformer") != bool(kinds) and not (found.tanh and kind == "Dense")
        if kind == "Normalize" and "Pooling" in kinds:
            found = replace(found, normalize=True)
        elif kind in _READERS and in_order and not found.normalize:
            found = _READERS[kind](locate(f"{store.location}/{path}")[0], found)
        elif not (kind == "Dropout" or (kind == "Transformer" and in_order and not path)):
            raise UserError(
                f"{entry.where} has a module {kind}, which is not supported there", _FIX
            )
        kinds.append(kind)
    if kinds.count("Pooling") + kinds.count("LogitScore") != 1:
        raise UserError(f"{store.location}/{MODULES} gives no one vector for a text", _FIX)
    return found


def _with_text_settings(store: Store, found: SentenceModules) -> SentenceModules:
    model = store.optional_config("config_sentence_transformers.json")
    prompts = ConfigFile(model.get("prompts", {}), f"prompts in {model.where}")
    texts = {name: str(prompts.get(name, "")) for name in model.get("prompts", {})}
    own = store.optional_config("sentence_bert_config.json")
    own.only("do_lower_case", (False,), "lowering the case of each text")
    processing = ConfigFile(own.get("processing_kwargs", {}), f"processing_kwargs in {own.where}")
    as_chat = "message" in own.get("modality_config", {})
    tokenizers_own = store.optional_config("tokenizer_config.json").get("model_max_length")
    most = own.get("max_seq_length", tokenizers_own)
    return replace(
        found,
        size=model.count("truncate_dim") if model.get("truncate_dim") else None,
        prompts=texts,
        default_prompt=texts.get(str(model.get("default_prompt_name")), ""),
        max_tokens=most if type(most) is int and 0 < most < 2**31 else None,
        template_options=processing.get("chat_template", {}) if as_chat else None,
    )


def _pooling(store: Store, found: SentenceModules) -> SentenceModules:
    keys = store.config_file("config.json")
    older = [mode for key, mode in _OLDER_KEYS.items() if keys.flag(f"pooling_mode_{key}")]
    modes = keys.get("pooling_mode", older or "mean")
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        raise UserError(f"{keys.where} asks for {mode} pooling, which is not supported", _FIX)
    return replace(found, pooling=_POOLINGS[mode], pools_prompt=keys.flag("include_prompt", True))


def _dense(store: Store, found: SentenceModules) -> SentenceModules:
    keys = store.config_file("config.json")
    keys.only("use_residual", (False,), "a dense layer with a residual", _FIX)
    keys.only("module_input_name", ("sentence_embedding",), "a dense layer on each token", _FIX)
    activation = str(keys.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in ("Identity", "Tanh"):
        raise keys.refusal("activation_function", "an activation other than Tanh", _FIX)
    file = "pytorch_model.bin" if "model.safetensors" not in store.names else "model.safetensors"
    tensors = {name: own.read for name, own in list_tensors(store.path(file)).items()}
    return replace(found, dense=(*found.dense, tensors), tanh=activation == "Tanh")


def _logit_score(store: Store, found: SentenceModules) -> SentenceModules:
    keys = store.config_file("config.json")
    yes, no = keys.get("true_token_id"), keys.get("false_token_id")
    if type(yes) is not int or type(no) is not int:
        raise keys.invalid("false_token_id", "a token's id, as must true_token_id")
    return replace(found, task="rerank", answers=(yes, no))


_READERS = {"Pooling": _pooling, "Dense": _dense, "LogitScore": _logit_score}
