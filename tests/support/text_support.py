"""What the text tests share: awkward strings, small trained tokenizers, and the C++ driver."""

import json
import os
import random
import string
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from paths import ROOT
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from llm.checkpoint.store import locate
from llm.checkpoint.tokenizer.loading import load_tokenizer
from llm.text.chat import chat_format, chat_traits
from llm.text.chat_check import runner_ids
from llm.text.chat_template import Chat
from llm.text.tokenizer import pack_tokenizer

BUILD = Path(os.environ.get("LLM_BUILD_DIR", ROOT / "build"))
REAL_TOKENIZERS = [path for path in os.environ.get("LLM_TEST_TOKENIZERS", "").split(":") if path]

MARKS = [
    f"<{end}{name}>"
    for name in ("think", "tool_call", "tool_response", "tools")
    for end in ("", "/")
]
FRAGMENTS = [
    *["the", " quick", " brown", "Fox", " jumps", "OVER", " lazy", " dog", "aaaa", "ab", "abab"],
    *["'s", "'T", "'re", "'Ve", "'m", "'LL", "'d", "'ſ", "'", "’s", "'l", "'r", "'K", "'ß", "'ﬆ"],
    *["0", "7", "42", "1234567", "3.14", "²", "½", "Ⅷ", "٣٤", "１２", "〇"],
    *[" ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\v", "\f", "\x85", "\xa0", "\u3000"],
    *["\u2028", "\u200b", "\u200d", "\u180e", "\ufeff", "\x1c", "\0", "\x7f", "\ufffd", "▁", "▁▁"],
    *[".", ",", "!?", "...", "->", "();", "_", "==", "<", ">", "|", "%", "<0x41>", "Ġ", "\\"],
    *["é", "e\u0301", "\u0301", "\u0323", "\u0307", "\u0338", "\u0344", "Å", "ḍ\u0307", "ǖ", "क़"],
    *["한국어", "가", "\u1100", "\u1161", "\u11a7", "\u11a8", "\u0b47", "\u0b3e", "\u0f73", "豈"],
    *["你好", "世界", "。", "こんにちは", "か\u3099", "Привет", "مرحبا", "नमस्ते", "ไทย", "Ωμέγα"],
    *["😀", "👨‍👩‍👧", "🇩🇪", "❤️", "𝒜", "\U0010ffff"],
]
RANGES = [(0, 0x80), (0x80, 0x370), (0x300, 0x370), (0x370, 0x3400), (0x1100, 0x1200)]
RANGES += [(0x3400, 0xD800), (0xE000, 0x10000), (0x10000, 0x20000), (0x20000, 0x110000)]


def mixed_text(rng, extra=(), most=14):
    """Words, numbers, spaces, marks, random characters, and whole or cut `extra` strings."""
    parts = []
    for _ in range(rng.randint(0, most)):
        draw = rng.random()
        if draw < 0.15:
            parts.append(chr(rng.randrange(*rng.choice(RANGES))))
        elif draw < 0.3 and extra:
            text = rng.choice(extra)
            parts.append(text if draw < 0.27 else text[: rng.randrange(len(text))])
        else:
            parts.append(rng.choice(FRAGMENTS) * rng.choice([1, 1, 1, 1, 2, 5]))
    return "".join(parts)


def split_pattern(numbers):
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{numbers}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def tekken_split():
    pattern = (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def byte_level(*before, regex=True, prefix=False, normalizer=None, lacks=0, **model):
    """Trained on unsplit text, so that its merges cross words and a missing split shows."""
    backend = Tokenizer(models.BPE(**model))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = [] if lacks else pre_tokenizers.ByteLevel.alphabet()
    backend = train(backend, initial_alphabet=alphabet, limit_alphabet=256 - lacks)
    last = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=regex)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*before, last])
    return backend


def sentencepiece(scheme=None, split=False, byte_tokens=256, **model):
    """With no Metaspace `scheme`, it has the normalizers that transformers 4 wrote."""
    backend = Tokenizer(models.BPE(**{"unk_token": "<unk>", "fuse_unk": True, **model}))
    if scheme:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), *[decoders.ByteFallback()] * (byte_tokens > 0)]
    steps.append(decoders.Fuse())
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * (scheme != "never"))

    spec = json.loads(train(backend, special_tokens=["<unk>"], limit_alphabet=120).to_str())
    vocab = spec["model"]["vocab"]
    for byte in range(byte_tokens):
        vocab.setdefault(f"<0x{byte:02X}>", len(vocab))
    spec["model"]["byte_fallback"] = byte_tokens > 0
    if split:
        spec["pre_tokenizer"]["split"] = True
    return Tokenizer.from_str(json.dumps(spec))


def train(backend, limit_alphabet, **options):
    """Trains, then merges each token from all its cuts, as tokenizers converted to BPE do.

    That makes merges whose rank is lower than that of their parts. One token loses its
    merges, so that only `ignore_merges` can reach it.
    """
    rng = random.Random(0)
    corpus = ["".join(rng.choices(FRAGMENTS, k=12)) for _ in range(600)] + [string.printable]
    trainer = trainers.BpeTrainer(vocab_size=2000, show_progress=False, **options)
    backend.train_from_iterator(corpus, trainer)

    spec = json.loads(backend.to_str())
    tokens = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
    lacking = set([t for t in tokens if len(t) == 1][limit_alphabet:]) - {"▁", "Ġ"}
    vocab = {t: i for i, t in enumerate(t for t in tokens if lacking.isdisjoint(t))}
    cuts = [[t[:i], t[i:]] for t in vocab if t not in ("Fox", "<unk>") for i in range(1, len(t))]
    spec["model"].update(vocab=vocab, merges=[c for c in cuts if c[0] in vocab and c[1] in vocab])
    return Tokenizer.from_str(json.dumps(spec))


