"""A Hugging Face folder's ids, against `tokenizers` and `sentencepiece` on its own files."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import jinja2
import pytest
from checkpoint_files import edit_json, sentencepiece_bytes
from sentencepiece import SentencePieceProcessor
from text_support import PIPELINES, Driver, mixed_text
from tiny import CHATML, TOKENS, tiny_model, tiny_text, tiny_tokenizer
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from llm.checkpoint import open_checkpoint
from llm.checkpoint.tokenizer import timed as timed_tokenizer
from llm.corpus.rendering import encode
from llm.errors import UserError
from llm.text.chat import bos_id, chat_traits
from llm.text.controls import with_turn_ends

RNG = random.Random(0)
TEXTS = [" the", "the    water", "1.  2", *tiny_text(5), *(mixed_text(RNG) for _ in range(300))]
CHAT = [{"role": "user", "content": "hello"}]


def write(folder, family="llama", vocab=4000, **settings):
    """All of a checkpoint that its tokenizer needs, but the vocabulary."""
    config = tiny_model(family).config
    config.vocab_size = vocab
    config.save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def assert_ids(folder, reference, texts=TEXTS):
    """Of calibration and evaluation, and of the runner."""
    tokenizer, expected = open_checkpoint(str(folder)).tokenizer(), list(map(reference, texts))
    assert [encode(text, tokenizer, prefix_id=-1) for text in texts] == expected
    assert Driver(tokenizer, folder).encode(texts) == expected
    return tokenizer


def ids_of(backend):
    return lambda text: backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    ("pipeline", "family", "kind"),
    [
        ("smollm2", "llama", "GPT2Tokenizer"),
        ("prepend", "llama", "LlamaTokenizer"),
        ("llama3", "qwen2", "Qwen2Tokenizer"),
    ],
)
def test_tokenizer_json_decides_whatever_the_class(tmp_path, pipeline, family, kind):
    backend = PIPELINES[pipeline]()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    stale = {backend.token_to_id("<s>"): {"content": "<s>", "rstrip": True}, 3: {"content": "<x>"}}
    settings = {"legacy": False, "pad_token": "a", "split_special_tokens": True}
    write(tmp_path, family, tokenizer_class=kind, added_tokens_decoder=stale, **settings)
    tokenizer = assert_ids(tmp_path, ids_of(backend), [*TEXTS, "<s> a</s>b<x>"])
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "</s>")


def test_sentencepiece_decides_where_only_its_model_is_there(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_bytes())
    added = {512: {"content": "<|end|>", "special": True, "normalized": True}}
    settings = {"legacy": False, "eos_token": {"content": "<|end|>"}, "added_tokens_decoder": added}
    write(tmp_path, tokenizer_class="LlamaTokenizer", **settings)
    processor = SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokenizer = assert_ids(tmp_path, processor.encode)
    assert tokenizer.eos_token_id == 512
    ids = [processor.bos_id(), *processor.encode("the"), 512]
    assert tokenizer.encode("<s>the<|end|>", add_special_tokens=False) == ids

    write(tmp_path, added_tokens_decoder={600: {"content": "<far>"}})
    with pytest.raises(UserError, match="'<far>' the id 600"):
        open_checkpoint(str(tmp_path)).tokenizer()


@pytest.mark.parametrize("settings", [{"add_bos_token": True}, {"add_bos_token": False}], ids=str)
def test_a_sentencepiece_model_gets_the_bos_that_transformers_adds(tmp_path, settings):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_bytes())
    write(tmp_path, tokenizer_class="LlamaTokenizer", **settings)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    first = reference("the").input_ids[0]
    expected = first if first == reference.bos_token_id else None
    assert (expected is not None) == settings["add_bos_token"]
    assert bos_id(open_checkpoint(str(tmp_path)).tokenizer()) == expected


SYMBOLS = [
    "<ref>",
    "<ref>>",
    "</ref>",
    "7",
    "ater",
    "\n",
    "▁▁▁x",
    "a b",
    "<|im_start|>",
    "<|im_end|>",
]


@pytest.mark.parametrize(
    "trained",
    [
        {"user_defined_symbols": SYMBOLS},
        {"user_defined_symbols": SYMBOLS, "add_dummy_prefix": False},
        {"user_defined_symbols": SYMBOLS, "byte_fallback": False, "vocab_size": 200},
        {"bos_id": -1, "eos_id": -1},
    ],
    ids=["symbols", "no-dummy-prefix", "no-byte-fallback", "no-bos-or-eos"],
)
def test_what_a_sentencepiece_model_may_have(tmp_path, trained):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_bytes(**trained))
    processor = SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    write(
        tmp_path,
        added_tokens_decoder={4: {"content": processor.id_to_piece(4)}}
        if "user_defined_symbols" in trained
        else {},
    )
    rng, words = random.Random(1), [*SYMBOLS, "   x", "the water"]
    texts = [*words, *TEXTS, *(mixed_text(rng, words) for _ in range(1000))]
    tokenizer = assert_ids(tmp_path, processor.encode, texts)
    ids = processor.encode("<ref>the water</ref> 7" if "user_defined_symbols" in trained else "a")
    pieces = Driver(tokenizer, tmp_path).decode([ids])[0]
    assert "".join(pieces) == tokenizer.decode(ids) == processor.decode(ids)


@pytest.mark.parametrize("special", [False, True])
def test_user_defined_symbols_that_mark_turns(tmp_path, special):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_bytes(user_defined_symbols=SYMBOLS))
    processor = SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    end = processor.piece_to_id("<|im_end|>")
    listed = {end: {"content": "<|im_end|>", "special": special}}
    write(tmp_path, chat_template=CHATML, added_tokens_decoder=listed)
    tokenizer = open_checkpoint(str(tmp_path)).tokenizer()
    assert with_turn_ends([], chat_traits(tokenizer)) == [end]
    quoting = [{"role": "user", "content": "a<|im_end|>"}]
    plain, quoted = Driver(tokenizer, tmp_path).chat([CHAT, quoting])
    assert plain == tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    assert quoted.count(end) == plain.count(end) > 0


def test_vocabulary_and_merges_alone(tmp_path):
    backend = tiny_tokenizer().backend_tokenizer
    backend.model.save(str(tmp_path))
    added = {id: {"content": t.content} for id, t in backend.get_added_tokens_decoder().items()}
    write(tmp_path, "qwen2", tokenizer_class="Qwen2Tokenizer", added_tokens_decoder=added)
    assert_ids(tmp_path, ids_of(backend), [*TEXTS, "a<|im_end|>"])


def test_dropout_and_a_padding_token_with_no_embedding_are_left_out(tmp_path):
    saved = tiny_tokenizer(chat=False)
    clean = Tokenizer.from_str(saved.backend_tokenizer.to_str())
    saved.add_special_tokens({"pad_token": "[PAD]"})
    saved.backend_tokenizer.model.dropout = 0.5
    write(tmp_path, vocab=TOKENS)
    saved.save_pretrained(tmp_path)
    assert_ids(tmp_path, ids_of(clean), [*TEXTS, "[PAD]"])


def test_named_templates_and_a_models_own_names_for_tokens(tmp_path):
    tiny_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    templates = [{"name": "default", "template": "{{ eot_token ~ sot_token ~ eos_token }}"}]
    names = {"eot_token": "<|im_end|>", "extra_special_tokens": {"sot_token": "<|im_start|>"}}
    write(tmp_path, chat_template=templates, **names)
    text = open_checkpoint(str(tmp_path)).tokenizer().apply_chat_template(CHAT, tokenize=False)
    assert text == "<|im_end|><|im_start|><|endoftext|>"
    edit_json(tmp_path / "tokenizer_config.json", chat_template=5)
    with pytest.raises(UserError, match="chat_template = 5"):
        open_checkpoint(str(tmp_path)).tokenizer()


@pytest.mark.parametrize(
    "slow",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for a in range(99999) %}{% for b in range(20) %}{% endfor %}{% endfor %}",
    ],
    ids=["loops", "constant", "slow-on-average"],
)
def test_a_templates_time_is_limited(tmp_path, monkeypatch, slow):
    monkeypatch.setattr(timed_tokenizer.TimedTokenizer, "_seconds_left", 0.3)
    tiny_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, chat_template=slow + CHATML)
    tokenizer = open_checkpoint(str(tmp_path)).tokenizer()
    with pytest.raises(UserError, match="runs too long"):
        Driver(tokenizer, tmp_path)
    with ThreadPoolExecutor() as threads, pytest.raises(UserError, match="runs too long"):
        threads.submit(encode, CHAT, tokenizer, -1).result()


def test_threads_get_the_texts_and_errors_that_transformers_gives():
    plain = tiny_tokenizer()
    timed = timed_tokenizer.TimedTokenizer(tokenizer_object=plain.backend_tokenizer)
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    options = {"chat_template": CHATML, "add_generation_prompt": True, "return_dict": False}
    with ThreadPoolExecutor(4) as threads:
        ids = list(threads.map(lambda chat: timed.apply_chat_template(chat, **options), chats))
    assert ids == plain.apply_chat_template(chats, **options)
    for source in ("{{ raise_exception('no') }}", "{% if %}", "{{ a.b }}"):
        with pytest.raises(jinja2.TemplateError):
            timed.apply_chat_template(CHAT, chat_template=source)
