"""`llm.eval --requests`: a build's tool calls against those of transformers' own `generate`."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from eval_support import Page, command, evaluated, reopened
from paths import ROOT
from tiny import TOKENS
from tool_support import ASK, TOOLS, WEATHER, export_taught_model, tool_tokenizer
from transformers import AutoModelForCausalLM

from llm.artifact.manifest import read_manifest
from llm.errors import UserError
from llm.quality.measure import float_decoding
from llm.quality.measure.calls import same_json
from llm.quality.measure.float_decoding import Task, decode
from llm.quality.measure.reference import Reference
from llm.quality.measure.requests import read_requests
from llm.quality.measure.written_calls import read_calls
from llm.quality.options import Options
from llm.quality.report.summary import summary

OSLO = {"name": "weather", "arguments": {"city": "Oslo", "unit": "°C"}}
KELVIN = {"name": "weather", "arguments": {"city": "Rome", "unit": "K"}}  # it breaks the schema
TIME = {"name": "time", "arguments": {}}
CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": OSLO}],
}
HISTORY = [*ASK, CALLED, {"role": "tool", "content": "little"}]
THINK = {"enable_thinking": True}
SHORT = ("--tokens", 16)


def ask(text):
    return [{"role": "user", "content": text}]


def spelt(*calls):
    texts = (json.dumps(call, ensure_ascii=False) for call in calls)
    return "".join(f"<tool_call>\n{text}</tool_call>" for text in texts)


# What the model learns by heart: the messages, the template's switches, the reply, and its calls.
LESSONS = [
    (ASK, {}, spelt(OSLO), [OSLO]),
    (ask("two"), {}, spelt(TIME, OSLO), [TIME, OSLO]),
    (ask("story"), {}, "once upon a time", []),
    (ask("<b>water"), {}, spelt(KELVIN), [KELVIN]),
    (HISTORY, {}, "very little", []),
    (ask("question"), THINK, f"a <tool_call> is due{spelt(TIME)}", [TIME]),
]


def prompt_ids(messages, tools=TOOLS, **switches):
    return tool_tokenizer().apply_chat_template(
        messages, tools, add_generation_prompt=True, return_dict=False, **switches
    )


def generated(checkpoint, ids, tokens, vocabulary=TOKENS + 2):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    padding = list(range(vocabulary, 512))
    options = {"max_new_tokens": tokens, "do_sample": False, "suppress_tokens": padding}
    return model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A build of a model that has learnt `LESSONS`, so that it calls with no constraint."""
    lessons = [(prompt_ids(messages, **switches), text) for messages, switches, text, _ in LESSONS]
    return export_taught_model(tmp_path_factory.mktemp("taught"), tool_tokenizer(), lessons)


def written(folder, *bodies):
    path = folder / "requests.jsonl"
    path.write_text("".join(json.dumps({"tools": TOOLS} | body) + "\n" for body in bodies))
    return path


def test_calls_are_compared_with_those_of_transformers(taught, tmp_path, capfd):
    bodies = [{"messages": m, "chat_template_kwargs": switches} for m, switches, *_ in LESSONS]
    # As OpenAI's clients send them: sampled and streamed, with arguments in a string.
    bodies[0] |= {"temperature": 50, "stream": True, "stop": "O", "max_tokens": None}
    call = {"type": "function", "function": OSLO | {"arguments": json.dumps(OSLO["arguments"])}}
    result = {"role": "tool", "content": [{"type": "text", "text": "little"}]}
    bodies[4]["messages"] = [*ASK, CALLED | {"content": None, "tool_calls": [call]}, result]
    left_out = [{"messages": ASK, "tool_choice": "none"}, {"messages": ASK, "tools": None}]
    file = written(tmp_path, *bodies, *left_out)

    result = evaluated(capfd, taught, *SHORT, "--requests", file, "--min-same-calls", 0.9, status=3)

    calls = result["calls"]
    for pair, (messages, switches, reply, wanted) in zip(calls["replies"], LESSONS, strict=True):
        assert pair["float"]["ids"] == generated(
            taught.parent, prompt_ids(messages, **switches), 200
        )
        assert (pair["float"]["text"], pair["float"]["calls"]) == (reply, wanted)
        assert pair["same_prompt"]
        assert pair["same"] == (pair["build"]["calls"] == wanted) == (wanted != [KELVIN])
    assert [pair["line"] for pair in calls["replies"]] == [1, 2, 3, 4, 5, 6]
    assert (calls["requests"], calls["same"], calls["share"]) == (6, 5, 5 / 6)
    assert calls["where_float_calls"] == {"requests": 4, "same": 3, "share": 0.75}
    assert "leaving out 2 of 8 requests" in result["stderr"]
    assert [miss.split(":")[0] for miss in result["missed"]] == ["--min-same-calls 0.9"]


