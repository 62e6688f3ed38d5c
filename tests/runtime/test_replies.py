"""Thinking and calls through a whole session, with a random model in the simulation."""

import json

import jsonschema
import pytest
from runner_support import message_of, streamed
from tool_support import ASK, SCHEMA, TEMPLATE, TOOLS, WEATHER, export_tool_model, tool_tokenizer

import llm
from llm.artifact.manifest import read_manifest
from llm.quality.measure.written_calls import read_calls

CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"
TAGS = """<tool_call><function={{ call.function.name }}>
{%- for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>
{%- endfor %}</function></tool_call>"""
LIST = """[TOOL_CALLS][{{ call.function | tojson }}]
{{- raise_exception("An id has 9 characters") if call.id | length != 9 }}"""


@pytest.fixture(scope="module")
def session(tool_pte):
    with llm.Session(tool_pte, backend="sim") as opened:
        yield opened


@pytest.fixture(scope="module")
def biases():
    """For a model that goes on thinking, and for one that stops as soon as it may."""
    tokenizer = tool_tokenizer()
    close, stop = tokenizer.convert_tokens_to_ids(["</think>", "<|im_end|>"])
    return {"thinks": {close: -100, stop: -100}, "stops": {stop: 100}}


def thought(reply):
    return reply["usage"]["completion_tokens_details"]["reasoning_tokens"]


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({"reasoning_budget": 10, "max_tokens": 40}, 10),
        ({"reasoning_effort": "minimal", "max_tokens": 140}, 64),
        ({"enable_thinking": True, "max_tokens": 30}, 15),
    ],
)
def test_the_thinking_is_closed_at_its_budget_or_to_leave_room(session, biases, keys, tokens):
    reply = session.chat(ASK, logit_bias=biases["thinks"], seed=1, **keys)
    assert thought(reply) == tokens and message_of(reply)["content"].strip()


def test_a_reply_that_would_end_in_its_thinking_gets_an_answer(session, biases):
    reply = session.chat(ASK, think=True, logit_bias=biases["stops"], seed=1)
    assert thought(reply) == 2 and message_of(reply)["content"].strip()
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_a_schema_holds_after_the_thinking_is_closed(session, biases):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 2]}}}
    reply = session.chat(
        ASK,
        reasoning_budget=5,
        logit_bias=biases["thinks"],
        response_format=form,
        seed=1,
        max_tokens=40,
    )
    assert thought(reply) == 5 and json.loads(message_of(reply)["content"]) in (1, 2)


def test_only_a_stream_gets_a_call_in_pieces_and_keeps_one_that_is_cut(session):
    request = {"tools": TOOLS, "tool_choice": WEATHER, "seed": 1}
    chunks = []
    reply = session.chat(ASK, **request, on_chunk=chunks.append)
    pieces = list(session.chat(ASK, **request, stream=True))
    assert streamed(chunks) == streamed(pieces) == message_of(reply)
    counts = [sum("tool_calls" in c["choices"][0]["delta"] for c in cs) for cs in (chunks, pieces)]
    assert counts[0] == 1 and counts[1] > 5

    whole = message_of(reply)["tool_calls"][0]["function"]["arguments"]
    request["max_tokens"] = reply["usage"]["completion_tokens"] - 20
    cut = streamed(session.chat(ASK, **request, stream=True))["tool_calls"][0]["function"]
    assert whole.startswith(cut["arguments"]) and cut["arguments"] != whole
    assert "tool_calls" not in message_of(session.chat(ASK, **request))


@pytest.mark.slow
@pytest.mark.parametrize("call", [TAGS, LIST], ids=["tags", "list"])
def test_calls_in_the_models_own_syntax_fit_and_go_back_into_the_history(call, tmp_path):
    pte = export_tool_model(tmp_path, TEMPLATE.replace(CALL, call))
    form = read_manifest(pte).text.chat["tools"]
    with llm.Session(pte, backend="sim") as session:
        for seed in range(5):
            reply = session.chat(ASK, tools=TOOLS, tool_choice=WEATHER, seed=seed)
            (made,) = message_of(reply)["tool_calls"]
            arguments = json.loads(made["function"]["arguments"])
            jsonschema.validate(arguments, SCHEMA)
            text = session.detokenize(reply["runner"]["output_ids"])
            assert read_calls(text, form, TOOLS) == [{"name": "weather", "arguments": arguments}]
        result = {"role": "tool", "tool_call_id": made["id"], "content": "Rain."}
        again = session.chat([*ASK, message_of(reply), result], tools=TOOLS, max_tokens=0)
        assert form["open"] in session.detokenize(again["runner"]["prompt_ids"])
