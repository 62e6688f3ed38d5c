"""The tokenizer of a Hugging Face folder, with the ids that the folder's own files give.

`AutoTokenizer` rebuilds the pipeline from the tokenizer's class, which changes ids. So here the
vocabulary's file decides them, and the files beside it only add tokens, names and the template.
"""

import json
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer

from llm.base.console import warn
from llm.checkpoint.config_file import ConfigFile
from llm.checkpoint.families import family_of
from llm.checkpoint.store import AGAIN, TOOL_TEMPLATE, Store
from llm.checkpoint.tokenizer import vocabularies
from llm.errors import UserError
from llm.spec.config import ModelConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_JSON, _MODEL, _TEMPLATE = "tokenizer.json", "tokenizer.model", "chat_template.jinja"
_SETTINGS, _NAMES, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_VOCABULARIES = (_JSON, _MODEL, "vocab.json")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", _SETTINGS, _NAMES, _ADDED, _TEMPLATE)

# The tokens that have a role, and which they are if no file says.
_USUAL = {
    "bos_token": ("<s>", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<|end_of_text|>", "<|endoftext|>"),
    "unk_token": ("<unk>",),
    "pad_token": (),
    "sep_token": (),
    "cls_token": (),
    "mask_token": (),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_COPY = "copy in the tokenizer.json that the model was trained with"


def has_whole_tokenizer(store: Store) -> bool:
    return has_vocabulary(store) and _SETTINGS in store.names


def has_vocabulary(store: Store) -> bool:
    return not store.names.isdisjoint(_VOCABULARIES)


def load_tokenizer(
    store: Store, config: ModelConfig, base: "PreTrainedTokenizerFast | None" = None
) -> "PreTrainedTokenizerFast":
    """`base` gives all that the folder does not, as an adapter's often lacks some."""
    from llm.checkpoint.tokenizer.timed import TimedTokenizer

    settings = store.optional_config(_SETTINGS)
    names = _named_tokens(store, settings)
    listed = _listed_tokens(store, settings, names)
    if has_vocabulary(store):
        special = (t for t in listed.values() if isinstance(t, dict) and t.get("special") is True)
        controls = [*names.values(), *(token.get("content") for token in special)]
        backend = _vocabulary(store, config, controls)
    elif base is not None:
        backend = Tokenizer.from_str(base.backend_tokenizer.to_str())
    else:
        raise store.lacks(f"a tokenizer ({_JSON})", "copy in the base model's tokenizer files")
    fix = f"if {_JSON} gives the ids that its code does, remove auto_map"
    settings.only("auto_map", ({},), "a tokenizer with code of its own", fix)
    # Training often leaves these in the file.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    if _JSON not in store.names and settings.get("add_bos_token") is False:
        backend.post_processor = None

    _add_listed_tokens(backend, store, settings, listed)
    backend = _without_spare_padding(backend, names.get("pad_token"), config.vocab)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    variables = {name: text for name, text in _other_names(settings).items() if text in added}
    tokenizer = TimedTokenizer(tokenizer_object=backend, extra_special_tokens=variables)
    for role, usual in _USUAL.items():
        known = (text for text in usual if text in added)
        text = names.get(role, next(known, None) if base is None else getattr(base, role))
        if text is not None and backend.token_to_id(text) is not None:
            setattr(tokenizer, role, text)  # unlike the constructor, this adds no token
        elif text is not None and role in ("bos_token", "eos_token"):
            tokenizer.add_special_tokens({role: text})
    tokenizer.chat_template = _template(store, settings) or getattr(base, "chat_template", None)
    return tokenizer


def _vocabulary(store: Store, config: ModelConfig, controls: list[Any]) -> Tokenizer:
    if _JSON not in store.names and _MODEL in store.names:
        return vocabularies.from_model_file(store.path(_MODEL), controls).backend_tokenizer
    (folder,) = {store.path(name).parent for name in store.names.intersection(TOKENIZER_FILES)}
    try:
        if _JSON in store.names:
            return Tokenizer.from_file(str(folder / _JSON))
        from transformers import AutoTokenizer

        # vocab.json and merges.txt do not say how text is split into words: only the class does.
        return AutoTokenizer.from_pretrained(
            folder,
            config=family_of(config).to_transformers(config),
            trust_remote_code=False,
            local_files_only=True,
        ).backend_tokenizer
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise UserError(f"the tokenizer in {folder} cannot be read: {error}", AGAIN) from None


def _content(token: Any, where: str) -> str:
    """A token is saved as its text, or as an object that holds it."""
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise UserError(f"{where} has a token that is no text: {str(token)[:80]}", AGAIN)
    return text


def _named_tokens(store: Store, settings: ConfigFile) -> dict[str, str | None]:
    """By role. As in transformers, the older file wins unless the settings list added tokens."""
    files = [settings, store.optional_config(_NAMES)]
    if "added_tokens_decoder" in settings:
        files.reverse()
    return {
        role: _content(file.get(role), file.where) if file.get(role) else None
        for file in files
        for role in _USUAL
        if role in file
    }


def _other_names(settings: ConfigFile) -> dict[str, str]:
    """A model's own names for tokens, such as eot_token, which its template may print."""
    named = {key: settings.get(key) for key in settings.unread() if key not in _USUAL}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    return {
        name: _content(token, settings.where)
        for name, token in named.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _listed_tokens(
    store: Store, settings: ConfigFile, names: dict[str, str | None]
) -> dict[int, Any]:
    """The added tokens of the settings and of added_tokens.json, by id."""
    older = store.optional_config(_ADDED)
    listed: dict[int, Any] = {
        older.get(text): {"content": text, "special": text in names.values()}
        for text in older.unread()
        if type(older.get(text)) is int
    }
    newer = ConfigFile(settings.get("added_tokens_decoder", {}), f"a list in {settings.where}")
    listed |= {int(id): newer.get(id) for id in newer.unread() if id.isdecimal() and len(id) < 10}
    return listed


def _add_listed_tokens(
    backend: Tokenizer, store: Store, settings: ConfigFile, listed: dict[int, Any]
) -> None:
    """Adds those that the vocabulary's file lacks."""
    present = {id: token.content for id, token in backend.get_added_tokens_decoder().items()}
    for id, token in sorted(listed.items()):
        text = _content(token, settings.where)
        if present.get(id) in (text, vocabularies.SYMBOL_MARK + text):
            continue
        is_next = id == backend.get_vocab_size() and backend.token_to_id(text) is None
        if _JSON in store.names and not is_next:  # that file outranks a stale list
            continue
        given = token if isinstance(token, dict) else {}
        flags = {flag: given[flag] is True for flag in _FLAGS if flag in given}
        if _JSON not in store.names:  # or SentencePiece's dummy prefix would join the token
            flags["normalized"] = False
        backend.add_tokens([AddedToken(text, **flags)])
        if backend.token_to_id(text) != id:
            cause = (
                f"{store.location} gives {text!r} the id {id}, which does not fit its vocabulary"
            )
            raise UserError(cause, _COPY)


def _without_spare_padding(backend: Tokenizer, pad: str | None, vocab: int) -> Tokenizer:
    """Training scripts often add a padding token, and no embedding for it."""
    if pad is None or (backend.token_to_id(pad) or 0) < vocab:
        return backend
    warn(f"the padding token {pad!r} has no embedding, and is left out")
    spec = json.loads(backend.to_str())
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["content"] != pad]
    return Tokenizer.from_str(json.dumps(spec))


def _template(store: Store, settings: ConfigFile) -> str | dict[str, str] | None:
    """Several templates come by name."""
    if {_TEMPLATE, TOOL_TEMPLATE} <= store.names:
        return {"default": store.text(_TEMPLATE), "tool_use": store.text(TOOL_TEMPLATE)}
    if _TEMPLATE in store.names:
        return store.text(_TEMPLATE)
    found = settings.get("chat_template")
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    sources = found.values() if isinstance(found, dict) else [found or ""]
    if not all(isinstance(source, str) for source in sources):
        raise settings.invalid("chat_template", "a Jinja template, or a list of named ones")
    return found
