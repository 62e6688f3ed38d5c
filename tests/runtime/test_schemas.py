"""Constrained decoding, against `jsonschema`. runner_cpp/tests has the limits and the fuzzing."""

import json
import random
import re

import pytest
from jsonschema import Draft202012Validator
from schema_support import (
    AWKWARD,
    CASES,
    HERMES,
    INTEGER,
    LLAMA,
    NULL,
    STRING,
    Driver,
    array,
    closed,
    ref,
)
from text_support import mixed_text, split_pattern, wrap
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

DOCUMENTS = [document for _, *documents in CASES for document in documents]
THINK = ["<think>", "</think>"]
MARKERS = [*THINK, *HERMES[:2]]
TOOLS = {"get": closed(a=INTEGER), "get_text": closed("s", s=STRING), "ping": None}
BYTE_LETTERS = bytes_to_unicode()
LETTER_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}


def spellings(document):
    yield json.dumps(document, ensure_ascii=False)
    yield json.dumps(document, separators=(",", ":"))
    yield "\n" + json.dumps(document, indent=4, sort_keys=True, ensure_ascii=False) + "\n"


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


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    kinds = ["added", "control", "text"]
    return {kind: Driver(train_tokenizer(kind), tmp_path_factory.mktemp(kind)) for kind in kinds}


@pytest.fixture
def driver(drivers):
    return drivers["added"]


def bytewise(driver, data):
    return driver.tokenizer.convert_tokens_to_ids([BYTE_LETTERS[byte] for byte in data])


def allows(driver, cases):
    """For each pair of rules and ids, whether the masks let them through, and then the stop id."""
    answers = driver.ask({**rules, "follow": ids} for rules, ids in cases)
    return [answer["allowed"] > len(ids) for answer, (_, ids) in zip(answers, cases, strict=True)]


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


def test_every_reply_of_a_random_model_fits(driver):
    schemas = [schema for schema, *_ in CASES for _ in range(20)]
    replies = sample(driver, [{"schema": schema} for schema in schemas])
    assert len(CASES) >= 50 and len(set(replies)) > 800
    for schema, reply in zip(schemas, replies, strict=True):
        Draft202012Validator(schema).validate(strict_json(reply.decode()))


def test_no_valid_document_is_masked_out(driver):
    cases = []
    for schema, *documents in CASES:
        for document in documents:
            Draft202012Validator(schema).validate(document)
            for text in spellings(document):
                cuts = driver.encode(text), bytewise(driver, text.encode())
                cases += [({"schema": schema}, ids) for ids in cuts]
    masked = [case for case, passed in zip(cases, allows(driver, cases), strict=True) if not passed]
    assert masked == []


def test_masks_agree_with_jsonschema_on_the_documents_of_other_schemas(driver):
    near_misses = ["abc", 2.5, [1], ["a"], {"a": 1, "b": "y"}, {"a": None, "c": 1}, {"city": ""}]
    texts = sorted({json.dumps(document) for document in DOCUMENTS + near_misses})
    encoded = [driver.encode(text) for text in texts]
    pairs = [(schema, text) for schema, *_ in CASES for text in texts]
    passed = allows(driver, [({"schema": schema}, ids) for schema, *_ in CASES for ids in encoded])
    for (schema, text), allowed in zip(pairs, passed, strict=True):
        # jsonschema takes 1e+300 as an integer. We write those without an exponent.
        if "e+" not in text or allowed:
            assert allowed == Draft202012Validator(schema).is_valid(json.loads(text)), (
                schema,
                text,
            )


def test_syntax_is_strict(driver):
    good = [b"-0", b"1E+2", b"0.0e-0", b'"\\u00E9\\/\\uD83D\\ude00"', b'"\xed\x9f\xbf\xee\x80\x80"']
    good += [b'{ "a" :\t1 ,\r\n"A" : [ ] }']
    bad = [b"", b"01", b"1.", b".5", b"-", b"+1", b"1e", b"1e999", b"NaN", b"tru", b"nulll", b"1 2"]
    bad += [
        b"[1,]",
        b"[,1]",
        b"[1}",
        b"{]",
        b'{"a"}',
        b'{"a":}',
        b'{"a":1,}',
        b"{a:1}",
        b"1,",
        b"]",
    ]
    bad += [b'{"a":1,"\\u0061":2}', b'"\n"', b'"\\x41"', b'"\\u12g4"', b'"\\ud800"', b'"\\udc00"']
    bad += [b'"\\ud800\\u0041"', b'"\xc0\x80"', b'"\xe0\x9f\xbf"', b'"\xed\xa0\x80"', b'"\x80"']
    bad += [b'"\xf4\x90\x80\x80"', b'"\xf0\x8f\xbf\xbf"', b'"\xc3"', b'"\xc3a"', b'"a']
    cases = [({"schema": True}, bytewise(driver, text)) for text in good + bad]
    assert [
        t for t, passed in zip(good + bad, allows(driver, cases), strict=True) if passed
    ] == good


REFUSED = [
    (
        closed(id={**STRING, "pattern": "a"}),
        "#/properties/id has the unsupported keyword 'pattern'",
    ),
    ({"anyOf": [NULL, {"minimum": 0}]}, "#/anyOf/1 has the unsupported keyword 'minimum'"),
    ({**ref("a"), "format": "date", "$defs": {"a": STRING}}, "keyword 'format'"),
    ({"oneOf": [NULL]}, "keyword 'oneOf'"),
    (array({"$id": "other"}), "keyword '$id'"),
    (array([STRING]), "#/items is not a schema"),
    ({"type": "text"}, 'the unknown type "text"'),
    ({"maxLength": -1}, "#/maxLength is -1"),
    ({"required": "a"}, "'required' is not a list"),
    (ref("missing"), "'#/$defs/missing', which is not in the schema"),
    ({"$ref": "other.json"}, "not in the schema"),
    ({"anyOf": [{"$ref": "#"}, NULL]}, "refers to itself"),
    (False, "no value fits"),
    ({"enum": []}, "no value fits"),
    ({**STRING, "const": 1}, "no value fits"),
    ({"const": 2**60, "enum": [2**60 + 1]}, "no value fits"),
    (array(NULL, minItems=2, maxItems=1), "no value fits"),
    ({**closed(), "required": ["a"]}, "no value fits"),
    (closed(a={"$ref": "#"}), "no value fits"),
]


