"""Tools, schemas and thinking from end to end: a random model on the emulator."""

import json
import runpy
import sys

import jsonschema
import pytest
from paths import ROOT
from runner_support import message_of, run, streamed
from tool_support import ASK, FORMAT, SCHEMA, TOOLS, WEATHER, tool_tokenizer

import llm
from llm.errors import UserError


@pytest.fixture(scope="module")
def tokenizer():
    return tool_tokenizer()


@pytest.fixture(scope="module")
def pte(tool_pte):
    return tool_pte


@pytest.fixture(scope="module")
def chat(pte):
    """Also checks that the chunks add up to the reply."""

    def ask(messages, **request):
        chunks = []
        reply = session.chat(messages, on_chunk=chunks.append, **request)
        assert streamed(chunks) == message_of(reply)
        return reply

    with llm.Session(pte) as session:
        yield ask


def finish_reason(reply):
    return reply["choices"][0]["finish_reason"]


def test_a_call_fits_its_tool_and_is_passed_back_as_it_came(chat, tokenizer):
    first = chat(ASK, tools=TOOLS, tool_choice=WEATHER)
    (call,) = message_of(first)["tool_calls"]
    assert finish_reason(first) == "tool_calls" and message_of(first)["content"] is None
    arguments = json.loads(call["function"]["arguments"])
    jsonschema.validate(arguments, SCHEMA)

    result = {"role": "tool", "tool_call_id": call["id"], "content": "9 °C"}
    messages = [*ASK, message_of(first), result]
    second = chat(messages, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    (again,) = message_of(second)["tool_calls"]
    assert again["function"]["name"] in ("weather", "time") and again["id"] != call["id"]

    function = {"name": "weather", "arguments": arguments}
    messages[1] = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    expected = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)
    assert second["runner"]["prompt_ids"] == expected.input_ids


def test_a_call_that_is_cut_short_comes_back_as_content(chat, tokenizer):
    reply = chat(ASK, tools=TOOLS, tool_choice="required", max_tokens=20)
    text = tokenizer.decode(reply["runner"]["output_ids"])
    assert finish_reason(reply) == "length" and "<tool_call>" in text
    assert message_of(reply) == {"role": "assistant", "content": text}


def test_a_reply_thinks_and_then_fits_its_schema(chat, tokenizer):
    # At this temperature all tokens are equally likely, so the seed alone closes the thinking.
    reply = chat(ASK, think=True, response_format=FORMAT, temperature=1e9, seed=155)
    output = reply["runner"]["output_ids"]
    thought = output[: output.index(tokenizer.convert_tokens_to_ids("</think>"))]
    assert message_of(reply)["reasoning_content"] == tokenizer.decode(thought, True).strip(
        " \t\r\n"
    )
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(thought) + 1
    assert finish_reason(reply) == "stop"
    jsonschema.validate(json.loads(message_of(reply)["content"]), SCHEMA)

    direct = chat(ASK, think=False, response_format=FORMAT)
    assert tokenizer.decode(direct["runner"]["prompt_ids"]).endswith("<think></think>")
    jsonschema.validate(json.loads(message_of(direct)["content"]), SCHEMA)
    assert "reasoning_content" not in message_of(direct)


def test_a_keyword_that_cannot_be_enforced_is_refused_if_strict(chat):
    repeated = {"type": "string", "pattern": r"(a)\1"}
    schema = {"type": "json_schema", "json_schema": {"schema": repeated, "strict": True}}
    with pytest.raises(UserError, match="pattern"):
        chat(ASK, response_format=schema)


def test_the_command_prints_a_call_as_a_line(pte):
    choice = {"type": "function", "function": {"name": "time"}}
    request = json.dumps({"messages": ASK, "tools": TOOLS, "tool_choice": choice})
    assert run(pte, "--request", "-", stdin=request).stdout == '{"name":"time","arguments":{}}\n'


def test_the_assistant_example_runs_its_tools(pte, monkeypatch, capsys):
    flags = ["--prompt", "hello", "--tool-choice", "required"]
    monkeypatch.setattr(sys, "argv", ["assistant", str(pte), *flags])
    example = ROOT / "examples/assistant.py"
    messages = runpy.run_path(str(example), run_name="__main__")["messages"]
    (call, *_), result, last = messages[1]["tool_calls"], messages[2], messages[-1]
    assert result["role"] == "tool" and result["tool_call_id"] == call["id"]
    assert (
        json.loads(result["content"])["room"] == json.loads(call["function"]["arguments"])["room"]
    )
    printed = capsys.readouterr().out
    assert last["role"] == "assistant" and result["content"] in printed
