"""The masks around a reply's JSON: thinking, the choice of tools, and each format of calls."""

import json

import pytest
from jsonschema import Draft202012Validator, FormatChecker
from schema_support import (
    AWKWARD,
    HERMES,
    INTEGER,
    LLAMA,
    NULL,
    STRING,
    TAGS,
    THINK,
    TOOLS,
    Driver,
    allows,
    bytewise,
    closed,
    sample,
    train_tokenizer,
)

from llm.quality.measure.written_calls import read_calls


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    kinds = ["added", "control", "text"]
    return {kind: Driver(train_tokenizer(kind), tmp_path_factory.mktemp(kind)) for kind in kinds}


def call(name, arguments, form=HERMES):
    text = json.dumps({"name": name, form["arguments_key"]: arguments})
    return f"{form['open']}\n{text}\n{form['close']}" if form["open"] else text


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
    good = [
        "Hi " + wrong,
        "[1]",
        '{"name": "Ada", "age": 36}',
        "[get(a=1)]",
        get,
        "<|python_tag|>" + get,
    ]
    yield (
        {**llama, "choice": "auto"},
        good,
        [wrong, "<|python_tag|> " + wrong, get + get, "[get(a='1')]"],
    )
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


TEXTS = [
    "",
    "None",
    "Nonesuch",
    "12",
    "a\n</param\n",
    'it\'s "x" \\n <b>',
    "été 😀",
    "the dog " * 9,
]


@pytest.mark.parametrize(
    "schema",
    [STRING, STRING | {"maxLength": 4}, STRING | {"pattern": "^[a-zN ]+$"}, {"enum": TEXTS[3:6]}],
)
def test_strings_that_are_not_json_get_the_masks_of_their_schema(drivers, schema):
    driver, validator = drivers["added"], Draft202012Validator(schema)
    rules = {"tools": {"f": closed(s=schema)}, "format": TAGS, "choice": "auto"}
    tags = "<tool_call><function=f><parameter=s>\n{}\n</parameter></function></tool_call>"
    for text in TEXTS:
        replies = [tags.format(text), f"[f(s={text!r})]"]
        cuts = [ids for r in replies for ids in (driver.encode(r), bytewise(driver, r.encode()))]
        assert allows(driver, [(rules, ids) for ids in cuts]) == [validator.is_valid(text)] * 4, (
            text
        )


def test_every_call_in_tags_of_a_random_model_fits(drivers):
    schema = closed(s=STRING | {"maxLength": 3}, t=STRING | {"format": "date"}, n=INTEGER)
    tools = [{"function": {"name": "f", "parameters": schema}}]
    rules = {"tools": {"f": schema}, "format": TAGS, "choice": "f"}
    for reply in sample(drivers["added"], [rules] * 40):
        (made,) = read_calls(reply.decode(), TAGS, tools)
        Draft202012Validator(schema, format_checker=FormatChecker()).validate(made["arguments"])
