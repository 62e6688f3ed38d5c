"""Constrained decoding, against `jsonschema`. runner_cpp/tests has the limits and the fuzzing."""

import json

import pytest
from jsonschema import Draft202012Validator
from schema_support import (
    CASES,
    DOCUMENTS,
    HERMES,
    INTEGER,
    LLAMA,
    NULL,
    NUMBER,
    STRING,
    TOOLS,
    Drawing,
    Driver,
    allows,
    array,
    bytewise,
    closed,
    fit,
    ref,
    sample,
    spellings,
    strict_json,
    train_tokenizer,
    unenforced,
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
            valid = Draft202012Validator(schema).is_valid(json.loads(text))
            assert allowed == valid, (schema, text)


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


def test_keys_come_in_the_order_of_the_schema(driver):
    base = {"properties": {"z": NULL, "y": NULL}}
    schema = {
        "allOf": [ref("base")],
        "required": ["v", "x"],
        "properties": {"x": NULL, "y": True},
        "anyOf": [{"properties": {"w": NULL, "z": NULL}}],
        "$defs": {"base": base},
    }
    good, bad = ["xyzwv", "xv", "xwvba"], ["vx", "yxv", "xzyv", "xwzv", "xav", "xvaa", "xvy"]
    texts = ["{" + ", ".join(f'"{key}": null' for key in keys) + "}" for keys in good + bad]
    assert fit(driver, {"schema": schema}, texts) == [True] * len(good) + [False] * len(bad)


OPEN = {"type": "object", "properties": {"a": NULL}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (OPEN, [{}, {"a": None}], [{"b": 1}, {"a": None, "b": 1}]),
        ({"type": "object"}, [{}], [{"b": 1}]),
        ({"required": ["b"]}, [{"b": 1}], [{"b": 1, "c": 1}]),
        ({**OPEN, "additionalProperties": True}, [{"b": 1}], []),
        ({**OPEN, "additionalProperties": INTEGER}, [{"b": 1}], [{"b": ""}]),
        ({**OPEN, "patternProperties": {"^x-": {}}}, [{"x-b": 1}], [{"b": 1}]),
        ({"allOf": [OPEN, {"properties": {"b": {}}}]}, [{"a": None, "b": 1}], [{"c": 1}]),
        (closed(o=OPEN), [{"o": {"a": None}}], [{"o": {"b": 1}}]),
        (closed(o={"type": "object", "properties": {}}), [{"o": {"b": {"c": 1}}}], []),
        (STRING, [{"b": 1}], [""]),
    ],
)
def test_a_tool_gets_the_arguments_that_it_declares(driver, schema, good, bad):
    rules = {"tools": {"f": schema}, "format": LLAMA, "choice": "required"}
    calls = [json.dumps({"name": "f", "parameters": arguments}) for arguments in good + bad]
    assert fit(driver, rules, calls) == [True] * len(good) + [False] * len(bad)


NAMED = {"$id": "/a/name.json", "$ref": "#/$defs/s", "$defs": {"s": STRING}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False},
            ["1.5", "2"],
            ["1"],
        ),
        ({"exclusiveMaximum": 1}, ["0.9999999999999999", "-1e300"], ["0.99999999999999999"]),
        ({"minimum": 0, "maximum": 100}, ["1e2", "1.5E-3"], ["150e-1", "-0", "1e3"]),
        ({**INTEGER, "multipleOf": 2.5}, ["-15"], ["12"]),
        ({**INTEGER, "format": "int32"}, ["2147483647"], ["2147483648"]),
        ({"items": [NULL], "additionalItems": INTEGER}, ["[null, 1]"], ["[1]", "[null, null]"]),
        ({"items": NULL, "additionalItems": False}, ["[null, null]"], ["[1]"]),
        ({"dependencies": {"a": ["b"], "b": OPEN}}, ['{"b": 1}'], ['{"a": null}']),
        ({**STRING, "enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"']),
        ({"properties": {"a": {"type": "int", "required": True}}}, ['{"a": 1}'], ["{}"]),
        ({"type": "dict", "properties": [], "required": None, "enum": None}, ["{}"], ["[]"]),
        ({"type": ["STRING", "float"]}, ['""', "1.5"], ["null"]),
        ({"type": "any", "x-order": 1, "example": 2, "uniqueItems": False}, ["[1, 1]"], []),
        ({**OPEN, "unevaluatedProperties": False}, ['{"a": null}'], ['{"b": 1}']),
        (
            {
                "$id": "https://example.com/b/c",
                "$ref": "../a/name.json",
                "$defs": {"name": NAMED, "s": NULL},
            },
            ['""'],
            ["null"],
        ),
        ({"$ref": "#s", "definitions": {"a": {"id": "#s", **STRING}}}, ['""'], ["null"]),
        ({"$ref": "#s", "$defs": {"a": {"$anchor": "s", **STRING}}}, ['""'], ["null"]),
        ({"items": {"$id": "item", **ref("s")}, "$defs": {"s": STRING}}, ['[""]'], ["[1]"]),
        (
            {
                "type": "object",
                "required": ["kind"],
                "allOf": [
                    {
                        "if": {"properties": {"kind": {"const": n}}},
                        "then": {"required": [f"size{n}"]},
                    }
                    for n in range(30)
                ],
            },
            ['{"kind": 7, "size7": 1}', '{"kind": 30}'],
            ['{"kind": 7, "size8": 1}'],
        ),
        (Drawing.model_json_schema(), [], ['{"shapes": [{"sides": 3}]}']),
        ({"oneOf": [{"const": n, "title": "A number"} for n in range(500)]}, ["499"], ["500"]),
        (
            {"oneOf": [closed(size=INTEGER, kind={"const": n}) for n in range(100)]},
            ['{"size": 1, "kind": 99}'],
            ['{"size": 1}'],
        ),
    ],
)
def test_other_drafts_and_loose_spellings_are_enforced(driver, schema, good, bad):
    passed = fit(driver, {"schema": schema, "strict": True}, good + bad)
    assert passed == [True] * len(good) + [False] * len(bad)