def test_what_cannot_be_enforced_is_refused_by_name(driver):
    tools = {"format": HERMES, "choice": "auto"}
    cases = [({"schema": schema}, words) for schema, words in REFUSED]
    cases += [({**tools, "tools": {"f": STRING}}, "the tool 'f' is refused: no value fits")]
    cases += [({**tools, "tools": TOOLS, "choice": "other"}, "names 'other'")]
    *answers, last = driver.ask([*({**r, "follow": []} for r, _ in cases), {"follow": []}])
    for answer, (_, words) in zip(answers, cases, strict=True):
        assert words in answer
    assert last["allowed"] == 1


def call(name, arguments, form=HERMES):
    text = json.dumps({"name": name, form[2]: arguments})
    return f"{form[0]}\n{text}\n{form[1]}" if form[0] else text


def reply_cases():
    """Rules, then the replies that they allow, then those that they do not."""
    get, ping, wrong = call("get", {"a": 1}), call("ping", {}), call("get", {"a": "1"})
    thought = "<think>\nA <tool_call> {?\n</think>\n\n"
    hermes = {"tools": TOOLS, "format": HERMES, "thinking": THINK}
    good = ["", "Hi {", "<t <tool_cal", get, f"So <{get}\n{ping}", thought + get, "<think>"]
    bad = [wrong, "Hi " + wrong, thought + wrong, call("other", {}), call("ping", {"a": 1})]
    yield {**hermes, "choice": "auto"}, good, [*bad, get[:-12], get + "Done."]
    yield {**hermes, "choice": "none"}, ["Hi", thought], [get]
    yield {**hermes, "choice": "required"}, [get + ping, thought + get], ["", "Hi" + get, "<think>"]
    yield {**hermes, "choice": "required", "single": True}, [ping], [get + ping]
    yield {**hermes, "choice": "get"}, [get], [ping, get + get]
    yield {**hermes, "choice": "auto", "schema": INTEGER}, ["1", thought + get], ["Hi", "1" + get]

    rules = {"thinking": THINK, "schema": "json_object"}
    yield rules, ["{}", thought + "{}"], ["[]", thought, thought + "Hi", thought * 2 + "{}"]
    yield {**rules, "starts_in_thinking": True}, ["a<</</think>{}"], ["{}", "a</think>[1]"]
    yield {"schema": STRING}, ['"a"'], [thought + '"a"', '"<|python_tag|>"', '<|python_tag|>"a"']

    llama = {"tools": TOOLS, "format": LLAMA}
    get, wrong = call("get", {"a": 1}, LLAMA), call("get", {}, LLAMA)
    good = ["Hi " + wrong, "[1]", get, "<|python_tag|>" + get]
    yield {**llama, "choice": "auto"}, good, [wrong, "<|python_tag|> " + wrong, get + get]
    yield {**llama, "choice": "required"}, [get], ["Hi", '{"parameters": {}, "name": "ping"}']
    yield {**llama, "choice": "auto", "schema": closed(b=NULL)}, [get, '{"b": null}'], [wrong, "{}"]


@pytest.mark.parametrize("markers", ["added", "control", "text"])
def test_thinking_and_tool_choice(drivers, markers):
    driver = drivers[markers]
    for rules, good, bad in reply_cases():
        texts = good + bad
        cases = [(rules, driver.encode(text, controls=True)) for text in texts]
        assert [t for t, ok in zip(texts, allows(driver, cases), strict=True) if ok] == good, rules
    quoting = driver.encode(call("get_text", {"s": AWKWARD}))
    assert allows(driver, [({"tools": TOOLS, "format": HERMES, "choice": "auto"}, quoting)])[0]


@pytest.mark.parametrize("markers", ["added", "control", "text"])
def test_every_call_of_a_random_model_fits(drivers, markers):
    rules = {"tools": TOOLS, "format": HERMES, "thinking": THINK, "starts_in_thinking": True}
    requests = [{**rules, "choice": choice} for choice in ["required"] * 15 + ["auto"] * 25]
    names = set()
    for request, reply in zip(requests, sample(drivers[markers], requests), strict=True):
        text = reply.replace(b"<|python_tag|>", b"").decode(errors="replace")
        before, mark, text = text.partition("</think>")[2].partition("<tool_call>")
        assert request["choice"] == "auto" or (mark and not before.strip())
        while mark:
            found, end = json.JSONDecoder().raw_decode(text := text.lstrip())
            assert list(found) == ["name", "arguments"]
            Draft202012Validator(TOOLS[found["name"]] or closed()).validate(found["arguments"])
            names.add(found["name"])
            between, mark, text = text[end:].partition("<tool_call>")
            assert between.strip() == "</tool_call>"
    assert names == set(TOOLS)


@pytest.mark.parametrize("markers", ["added", "control"])
def test_the_fixed_parts_of_a_call_are_guessed(drivers, markers):
    driver = drivers[markers]
    ids = driver.encode(call("get", {"a": 1}), controls=True)
    (answer,) = driver.ask([{"tools": TOOLS, "format": HERMES, "choice": "get", "follow": ids}])
    assert answer["held"] >= 0.6 * len(ids)
