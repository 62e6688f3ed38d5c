"""Constrained decoding, against `jsonschema`. runner_cpp/tests has the limits and the fuzzing."""

import json

import pytest
from jsonschema import Draft202012Validator
from schema_support import (
    CASES,
    DOCUMENTS,
    HERMES,
    NULL,
    STRING,
    TOOLS,
    Driver,
    allows,
    array,
    bytewise,
    closed,
    ref,
    sample,
    spellings,
    strict_json,
    train_tokenizer,
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(train_tokenizer("added"), tmp_path_factory.mktemp("driver"))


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