# Each is a schema, the words about it, and a reply that is then allowed and one that is not.
UNENFORCED = [
    (array({**STRING, "pattern": r"(a)\1"}), "#/items/pattern cannot", '["b"]', "[1]"),
    ({**NUMBER, "multipleOf": 0.5, "maximum": 1}, "#/multipleOf cannot", "0.3", "2"),
    ({**STRING, "format": "regex"}, "#/format cannot", '"("', "1"),
    (array(INTEGER, uniqueItems=True), "#/uniqueItems cannot", "[1, 1]", "[null]"),
    (array(INTEGER, contains={"const": 1}), "#/contains cannot", "[]", "[null]"),
    ({"oneOf": [INTEGER, NUMBER]}, "#/oneOf cannot", "1", "null"),
    ({"type": "text", "maxLength": 1}, '"text" is no type', "1", '"ab"'),
    ({**STRING, "maxLength": -1}, "#/maxLength cannot", '"a"', "1"),
    ({**OPEN, "required": "a"}, "'required' is not a list", "{}", "1"),
    (array("string"), "#/items cannot be enforced: it is not a schema", "[1]", "1"),
    (array(ref("missing")), "'#/$defs/missing' is not in the schema", "[1]", "1"),
    (array({"$ref": "other.json"}), "#/items/$ref cannot", "[1]", "1"),
    ({"type": "array", "anyOf": [{"$ref": "#"}, NULL]}, "refers to itself", "[]", "1"),
    (
        {"patternProperties": {"(": NULL}, **closed()},
        "#/patternProperties/( cannot",
        '{"a": 1}',
        "1",
    ),
    (closed(a={"type": "array", "enum": ["x"]}), "no value fits", '{"a": []}', '{"a": "x"}'),
    ({**closed(), "required": ["a"]}, "no value fits", '{"a": 1}', "{}"),
    ({"oneOf": [NULL, NULL]}, "fits", "null", "1"),
]


def test_what_cannot_be_enforced_is_refused_if_strict_and_else_listed(driver):
    for schema, words, good, bad in UNENFORCED:
        requests = [{"schema": schema, "strict": True}, {"schema": schema}]
        refusal, (line,) = unenforced(driver, requests)
        assert refusal.startswith("the schema is refused") and words in refusal
        assert line.startswith("in the schema, #") and words in line
        assert fit(driver, requests[1], [good, bad]) == [True, False], schema


def test_a_keyword_that_cannot_apply_is_no_obstacle(driver):
    unused = {"$defs": {"a": {"pattern": "("}}}
    schemas = [{**INTEGER, "pattern": "(", "contains": NULL, "format": "regex"}, unused]
    assert unenforced(driver, [{"schema": s, "strict": True} for s in schemas]) == [[], []]


EMPTY = [
    False,
    {"enum": []},
    {**STRING, "const": 1},
    {"const": 2**60, "enum": [2**60 + 1]},
    {**INTEGER, "minimum": 8, "maximum": 13, "multipleOf": 7},
    {**STRING, "format": "date", "maxLength": 9},
    array(NULL, minItems=2, maxItems=1),
    array({"enum": [2, 2.0]}, minItems=2, uniqueItems=True),
    closed(a={"$ref": "#"}),
]


def test_a_schema_that_no_value_fits_is_refused_if_strict_and_else_listed(driver):
    for refusal in unenforced(driver, [{"schema": schema, "strict": True} for schema in EMPTY]):
        assert "the schema is refused: no value fits" in refusal
    for (line,) in unenforced(driver, [{"schema": schema} for schema in EMPTY]):
        assert line == "in the schema, # cannot be enforced: no value fits it"


def test_a_refusal_names_the_tool(driver):
    tools = {"format": HERMES, "choice": "auto", "strict": True}
    requests = [{**tools, "tools": {"f": STRING}}, {**tools, "tools": TOOLS, "choice": "other"}, {}]
    first, second, last = unenforced(driver, requests)
    assert "the tool 'f' is refused: no value fits" in first
    assert "names 'other'" in second and last == []
