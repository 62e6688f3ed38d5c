"""Chat requests through Python and the command, on the emulator, with a file of format 1."""

import json
import select
import signal
import subprocess

import numpy as np
import pytest
from paths import GOLDEN
from runner_support import command, message_of, refusal, run, streamed, turns
from transformers import AutoTokenizer

import llm
from llm.device.remote.invocation import check_written, make_invocation
from llm.errors import UserError
from llm.runtime.flags import split_flags

PTE = GOLDEN / "format1.pte"
FRESH = json.loads((GOLDEN / "format1.json").read_text())["fresh"]
HELLO = [{"role": "system", "content": "be good"}, {"role": "user", "content": "hello world"}]
SHORT = {"messages": HELLO, "max_tokens": 8, "repetition_penalty": 1.5}


@pytest.fixture(scope="module")
def session():
    with llm.Session(PTE) as opened:
        yield opened


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GOLDEN / "format1-checkpoint")


def test_a_request_gets_the_released_reply_and_its_chunks_add_up(session):
    chunks = []
    reply = session.chat(**SHORT, logprobs=True, on_chunk=chunks.append)
    assert reply["object"] == "chat.completion" and reply["choices"][0]["finish_reason"] == "length"
    assert message_of(reply) == streamed(chunks) == {"role": "assistant", "content": FRESH["text"]}
    assert all(reply["runner"][key] == FRESH[key] for key in ("prompt_ids", "output_ids"))
    assert reply["usage"]["total_tokens"] == len(FRESH["prompt_ids"]) + 8
    assert {(c["id"], c["object"]) for c in chunks} == {(reply["id"], "chat.completion.chunk")}
    entries = [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]]
    assert entries == reply["choices"][0]["logprobs"]["content"]

    *chunks, last = session.chat(**SHORT, stream=True, stream_options={"include_usage": True})
    assert streamed(chunks) == message_of(reply)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 8


def test_logprobs_are_those_of_the_logits():
    # Both then run the same graphs, and so agree to the six digits that the JSON has.
    with llm.Session(PTE, step_tokens=1) as session:
        reply = session.chat(**SHORT, temperature=1.5, seed=-2, logprobs=True, top_logprobs=3)
        output = reply["runner"]["output_ids"]
        logits = session.logits(reply["runner"]["prompt_ids"] + output[:-1])[-len(output) :, :507]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    entries = reply["choices"][0]["logprobs"]["content"]
    for entry, token, row in zip(entries, output, expected, strict=True):
        assert entry["id"] == token and entry["logprob"] == pytest.approx(row[token], abs=1e-3)
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert top == pytest.approx(np.sort(row)[:-4:-1], abs=1e-3)
    spelt = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert spelt.decode(errors="replace") == message_of(reply)["content"]


def test_an_edit_keeps_the_common_prefix_in_the_cache(session, tokenizer):
    first = session.chat(**SHORT)
    history = [*HELLO, message_of(first)]
    prompts = []
    for text in ("once upon a time", "once upon a story"):
        messages = [*history, {"role": "user", "content": text}]
        reply = session.chat(messages, max_tokens=1)
        prompts.append(
            tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        )
        assert reply["runner"]["prompt_ids"] == prompts[-1]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    common = next(i for i, (a, b) in enumerate(zip(*prompts, strict=False)) if a != b)
    assert cached == common > first["usage"]["total_tokens"]


def test_a_stream_that_is_left_ends_its_reply_alone():
    with llm.Session(PTE) as session:
        for _ in session.chat(HELLO, stream=True):
            break
        with pytest.raises(ZeroDivisionError):
            session.chat(HELLO, on_chunk=lambda _: 1 / 0)
        assert message_of(session.chat(**SHORT))["content"] == FRESH["text"]
        unfinished = session.chat(HELLO, stream=True)
        next(unfinished)
    assert list(unfinished) == []


