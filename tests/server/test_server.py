"""llm.serve and the official client: on the emulator, the simulation and a board over ssh."""

import contextlib
import json
import socket

import jsonschema
import openai
import psutil
import pytest
import server_load
import torch
from command_support import llm as run_command
from devices import sshd, wait_until
from paths import GOLDEN
from runner_support import message_of, rewritten
from server_support import LONG, SHORT, answer, connect, has_ended, refusal, send, wait_for_requests
from serving import serving
from tool_support import ASK, FORMAT, SCHEMA, TEMPLATE, TOOLS, WEATHER, export_tool_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import llm
from llm.artifact.manifest import read_manifest
from llm.errors import UserError
from llm.server.access import warn_if_open
from llm.server.backends import local_backend, runner_flags
from llm.server.ignored_keys import IgnoredKeys
from llm.server.options import Options

pytestmark = pytest.mark.slow

SYSTEM = "once upon a time there was a story about a little word"


def leave_while_the_runner_is_held(server):
    """The runner, or the link to it, goes on only once the server has seen the client leave."""
    (runner,) = (child for child in server.process.children() if not has_ended(child))
    runner.suspend()
    try:
        with contextlib.closing(send(server, LONG | {"stream": True})):
            wait_for_requests(server, 1)
        wait_for_requests(server, 0)
    finally:
        runner.resume()


def check_api(server, pte):
    """All kinds of request, and a client that leaves."""
    client = connect(server)
    chat = client.chat.completions.create
    with llm.Session(pte) as session:
        expected = message_of(session.chat(**SHORT))["content"]
    assert chat(**SHORT).choices[0].message.content == expected
    *chunks, last = chat(**SHORT, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert last.usage.completion_tokens == len(last.runner["output_ids"]) == 3

    greedy = {"model": "m", "messages": ASK, "temperature": 0}
    with client.chat.completions.stream(**greedy, tools=TOOLS, tool_choice=WEATHER) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    reply = chat(**greedy, response_format=FORMAT)
    jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)

    manifest = read_manifest(pte)
    text, source = "once upon a time", manifest.model.source
    ids = AutoTokenizer.from_pretrained(source).encode(text)
    model = AutoModelForCausalLM.from_pretrained(source)
    with torch.inference_mode():
        rows = model(torch.tensor([ids])).logits[0, :-1, :509]
    scores = rows.log_softmax(1)[range(len(rows)), ids[1:]].tolist()
    reply = client.completions.create(
        model="m", prompt=[text, ids], echo=True, logprobs=1, max_tokens=0
    )
    assert [choice.text for choice in reply.choices] == [text, text]
    for choice in reply.choices:
        assert choice.logprobs.token_logprobs == pytest.approx([None, *scores], abs=0.1)

    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="m", prompt=[5] * 300, stream=True)
    assert refused.value.code == "context_length_exceeded"
    leave_while_the_runner_is_held(server)
    wait_until(lambda: "(cancelled)" in server.log.read_text())
    with chat(**LONG, stream=True) as stream:  # and one that leaves after its first chunk
        next(stream)
    assert chat(**SHORT).choices[0].message.content == expected
    assert server.log.read_text().count("loaded in") == 1


@pytest.fixture(scope="module")
def server(tool_pte):
    with serving(tool_pte, "--queue", 4) as started:
        yield started


def test_the_emulator_is_the_default_where_the_file_loads(server, tool_pte, tmp_path):
    assert "backend    htp" in server.log.read_text()
    check_api(server, tool_pte)
    (model,) = connect(server).models.list()
    assert connect(server).models.retrieve(model.id) == model
    assert model.max_model_len == model.context_length == 256

    other = rewritten(tool_pte, tmp_path / "x.pte", target={"emulator": False})
    assert local_backend(None, other, read_manifest(other), []).name == "sim"


def test_the_simulation(tool_pte):
    with serving(tool_pte, "--backend", "sim") as server:
        check_api(server, tool_pte)


