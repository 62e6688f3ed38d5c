"""Schemas with documents that fit them, and the C++ driver of constraints."""

import json
import random
import re
import subprocess
from enum import Enum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from text_support import BUILD, mixed_text, split_pattern, wrap
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from llm.text.tokenizer import pack_tokenizer

HERMES = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "arguments_key": "arguments",
    "parallel": True,
}
LLAMA = {"open": "", "close": "", "arguments_key": "parameters", "parallel": False}
TAGS = HERMES | {"syntax": "tags"}
STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
AWKWARD = 'a "b" \\ / \n\t\x00\x7f é 한 😀 \U0010ffff </tool_call> <|end|>'


def closed(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    rules = {"properties": properties, "required": required, "additionalProperties": False}
    return {"type": "object", **rules}


def array(items, **bounds):
    return {"type": "array", "items": items, **bounds}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


class Unit(Enum):
    CELSIUS = "celsius"
    FAHRENHEIT = "fahrenheit"


class Weather(BaseModel):
    """The weather in a city."""

    city: str = Field(description="Its name", min_length=1, max_length=20, examples=["Oslo"])
    unit: Unit = Field(Unit.CELSIUS, description="Of temperatures")
    days: int | None = None


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: Literal["leaf", "group"]
    size: tuple[int, float]
    tags: dict[str, bool] = {}
    parts: list["Part"] = []


class Disc(BaseModel):
    kind: Literal["disc"] = "disc"
    radius: float = Field(1, gt=0, lt=1e6)


class Box(BaseModel):
    kind: Literal["box"] = "box"
    sides: int = Field(4, ge=3, le=30)


class Drawing(BaseModel):
    shapes: list[Annotated[Disc | Box, Field(discriminator="kind")]]
    units: set[Unit] = set()
    labels: set[str] = set()
    scales: dict[Unit, int] = {}


LEAF = {"kind": "leaf", "size": [1, 2.5]}
TERM = [closed(left=ref("term"), op={"const": op}) for op in "+*"]
ODD_REFS = {"a/b": NULL, "c~d": BOOLEAN, "e f": {"const": 3}}

# Each is a schema, and then documents that fit it.
CASES = [
    (True, None, [[{"a": [1]}]], AWKWARD),
    ({}, {"": {"": 0}}, -0.5),
    (NULL, None),
    (BOOLEAN, True, False),
    (INTEGER, 0, -7, 10**30),
    (NUMBER, 12, 0.001, -1.5e-300, 6.02e23, 1e300),
    (STRING, "", AWKWARD, "the quick brown Fox" * 20),
    ({"type": ["string", "null"]}, None, "null"),
    ({"type": ["integer", "array", "boolean"]}, 1, [], True),
    ({**STRING, "maxLength": 0}, ""),
    ({**STRING, "minLength": 3, "maxLength": 3}, "abc", "😀\n한", 'é\\"'),
    ({**STRING, "minLength": 5}, "hello", AWKWARD),
    ({**STRING, "maxLength": 150}, "a" * 150, "😀" * 150),
    ({"maxLength": 2, "maxItems": 1}, "ab", [1], 1234, {"abc": 1, "d": 2}),
    ({"enum": ["red", "green", "greenish", ""]}, "red", "green", "greenish", ""),
    ({"enum": ["é", "è", "😀", "😁", "한", 'a"\n/\\']}, "è", "😀", "😁", "한", 'a"\n/\\'),
    ({"enum": [1, 12, 1.5, -1, None, True, "1"]}, 1, 12, 1.5, -1, None, True, "1"),
    ({"enum": [[], [1, [2]], {"a": {"b": 1}, "c": 0}]}, [], [1, [2]], {"a": {"b": 1}, "c": 0}),
    ({"enum": [f"item {n}" for n in range(300)]}, "item 0", "item 29", "item 299"),
    ({**STRING, "enum": ["a", "abc", 1, None], "minLength": 2}, "abc"),
    ({**INTEGER, "enum": [2.0, 2.5, "2", True]}, 2),
    ({"const": AWKWARD}, AWKWARD),
    ({"const": None}, None),
    ({"const": {"a": [1]}, "enum": [{"a": [1]}, {"a": [True]}, {"a": [1], "b": 0}]}, {"a": [1]}),
    ({"type": "array"}, [], [1, "a", [None], {}]),
    (array(INTEGER, minItems=2, maxItems=4), [1, 2], [1, 2, 3, 4]),
    (array(False), []),
    (array(STRING, maxItems=0), []),
    (array(array(NUMBER, minItems=1), maxItems=3), [[1.5], [2, 3]], []),
    ({**array(NULL, minItems=1), "prefixItems": [STRING, INTEGER]}, ["a"], ["a", 1, None, None]),
    ({"type": "object"}, {}, {"a": 1, "ab": {"a": []}, AWKWARD: None}),
    (closed(), {}),
    (closed(a=INTEGER, ab=STRING, abc=NULL), {"a": 1, "ab": "", "abc": None}),
    (closed("ab", a=BOOLEAN, b=NUMBER, c=STRING), {"c": ""}, {"a": False, "b": 1.5, "c": ""}),
    (closed(**{"": NULL, "größe": INTEGER, '"😀"': NULL}), {"": None, "größe": 1, '"😀"': None}),
    (closed("a", a=False, b=NULL), {"b": None}),
    ({"type": "object", "additionalProperties": INTEGER}, {"a": 1, "b": 2}),
    ({"properties": {"a": STRING, "b": False}, "additionalProperties": NULL}, {"a": "", "c": None}),
    ({"type": "object", "required": ["id"], "additionalProperties": NULL}, {"id": None, "i": None}),
    (closed(type=STRING, enum=INTEGER, pattern=NULL), {"type": "", "enum": 1, "pattern": None}),
    ({"anyOf": [{**STRING, "maxLength": 2}, {"const": "the dog"}, NULL]}, "ab", "the dog"),
    ({"anyOf": [{**STRING, "maxLength": 1}, {**STRING, "minLength": 4}]}, "a", "abcd"),
    ({"anyOf": [array(INTEGER), array(STRING, minItems=2)]}, [], [1], ["a", "b"]),
    ({"anyOf": [INTEGER, {"const": 1.5}, {**STRING, "minLength": 2, "maxLength": 1}]}, 1, 1.5),
    (
        {"anyOf": [closed(a=INTEGER, b={"const": "x"}), closed(a=STRING, b={"const": "y"})]},
        {"a": 1, "b": "x"},
        {"a": "", "b": "y"},
    ),
    (
        {**closed("ab", a=NULL, b=NULL), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"a": None},
        {"b": None},
    ),
    ({"allOf": [closed("a", a=NUMBER), {"properties": {"a": INTEGER, "b": NULL}}]}, {}, {"a": 1}),
    ({**ref("s"), "maxLength": 3, "$defs": {"s": {**STRING, "minLength": 2}}}, "ab", "abc"),
    (
        array({"anyOf": [{"$ref": f"#/definitions/{key}"} for key in ("a~1b", "c~0d", "e%20f")]})
        | {"definitions": ODD_REFS},
        [None, True, 3],
    ),
    (closed(next={"anyOf": [{"$ref": "#"}, NULL]}), {"next": {"next": {"next": None}}}),
    (array({"$ref": "#"}, maxItems=2), [[], [[], []]]),
    (closed("a", a=ref("endless")) | {"$defs": {"endless": closed(a=ref("endless"))}}, {}),
    (
        {**ref("term"), "$defs": {"term": {"anyOf": [*TERM, INTEGER]}}},
        {"left": {"left": {"left": 1, "op": "+"}, "op": "*"}, "op": "+"},
    ),
    ({**INTEGER, "minimum": -12, "exclusiveMaximum": 120, "multipleOf": 6}, -12, 0, 114),
    ({**NUMBER, "exclusiveMinimum": 0, "maximum": 2.5}, 2.5, 1, 1e-05),
    ({**STRING, "pattern": "[a-z]+ [a-z]+", "maxLength": 12}, "the dog", "é a b 😀"),
    ({"oneOf": [array(INTEGER), array(STRING), {"maxLength": 2, **STRING}]}, [1], ["a"], "ab"),
    (
        {**closed("ab", a=NULL, b=NULL), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"a": None},
        {"b": None},
    ),
    (
        {"type": "object", "patternProperties": {"^[ab]$": INTEGER}, "additionalProperties": False},
        {"b": 1, "a": 2},
    ),
    ({"type": "object", "propertyNames": {"maxLength": 2}}, {"é😀": 1, "": 2, "é": 3}),
    (array({"enum": [1, 12, "1", None]}, uniqueItems=True), [12, "1", 1, None]),
    (
        Drawing.model_json_schema(),
        {"shapes": [{"kind": "disc", "radius": 0.5}, {"kind": "box", "sides": 30}]},
        {"shapes": [], "units": ["celsius"], "labels": ["a", "ab"], "scales": {"celsius": 1}},
    ),
    (
        Weather.model_json_schema(),
        {"city": "Zürich"},
        {"city": "San Francisco", "unit": "fahrenheit", "days": 3},
        {"city": "Oslo", "days": None, "note": ["more"]},
    ),
    (
        Part.model_json_schema(),
        LEAF,
        {"kind": "group", "size": [0, 0], "tags": {"new": True}, "parts": [LEAF, LEAF]},
    ),
]


class Driver:
    """The C++ constraint on a Hugging Face tokenizer, whose `eos_token` is the stop id."""

    def __init__(self, tokenizer, folder):
        binary = BUILD / "bin" / "qnn_llama_schema_driver"
        assert binary.exists(), f"{binary} is missing: run `make test`"
        self.command = [binary, folder / "tables.bin", str(tokenizer.eos_token_id)]
        self.command[1].write_bytes(pack_tokenizer(tokenizer))
        self.tokenizer = tokenizer

    def ask(self, requests):
        """An answer for each request; that of a refused one is the error's message."""
        lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
        done = subprocess.run(self.command, input=lines, stdout=subprocess.PIPE, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    def encode(self, text, controls=False):
        backend = self.tokenizer.backend_tokenizer
        backend.encode_special_tokens = not controls
        return backend.encode(text, add_special_tokens=False).ids


DOCUMENTS = [document for _, *documents in CASES for document in documents]
THINK = ["<think>", "</think>"]
MARKERS = [*THINK, HERMES["open"], HERMES["close"]]
TOOLS = {"get": closed(a=INTEGER), "get_text": closed("s", s=STRING), "ping": None}
BYTE_LETTERS = bytes_to_unicode()
LETTER_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}


def spellings(document):
    yield json.dumps(document, ensure_ascii=False)
    yield json.dumps(document, separators=(",", ":"))
    yield "\n" + json.dumps(document, indent=4, ensure_ascii=False) + "\n"


def train_tokenizer(markers):
    """Like Qwen's: some tokens end a string and go on, cut a character, or cross a marker."""
    rng = random.Random(0)
    corpus = [text for document in DOCUMENTS for text in spellings(document)]
    corpus += [mixed_text(rng) for _ in range(400)]
    corpus += ['<tool_call>\n{"name": "get"}}\n</tool_call>a></think>\n\n>{"b>[a">x'] * 30
    backend = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split_pattern(r"\p{N}{1,3}"), byte_level])
    backend.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": byte_level.alphabet(), "show_progress": False}
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=1200, **options))
    assert {">[", '>{"', '",'} <= set(backend.get_vocab())
    backend.add_special_tokens(["<|end|>", "<|python_tag|>", *MARKERS * (markers == "control")])
    backend.add_tokens(MARKERS * (markers == "added"))
    return wrap(backend, eos_token="<|end|>")