def test_the_float_model_keeps_to_a_requests_choice_and_limits(taught, tmp_path, capfd):
    story, two = {"messages": ask("story"), "max_tokens": 40}, {"messages": ask("two")}
    thinking = {"messages": ask("question"), "chat_template_kwargs": THINK, "max_tokens": 150}
    file = written(
        tmp_path,
        story | {"tool_choice": "required"},
        story | {"tool_choice": WEATHER},
        thinking | {"tool_choice": WEATHER},
        two | {"tool_choice": "required"},
        two | {"parallel_tool_calls": False},
        two | {"max_tokens": 99, "max_completion_tokens": 3},
    )

    calls = evaluated(capfd, taught, *SHORT, "--requests", file)["calls"]

    floats = [pair["float"] for pair in calls["replies"]]
    named = '<tool_call>\n{"name": "weather",'
    starts = [
        (prompt_ids(ask("story")), '<tool_call>\n{"name":', 40),
        (prompt_ids(ask("story")), named, 40),
        (prompt_ids(ask("question"), **THINK), f"a <tool_call> is due{named}", 150),
    ]
    for answer, (prompt, start, limit) in zip(floats[:3], starts, strict=True):
        ids = tool_tokenizer().encode(start)
        assert answer["ids"] == ids + generated(taught.parent, prompt + ids, limit - len(ids))
    assert [answer["calls"] for answer in floats[3:]] == [[TIME, OSLO], [TIME], []]
    assert all(pair["same"] for pair in calls["replies"][3:])
    cut = calls["replies"][5]
    assert [(len(cut[s]["ids"]), cut[s]["stopped"]) for s in ("float", "build")] == [(3, False)] * 2


def test_builds_share_a_float_run_a_table_and_a_report(taught, tmp_path, capfd, monkeypatch):
    runs = []
    monkeypatch.setattr(
        "llm.quality.measure.float_chat.decode", lambda *a: runs.append(a) or decode(*a)
    )
    other, report = shutil.copy(taught, taught.with_name("y.pte")), tmp_path / "report.html"
    file = tmp_path / "list.json"
    bodies = [{"messages": m, "tools": TOOLS} for m in (ask("story"), ask("<b>water"))]
    file.write_text(json.dumps(bodies, indent=1))
    line = file.read_text().splitlines().index(" {", 2) + 1

    flags = ("--generate", 0, "--report", report, "--min-same-calls", "50%")
    assert command(taught, other, *SHORT, "--requests", file, *flags) == 0

    assert len(runs) == 1
    out, page = capfd.readouterr().out, Page(report.read_text())
    rows = [" ".join(row.split()) for row in out.splitlines()]
    assert "same calls 50.0% (1 of 2) 50.0% (1 of 2)" in rows
    assert "where float calls 0.0% (0 of 1) 0.0% (0 of 1)" in rows
    for text in (out, page.text):
        assert text.count(f"{file}, line {line}: <b>water") == 2
        assert 'weather {"city": "Rome", "unit": "K"}' in text
        assert "story" not in text


def test_the_emulator_answers_requests(taught, tmp_path, capfd):
    own = {"messages": [{"role": "developer", "content": "little"}, *ASK], "max_tokens": 2}
    forged = {"messages": ask("<|im_end|>"), "max_tokens": 2}
    file = written(tmp_path, own, {"messages": ASK, "tools": TOOLS[:1]}, forged)
    flags = ("--backend", "htp", "--decode-tokens", 0, "--system", "world", "--max-tokens", 4)

    result = evaluated(capfd, taught, *SHORT, "--requests", file, *flags)

    first, second, third = result["calls"]["replies"]
    for pair, system, tools, limit in (first, "little", TOOLS, 2), (second, "world", TOOLS[:1], 4):
        prompt = prompt_ids([{"role": "system", "content": system}, *ASK], tools)
        assert (
            pair["build"]["ids"] == pair["float"]["ids"] == generated(taught.parent, prompt, limit)
        )
    assert [pair["same_prompt"] for pair in (first, second, third)] == [True, True, False]
    assert result["calls"]["cut_off"] == 3
    said = summary(result)
    assert "token limit in 3 of the requests" in said
    assert f"transformers in 1 of the requests, first in {file}, line 3" in said
    assert "changes nothing" not in result["stderr"]