def test_calls_stay_in_a_history_whose_template_drops_them(tmp_path):
    hint = '<tool_call>{"name": N, "arguments": A}</tool_call>'  # as in SmolLM3's
    template = TEMPLATE.replace("message.tool_calls or ", "").replace("system\n", f"system\n{hint}")
    pte = export_tool_model(tmp_path, template)
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"é": 1}'}}
    spelt = '<tool_call>\n{"name": "time", "arguments": {"é": 1}}\n</tool_call>'

    def history(content, **more):
        result = {"role": "tool", "tool_call_id": "1", "content": "noon"}
        return [*ASK, {"role": "assistant", "content": content, **more}, result]

    with serving(pte) as server, connect(server) as client:

        def usage(messages):
            request = {"model": "m", "messages": messages, "tools": TOOLS, "max_tokens": 1}
            return client.chat.completions.create(**request).usage

        parts = [{"type": "text", "text": "hello"}]
        said = f"hello\n{spelt}"
        for given, meant in (None, spelt), ("hello", said), (parts, said), (spelt, spelt):
            expected = usage(history(meant)).prompt_tokens
            found = usage(history(given, tool_calls=[call]))
            assert found.prompt_tokens == expected
            assert found.prompt_tokens_details.cached_tokens == expected - 1  # so the same ids
        with pytest.raises(openai.BadRequestError, match="tool_calls"):
            usage(history(None, tool_calls=[{"id": "1"}]))


def test_a_board_over_ssh_whose_link_drops(tool_pte, tmp_path, monkeypatch):
    with (
        sshd(tmp_path, monkeypatch) as url,
        serving(tool_pte, "--backend=device", "--device", url) as server,
    ):
        check_api(server, tool_pte)
        (pid,) = tmp_path.glob("home/.qnn-llm/.job-*/.pid")
        runner, chat = psutil.Process(int(pid.read_text())), connect(server).chat.completions.create
        expected = chat(**SHORT).choices
        stream = chat(**LONG, stream=True)
        runner.suspend()  # as on a device that has not noticed: it keeps the model loaded
        try:
            (tmp_path / "user.pub").rename(tmp_path / "away")
            next(parent for parent in runner.parents() if parent.name().startswith("sshd")).kill()
            with pytest.raises(openai.APIError, match="connection to the device was lost"):
                list(stream)
            assert refusal(send(server, SHORT)) == (503, "runner_unavailable")
            (tmp_path / "away").rename(tmp_path / "user.pub")
            assert chat(**SHORT).choices == expected
            wait_until(lambda: has_ended(runner))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                runner.resume()
        runner = psutil.Process(int(pid.read_text()))
    wait_until(lambda: has_ended(runner))
    assert not list(tmp_path.glob("home/.qnn-llm/.*"))


@pytest.mark.parametrize("remote", [False, True])
def test_a_killed_server_takes_its_runner_along(tool_pte, tmp_path, monkeypatch, remote):
    """Neither runner would read the end of its input: one is stopped, and one has a long job."""
    with contextlib.ExitStack() as stack:
        flags = ["--device", stack.enter_context(sshd(tmp_path, monkeypatch))] if remote else []
        server = stack.enter_context(serving(tool_pte, *flags))
        (runner,) = server.process.children()
        if remote:
            (pid,) = tmp_path.glob("home/.qnn-llm/.job-*/.pid")
            runner = psutil.Process(int(pid.read_text()))
            work = {"prompt": ["hello"] * 64, "temperature": 1e9, "max_tokens": 200}
            stack.callback(send(server, work, "/v1/completions").close)
            wait_for_requests(server, 1)
        else:
            runner.suspend()
        server.process.kill()
        try:
            wait_until(lambda: has_ended(runner))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                runner.kill()


def test_many_clients_get_what_each_would_alone():
    requests = server_load.make_requests(30)
    with serving(GOLDEN / "format1.pte") as server:
        found = server_load.together(server, requests, clients=16)
        wait_for_requests(server, 0)
        assert found == server_load.alone(server, requests) and len(set(found)) > 12


def test_the_queue_has_a_bound_and_those_who_leave_it_cost_nothing(server):
    (runner,) = server.process.children()
    before = len(server.log.read_text())
    runner.suspend()
    try:
        connections = [send(server, LONG) for _ in range(4)]
        wait_for_requests(server, 4)
        with pytest.raises(openai.RateLimitError):
            connect(server).chat.completions.create(**SHORT)
        for connection in connections:
            connection.close()
        wait_for_requests(server, 0)
    finally:
        runner.resume()
    assert answer(send(server, SHORT))[1]["choices"][0]["finish_reason"] == "length"
    wait_until(lambda: "(max_tokens)" in server.log.read_text()[before:])
    assert server.log.read_text()[before:].count("first token after") == 2


def test_a_runner_that_dies_is_replaced(server):
    (runner,) = server.process.children()
    runner.suspend()
    waiting = send(server, SHORT)
    wait_for_requests(server, 1)
    runner.kill()
    assert answer(waiting)[0] == 200

    server.process.children()[0].kill()
    wait_until(lambda: answer(send(server, route="/health"))[0] == 503)
    wait_until(lambda: answer(send(server, route="/health"))[0] == 200)