def bytewise(driver, data):
    return driver.tokenizer.convert_tokens_to_ids([BYTE_LETTERS[byte] for byte in data])


def allows(driver, cases):
    """For each pair of rules and ids, whether the masks let them through, and then the stop id."""
    answers = driver.ask({**rules, "follow": ids} for rules, ids in cases)
    return [answer["allowed"] > len(ids) for answer, (_, ids) in zip(answers, cases, strict=True)]


def fit(driver, rules, texts):
    """For each of the JSON texts, whether it passes as a reply."""
    return allows(driver, [(rules, driver.encode(text)) for text in texts])


def unenforced(driver, requests):
    """For each request, the lines about what is not enforced, or the message that refuses it."""
    answers = driver.ask({**rules, "follow": []} for rules in requests)
    return [answer if isinstance(answer, str) else answer["unenforced"] for answer in answers]


def sample(driver, requests):
    """The bytes of a random model's replies. They must all end."""

    def with_phrases(rules):
        keys = sorted(set(re.findall(r'"\w+"', json.dumps(rules))))
        texts = [*keys, *MARKERS, *'""}}]],,{', "<|end|>", "<|python_tag|>"]
        return {**rules, "phrases": [driver.encode(text, controls=True) for text in texts]}

    replies = driver.ask(map(with_phrases, requests))
    assert all(isinstance(ids, list) for ids in replies)
    letters = ("".join(driver.tokenizer.convert_ids_to_tokens(ids)) for ids in replies)
    return [bytes(LETTER_BYTES[letter] for letter in text) for text in letters]


def strict_json(text):
    def no_duplicates(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    document = json.loads(text, object_pairs_hook=no_duplicates)
    json.dumps(document, ensure_ascii=False, allow_nan=False).encode()  # no lone surrogate
    return document