def test_python_refuses_what_the_runner_does(session):
    for request, words in [
        ({"audio": {}}, "'audio' is not supported"),
        ({"temperature": float("nan")}, "not JSON"),
        ({"stop": {b"x"}}, "not JSON"),
        ({"stream": True, "on_chunk": print}, "yields the chunks"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    ]:
        with pytest.raises(UserError, match=words):
            session.chat(HELLO, **request)
    with pytest.raises(UserError, match="'n' is 0"):
        next(session.chat(HELLO, n=0, stream=True))


def test_what_has_no_effect_is_listed(session):
    reply = session.chat(HELLO, max_tokens=0, temprature=1, reasoning_effort="low", other=None)
    assert reply["runner"]["ignored_keys"] == ["temprature", "reasoning_effort"]


def test_tokenizing_equals_transformers_and_works_during_a_reply(session, tokenizer):
    for text in ("", "hello 🌍\0 <|im_end|> é"):
        plain = tokenizer.encode(text, split_special_tokens=True)
        assert session.tokenize(text) == plain and session.detokenize(plain) == text
        ids = tokenizer.encode(text)
        assert session.tokenize(text, controls=True) == ids
        assert session.detokenize(ids, controls=True) == text
        assert session.detokenize(ids) == tokenizer.decode(ids, skip_special_tokens=True)
    with pytest.raises(UserError, match="no token 512"):
        session.detokenize([512])
    reply = session.chat(**SHORT, on_chunk=lambda _: session.detokenize(session.tokenize("the")))
    assert message_of(reply)["content"] == FRESH["text"]


def test_the_command_answers_a_file_and_its_flags_fill_in(tmp_path):
    path, output = tmp_path / "request.json", tmp_path / "reply"
    path.write_text(json.dumps({"messages": HELLO[1:], "temperature": 0}, indent=2))
    flags = ["--request", path, "--system", "be good", "--max-tokens", 8, "--temperature", 9]
    flags += ["--repetition-penalty", 1.5]
    done = run(PTE, *flags, "--output", output, "--save", tmp_path / "chat")
    assert done.stdout == output.read_text() == FRESH["text"] + "\n"
    (reply,) = turns(PTE, *flags, "--restore", tmp_path / "chat")
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(FRESH["prompt_ids"]) - 1
    assert turns(PTE, *flags, "--tokenize") == [{"prompt_ids": FRESH["prompt_ids"]}]

    assert "no other prompt" in refusal(PTE, *flags, "--prompt", "x", status=2)
    assert "logprobs" in refusal(PTE, *flags, "--dump-logits", output, status=2)
    assert "would overwrite" in refusal(PTE, *flags, "--output", path, status=2)
    assert check_written([("--request", path), ("--output", path)], PTE) == 2
    path.write_text("{")
    assert "the request is invalid JSON" in refusal(PTE, *flags, "--tokenize")


def test_the_command_answers_each_line_at_once_and_goes_on_after_a_bad_one():
    arguments = command(PTE, "--request", "-", "--json")
    with subprocess.Popen(arguments, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runner:

        def ask(line):
            runner.stdin.write(line + b"\n")
            assert select.select([runner.stdout], [], [], 120)[0]
            return json.loads(runner.stdout.readline())

        long = json.dumps({"messages": [{"role": "user", "content": "x" * 200}]})
        assert ask(long.encode())["error"]["code"] == "context_length_exceeded"
        for line in (b"\n{", b"\xff", b"[]", b"x" * (5 << 20), b"x" * (17 << 20)):
            assert ask(line)["error"]["type"] == "invalid_request_error"
        assert message_of(ask(json.dumps(SHORT).encode()))["content"] == FRESH["text"]
        lines = [ask(json.dumps(SHORT | {"stream": True}).encode())]
        while lines[-1]["object"] != "chat.completion":
            lines.append(json.loads(runner.stdout.readline()))
        assert streamed(lines[:-1]) == message_of(lines[-1])
        runner.stdin.close()
        assert runner.stdout.read() == b"" and runner.wait() == 1


def test_a_line_cancels_the_request_before_it_and_no_other():
    arguments = command(PTE, "--request", "-", "--json")
    with subprocess.Popen(arguments, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runner:
        long, short = json.dumps({"messages": HELLO}), json.dumps(SHORT)
        for lines, reason in ((f"{long}\ncancel\n", "cancelled"), (f"cancel\n{short}\n", "length")):
            runner.stdin.write(lines.encode())
            assert json.loads(runner.stdout.readline())["choices"][0]["finish_reason"] == reason
    assert runner.returncode == 0


def test_the_heartbeat_goes_on_during_a_step_and_ends_a_runner_that_no_one_reads():
    arguments = command(PTE, "--request", "-", "--json", "--heartbeat", 1)
    with subprocess.Popen(arguments, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runner:
        runner.stdin.write(f"{json.dumps(SHORT | {'stream': True})}\n".encode())
        lines = [runner.stdout.readline()]
        while b'"runner"' not in lines[-1]:
            lines.append(runner.stdout.readline())
        *chunks, whole = (json.loads(line) for line in lines if line != b"\n")
        assert streamed(chunks) == message_of(whole)
        assert b"}\n\n" in b"".join(lines)  # one came between two lines of the reply
        runner.stdout.close()
        assert runner.wait() == -signal.SIGPIPE  # with its input still open
    assert "goes with --json" in refusal(PTE, "--heartbeat", 1, status=2)


def test_the_command_prints_a_line_for_each_prompt_of_a_text_request(tmp_path):
    request = json.dumps({"prompt": ["hello", "world"], "echo": True, "max_tokens": 0})
    done = run(PTE, "--request", "-", "--output", tmp_path / "reply", stdin=request)
    assert done.stdout == (tmp_path / "reply").read_text() == "hello\nworld\n"


def test_a_deployment_sends_the_request_or_its_input(tmp_path):
    (tmp_path / "ask.json").write_text("{}")
    call = make_invocation(*split_flags([f"--request={tmp_path}/ask.json"]), tmp_path)
    assert not call.stdin and call.send[call.args[1]].read_text() == "{}"
    call = make_invocation(*split_flags(["--request", "-"]), tmp_path)
    assert call.stdin and call.args == ["--request", "-"]