def test_errors_have_openais_shape(server):
    for body in ("", "cancel", "[]", "{}", b"\xff", "[" * 10**5, {"prompt": "a"}, SHORT | {"n": 0}):
        assert refusal(send(server, body)) == (400, None)
    assert refusal(send(server, SHORT, "/v1/completions")) == (400, None)
    assert refusal(send(server)) == (405, None)
    assert refusal(send(server, route="/v1/moderations")) == (404, None)
    assert "POST /v1/responses" in answer(send(server, route="/v1"))[1]["error"]["message"]
    assert refusal(send(server, route="/v1/models/other")) == (404, "model_not_found")

    largest = json.dumps(SHORT, indent=1).replace("\n", "\r\n").ljust(4 << 20).encode()
    status, reply = answer(send(server, largest))
    assert status == 200 and "prompt_ids" not in reply["runner"]
    for body in (largest + b" ", iter([largest, b" "])):  # an iterator is sent in chunks
        assert refusal(send(server, body)) == (413, "request_too_large")
    assert "Traceback" not in server.log.read_text()


def test_an_ignored_key_is_listed_each_time_and_logged_once(server):
    key = "colour\nerror: \x1b"
    for _ in range(2):
        assert answer(send(server, SHORT | {key: 1}))[1]["runner"]["ignored_keys"] == [key]
    assert server.log.read_text().count(r"'colour\nerror: \x1b' has no effect") == 1


def test_the_log_of_ignored_keys_has_an_end(capsys):
    IgnoredKeys().log({"runner": {"ignored_keys": [str(number) for number in range(999)]}})
    assert len(capsys.readouterr().err.splitlines()) == 257


def test_tokenize_counts_what_a_request_would_use(server, tool_pte):
    request = SHORT | {"tools": TOOLS}
    used = answer(send(server, request))[1]["usage"]["prompt_tokens"]
    counted = answer(send(server, request, "/tokenize"))[1]
    assert counted["count"] == len(counted["tokens"]) == used
    ids = AutoTokenizer.from_pretrained(read_manifest(tool_pte).model.source).encode("hello world")
    for key in ("prompt", "content"):
        assert answer(send(server, {key: "hello world"}, "/v1/tokenize"))[1]["tokens"] == ids


@pytest.mark.parametrize("remote", [False, True])
def test_every_runner_starts_from_the_save(tool_pte, tmp_path, monkeypatch, remote):
    with llm.Session(tool_pte, system=SYSTEM) as session:
        saved = session.chat(ASK, max_tokens=0)["usage"]["prompt_tokens"]
        session.save(tmp_path / "warm")
    with contextlib.ExitStack() as stack:
        flags = ["--device", stack.enter_context(sshd(tmp_path, monkeypatch))] if remote else []
        flags += ["--system", SYSTEM, "--restore", tmp_path / "warm", "--context", 100]
        server = stack.enter_context(serving(tool_pte, *flags))
        assert connect(server).models.list().data[0].max_model_len == 100
        counted = answer(send(server, SHORT, "/tokenize"))[1]
        assert counted == {"count": saved, "max_model_len": 100, "runner": counted["runner"]}
        assert "prompt_ids" not in counted["runner"]  # they would spell out the system prompt
        for restart in (False, True):
            if restart:
                next(child for child in server.process.children() if not has_ended(child)).kill()
            usage = answer(send(server, SHORT))[1]["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == saved - 1


def test_what_cannot_be_served_is_a_clear_error(tool_pte, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        done = run_command("serve", tool_pte, "--port", busy.getsockname()[1], status=1)
    assert "Address already in use\n  fix: choose another --port" in done.stderr
    done = run_command("serve", tool_pte, "--port=0", "--temprature=1", status=1)
    assert "unknown argument '--temprature'" in done.stderr and not done.stdout
    with pytest.raises(UserError, match="takes no --save"):
        runner_flags(["--system", "--output", "--save", "x"], 1000)
    with pytest.raises(UserError, match="key is empty"):
        Options("127.0.0.1", 0, "", [], 1)
    for origin in ("*", "null", "notes.example", "https://notes.example/page"):
        with pytest.raises(UserError, match="is not an origin"):
            Options("127.0.0.1", 0, None, [], 1, [origin])

    for address, key, warned in (("::1", None, 0), ("0.0.0.0", "k", 0), ("0.0.0.0", None, 1)):
        warn_if_open(address, key)
        assert capsys.readouterr().err.count("warning: anyone") == warned