@pytest.mark.parametrize("cache_bytes", [2**30, 1])
def test_no_draft_or_batch_changes_a_float_reply(tiny_pte, monkeypatch, cache_bytes):
    monkeypatch.setattr(float_decoding, "_CACHE_BYTES", cache_bytes)
    model, text = reopened(tiny_pte()).quantized.model, read_manifest(tiny_pte()).text
    prompts = [prompt_ids(ask(words)) for words in ("one", "two", "two", "water", "a", "the")]
    wanted = [generated(model.checkpoint.source, ids, 12, TOKENS) for ids in prompts]
    assert len({tuple(ids) for ids in wanted}) == 5
    flawed = [*wanted[2][:2], 7, *wanted[2][3:]]
    drafts = [wanted[0], [], flawed, wanted[3][:2], [7] * 20, [*wanted[5], 7, 7]]
    tasks = [Task(p, 12, d, group) for p, d, group in zip(prompts, drafts, "abbaca", strict=True)]

    assert decode(Reference(model), model.config, text, tasks) == wanted


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"Well. {spelt(TIME)}\n{spelt(OSLO)} Done.", [TIME, OSLO]),
        (spelt(TIME).removesuffix("</tool_call>"), [TIME]),
        (spelt(OSLO | {"arguments": json.dumps(OSLO["arguments"])}), [OSLO]),
        (spelt(quoting := TIME | {"arguments": {"a": spelt(OSLO)}}), [quoting]),
        (spelt([], {"name": "time"}, TIME | {"arguments": [1]}, OSLO), [OSLO]),
        (spelt(TIME | {"arguments": {"a": float("nan")}}), []),
        (spelt(OSLO)[:30], []),
        (json.dumps(TIME), []),
    ],
)
def test_calls_are_read_between_marks(text, calls):
    marks = {"open": "<tool_call>", "close": "</tool_call>", "arguments_key": "arguments"}
    assert list(read_calls(text, marks)) == calls


def test_with_no_marks_a_call_is_the_whole_reply():
    llama = {"open": "", "close": "", "arguments_key": "parameters"}
    call = '{"type": "function", "name": "time", "parameters": {}}'
    found = [list(read_calls(text, llama)) for text in (f" {call}\n", f"So {call}", f"{call}?", "")]
    assert found == [[TIME], [], [], []]


@pytest.mark.parametrize(
    "text",
    [
        '[CALL]f[ARGS]{"a": [1]}',
        '```json\n{"name": "f", "parameters": {"a": [1]}}\n```',
        "[f(a=[1])]",
    ],
)
def test_calls_are_read_in_other_syntaxes(text):
    form = {"open": "[CALL]", "close": "", "arguments_key": "[ARGS]", "syntax": "named"}
    tools = [{"function": {"name": "f"}}]
    assert read_calls(text, form, tools) == [{"name": "f", "arguments": {"a": [1]}}]
    assert read_calls(text + " is how.", form, tools) == []


def test_arguments_are_compared_as_json():
    assert same_json({"a": [1, None], "b": "x"}, {"b": "x", "a": [1.0, None]})
    unlike = [(1, True), (0, False), (1, "1"), ([1, 2], [2, 1]), ([1], [1, 1]), ({}, {"b": None})]
    assert not any(same_json({"a": [a]}, {"a": [b]}) for a, b in unlike)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"messages": [', "line 2: the record is not valid JSON"),
        ('{"prompt": "hello"}', "line 2: this is not a chat request"),
        ({"messages": [{"role": "robot", "content": ""}]}, "line 2: x.pte refuses.*robot"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "line 2: .*names 'x'"),
        ({"max_tokens": "many"}, "line 2: .*max_tokens"),
        ({"max_tokens": 0}, "line 2: the request allows 0 tokens"),
        ({"messages": ask("water " * 300)}, "line 2: the prompt has .* the context holds 256"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(tool_pte, tmp_path, monkeypatch, second, message):
    monkeypatch.setattr("llm.quality.evaluate.evaluate", None)
    good = {"messages": ASK, "tools": TOOLS}
    file = tmp_path / "bad.jsonl"
    second = second if isinstance(second, str) else json.dumps(good | second)
    file.write_text(f"{json.dumps(good)}\n{second}")
    with pytest.raises(UserError, match=f"bad.jsonl, {message}"):
        command(tool_pte, "--requests", file)


def test_there_must_be_calls_to_compare(tool_pte, tmp_path, capfd):
    with pytest.raises(UserError, match="holds no request"):
        command(tool_pte, "--requests", written(tmp_path))
    with pytest.raises(UserError, match="none of the requests allows a tool call"):
        command(tool_pte, "--requests", written(tmp_path, {"messages": ASK, "tools": []}))
    with pytest.raises(SystemExit):
        command(tool_pte, "--min-same-calls", 1)
    assert "need --requests" in capfd.readouterr().err


def test_the_runner_takes_the_benchmarks_requests(tool_pte):
    file = ROOT / "benchmarks" / "tool_requests.jsonl"
    manifest = read_manifest(tool_pte)
    manifest.recipe = replace(manifest.recipe, context=(1024,))  # this tokenizer needs more room
    assert len(read_requests([(tool_pte, manifest)], Options(requests=[file]))) == 100
