"""/v1/responses and whole tasks through real clients, with a model that follows a script."""

import asyncio
import itertools
import json

import clients
import openai
import pydantic
import pytest
import torch
from openai.types.responses import Response, ResponseStreamEvent
from runner_support import run
from serving import serving
from tiny import END_OF_TURN, tiny_model
from tool_support import TEMPLATE, tool_tokenizer

import llm
from llm.export import export
from llm.server.errors import ApiError
from llm.server.queue import Job
from llm.server.replies import reply

pytestmark = pytest.mark.slow

CALL = '<tool_call>\n{"name": "set_thermostat", "arguments": {"celsius": '
# The model knows only which token follows which. It asks for 99 degrees, and else for 21.
SCRIPT = [
    ["<ask>", "<think>", "cold", "</think>", CALL, "9", "9"],
    ["2", "1", "}}\n</tool_call>", "<|im_end|>"],
    ["<tell>", "It is ", "warm", "<|im_end|>"],
]
SECOND_CHOICE = (CALL, "2")
TOOL = {
    "type": "function",
    "name": "set_thermostat",
    "parameters": clients.Setting.model_json_schema(),
}
ASK = {"model": "m", "input": "hello", "tools": [TOOL]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def export_scripted_model(folder):
    tokenizer = tool_tokenizer()
    tokenizer.add_tokens([token for line in SCRIPT for token in line if len(token) > 1])
    start = "{{ '<ask>' if tools and messages[-1].role == 'user' else '<tell>' }}"
    switch = "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
    tokenizer.chat_template = TEMPLATE.replace(switch, start)
    shape = {"vocab_size": 544, "num_hidden_layers": 1, "tie_word_embeddings": False}
    model = tiny_model(**shape, eos_token_id=END_OF_TURN).requires_grad_(False)
    (layer,) = model.model.layers
    layer.self_attn.o_proj.weight *= 0.01
    layer.mlp.down_proj.weight *= 0.01
    model.model.norm.weight.fill_(1)
    pairs = {pair: 3 for line in SCRIPT for pair in itertools.pairwise(line)} | {SECOND_CHOICE: 2}
    rows = torch.nn.functional.normalize(model.model.embed_tokens.weight)
    for pair, liking in pairs.items():
        now, then = tokenizer.convert_tokens_to_ids(list(pair))
        model.lm_head.weight[then] += liking * rows[now]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    sizes = {"context": 256, "prefill": 32, "verify": 0, "calibration_tokens": 512}
    export(
        folder, folder / "x.pte", soc="SA8255", emulator=True, scheme="16a8w", check=False, **sizes
    )


@pytest.fixture(scope="module")
def pte(made_once):
    return made_once("scripted", (), export_scripted_model) / "x.pte"


@pytest.fixture(scope="module")
def server(pte):
    with serving(pte) as started:
        yield started


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as made:
        yield made


def respond(client, **request):
    """The client does not check what it gets, so this does."""
    raw = client.responses.with_raw_response.create(**ASK | request)
    return Response.model_validate_json(raw.text, strict=True)


def stream(client, **request):
    with client.responses.with_streaming_response.create(**ASK | request, stream=True) as raw:
        blocks = raw.text().removesuffix("\n\n").split("\n\n")
    events = []
    for number, block in enumerate(blocks):
        name, data = block.split("\n")
        events.append(event := EVENT.validate_json(data.removeprefix("data: "), strict=True))
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
    return events


def kinds(events):
    return [kind for kind, _ in itertools.groupby(e.type.removeprefix("response.") for e in events)]


@pytest.mark.parametrize("name", ["openai", "pydantic-ai"])
def test_a_client_finishes_a_task_with_a_bounded_tool(server, monkeypatch, name):
    for variable, value in (clients.ENVIRONMENT | {"OPENAI_BASE_URL": server.url}).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(clients, "settings", [])
    assert asyncio.run(clients.CLIENTS[name]("hello", mcp=False)) == "It is warm"
    assert clients.settings == [21]


def test_output_goes_back_as_input_and_is_the_same_chat(client):
    first = respond(
        client, instructions="story", store=True, include=["reasoning.encrypted_content"]
    )
    thought, call = first.output
    assert (first.status, first.instructions, first.store) == ("completed", "story", False)
    assert thought.content[0].text == "cold" and first.usage.output_tokens_details.reasoning_tokens
    assert (call.name, json.loads(call.arguments)) == ("set_thermostat", {"celsius": 21})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "word"}
    items = [{"role": "user", "content": "hello"}, *first.output, result]
    second = respond(client, instructions="story", input=items)
    assert second.output_text == "It is warm" and second.runner["ignored_keys"] == []

    calls = [{"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}]
    messages = [
        {"role": "system", "content": "story"},
        items[0],
        {"role": "assistant", "reasoning_content": "cold", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call.call_id, "content": "word"},
    ]
    tools = [{"type": "function", "function": {"name": call.name}}]
    usage = client.chat.completions.create(model="m", messages=messages, tools=tools).usage
    assert usage.prompt_tokens == second.usage.input_tokens
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1  # so the same ids


def test_events(client):
    events = stream(client)
    assert kinds(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.delta", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    whole = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == whole.output
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert len(pieces) > 1 and "".join(pieces) == whole.output[1].arguments
    assert "output_ids" in whole.runner and "prompt_ids" not in whole.runner

    events = stream(client, reasoning={"summary": "auto"})
    assert kinds(events)[3:5] == ["reasoning_summary_part.added", "reasoning_summary_text.delta"]
    assert events[-1].response.output[0].summary[0].text == "cold"

    events = stream(client, tools=[], top_logprobs=1)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(token.token for delta in deltas for token in delta.logprobs) == "It is warm"


def test_the_clients_helpers_parse_a_stream(client):
    tool = openai.pydantic_function_tool(clients.Setting, name="set_thermostat")
    with client.responses.stream(**ASK | {"tools": [tool]}) as events:
        assert events.get_final_response().output[1].parsed_arguments.celsius == 21
    with client.responses.stream(model="m", input="hello", text_format=clients.Setting) as events:
        assert 16 <= events.get_final_response().output_parsed.celsius <= 30


def test_a_response_that_is_cut_short_is_incomplete(client):
    last = stream(client, tools=[], max_output_tokens=1)[-1]
    response = last.response
    assert (last.type, response.status) == ("response.incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.output[0].status, response.output_text.strip()) == ("incomplete", "It is")


def test_a_failure_in_a_stream_is_its_next_event():
    async def body():
        job = Job(b"")
        job.put(ApiError(503, "the runner ended"))
        first = {"type": "response.created", "sequence_number": 0}
        return [block async for block in reply(first, job.get).body_iterator]

    name, data = asyncio.run(body())[-1].strip().split("\n")
    event = EVENT.validate_json(data.removeprefix("data: "), strict=True)
    assert (name, event.sequence_number) == ("event: error", 1)
    assert event.message == event.error["message"] == "the runner ended"


def test_old_turns_are_dropped_only_on_request(client):
    turn = [{"role": "user", "content": "hello " * 20}, {"role": "assistant", "content": "world"}]
    long = {"input": [*turn * 12, turn[0]], "tools": []}
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        respond(client, **long)
    assert respond(client, **long, truncation="auto").runner["dropped_messages"] > 0


def test_python_and_the_command_take_the_same_request(pte, tmp_path):
    with llm.Session(pte) as session:
        assert Response.model_validate(session.respond("hello")).output_text == "It is warm"
        *_, last = session.respond("hello", stream=True)
        assert EVENT.validate_python(last).response.output_text == "It is warm"

    short = ASK | {"stream": True, "max_output_tokens": 5, "reasoning_budget": 9}
    files = []
    for index, request in enumerate([{"input": "hello"}, ASK, short]):
        files += ["--request", path := tmp_path / f"{index}.json"]
        path.write_text(json.dumps(request))
    done = run(pte, *files)
    text, call, cut = done.stdout.splitlines()
    assert text == "It is warm" and "cold\n" in done.stderr
    assert json.loads(call) == {"name": "set_thermostat", "arguments": {"celsius": 21}}
    assert json.loads(cut)["arguments"].startswith('{"celsius":')