PIPELINES = {
    "gpt2": byte_level,
    "smollm2": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), lacks=100),
    "digit-runs": lambda: byte_level(pre_tokenizers.Digits(), prefix=True),
    "qwen": lambda: byte_level(split_pattern(r"\p{N}"), regex=False, normalizer=normalizers.NFC()),
    "llama3": lambda: byte_level(split_pattern(r"\p{N}{1,3}"), regex=False, ignore_merges=True),
    "tekken": lambda: byte_level(tekken_split(), regex=False, ignore_merges=True),
    "prepend": sentencepiece,
    "metaspace-first": lambda: sentencepiece("first"),
    "metaspace-always": lambda: sentencepiece("always", split=True),
    "metaspace-never": lambda: sentencepiece("never"),
    "some-byte-tokens": lambda: sentencepiece("first", byte_tokens=0xE0),
    "unfused-unknowns": lambda: sentencepiece("always", byte_tokens=0, fuse_unk=False),
}


def real_tokenizer(source):
    """As export loads it, and its tokenizer.json as `tokenizers` does. A file stands for both."""
    if source.endswith(".json"):
        return wrap(Tokenizer.from_file(source)), wrap(Tokenizer.from_file(source))
    store, _ = locate(source)
    any_model = SimpleNamespace(vocab=1 << 20)
    reference = Tokenizer.from_file(str(store.path("tokenizer.json")))
    return load_tokenizer(store, any_model), wrap(reference)


def wrap(backend, **options):
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


class MarksAsText:
    """Gives the ids of a chat in which `transformers` sees no mark that a user or a tool wrote.

    The template gets those marks in disguise. The text is then encoded by a copy of the tokenizer
    whose mark tokens have other names, which only the real marks are given.
    """

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        added = tokenizer.get_added_vocab()
        self.marks = {added[mark]: mark for mark in MARKS if mark in added}
        spec = tokenizer.backend_tokenizer.to_str()
        for mark in self.marks.values():
            spec = spec.replace(f'"{mark}"', f'"<renamed{mark}"')
        self.renamed = Tokenizer.from_str(spec)

    def disguise(self, chat):
        def disguised(value):
            text = json.dumps(value)
            for mark in MARKS:
                text = text.replace(mark, mark[:-1] + "›")
            return json.loads(text)

        messages = [disguised(m) if m["role"] in ("user", "tool") else m for m in chat.messages]
        return replace(chat, messages=messages, tools=disguised(chat.tools))

    def encode(self, text):
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        for id, (start, _) in reversed([*zip(found.input_ids, found.offset_mapping, strict=True)]):
            if id in self.marks:
                at = text.index(self.marks[id], start)
                text = f"{text[:at]}<renamed{text[at:]}"
        for mark in MARKS:
            text = text.replace(mark[:-1] + "›", mark)
        return self.renamed.encode(text, add_special_tokens=False).ids


class Driver:
    """The C++ tokenizer and chat format, on what export makes of a Hugging Face tokenizer."""

    def __init__(self, tokenizer, folder):
        binary = BUILD / "bin" / "qnn_llama_text_driver"
        assert binary.exists(), f"{binary} is missing: run `make test`"
        self.command = [binary, folder / "tables.bin"]
        self.command[1].write_bytes(pack_tokenizer(tokenizer))
        if traits := chat_traits(tokenizer):
            self.format = chat_format(traits, self.command[1].read_bytes())

    def ask(self, requests):
        """An answer for each request; that of a refused one is the error's message."""
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        done = subprocess.run(
            self.command, input=lines.encode(), stdout=subprocess.PIPE, check=True
        )
        return [json.loads(line.decode()) for line in done.stdout.splitlines()]

    def encode(self, texts, controls=True):
        raw = (text if isinstance(text, bytes) else text.encode() for text in texts)
        return self.ask({"encode": text.hex(), "controls": controls} for text in raw)

    def offsets(self, texts):
        return self.ask({"offsets": text.encode().hex()} for text in texts)

    def decode(self, sequences, continuation=False):
        """For each sequence, the piece of each id and that of the final flush."""
        return self.ask({"decode": ids, "continuation": continuation} for ids in sequences)

    def chat(self, conversations, prompt=True, thinking=None):
        return self.chats([Chat(messages, None, prompt, thinking) for messages in conversations])

    def chats(self, chats, now=None):
        return runner_ids(self.format, self.command[1].read_bytes(), chats, now or time.time())


def real_templates(source):
    """The tokenizer's own, and with the first tokenizer those in the folder LLM_TEST_TEMPLATES."""
    folder = os.environ.get("LLM_TEST_TEMPLATES") if source == REAL_TOKENIZERS[0] else None
    exported, tokenizer = real_tokenizer(source)
    tokenizer.bos_token, tokenizer.eos_token = exported.bos_token, exported.eos_token
    templates = {"own": exported.chat_template}
    templates |= {p.name: p.read_text() for p in sorted(Path(folder).iterdir())} if folder else {}
    return tokenizer, templates
