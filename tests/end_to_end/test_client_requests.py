"""Requests as clients send them, through the server, to models that have learnt awkward replies."""

import json
import re
import uuid

import jsonschema
import openai
import pytest
from serving import serving
from tool_support import export_taught_model, tool_tokenizer

pytestmark = pytest.mark.slow

OFFER = "{% if tools %}<|im_start|>{{ tools | map(attribute='function.name') | join }}{% endif %}"
# Thinks unless that is switched off, and writes its calls between marks.
THINKER = """
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
# Has no marks, takes one call at a time, drops a system prompt, and insists on much else.
STICKLER = """
{%- for tool in tools or [] %}{% for p in tool.function.parameters.properties.values() %}
  {{- raise_exception('One type, please') if p.type is defined and p.type is not string }}
{%- endfor %}{% endfor %}
{%- for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}
{% if m.role == 'user' and loop.previtem and loop.previtem.role == 'user' %}
  {{- raise_exception('Roles must alternate') }}
{%- elif not m.tool_calls %}{{ m.content }}
{%- elif m.tool_calls[1:] %}{{ raise_exception('One call at a time') }}
{%- else %}{% set call = m.tool_calls[0].function %}
  {{- {'name': call.name, 'parameters': call.arguments} | tojson }}
{%- endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties][:1]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def user(text):
    return {"role": "user", "content": text}


def called(*ports):
    calls = [
        {"id": port, "type": "function", "function": {"name": "tide", "arguments": port}}
        for port in ports
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def spelt(port, **more):
    return json.dumps({"name": "tide", "arguments": {"port": port, **more}})


TIDE = [tool("tide", port={"type": "string"})]
# A question, what the model has learnt to write, and the reasoning, content and port that it means.
LESSONS = {
    THINKER: [
        (
            "one",
            f"<think>\nI ask.\n<tool_call>\n{spelt('Ayr')}\n</tool_call>",
            "I ask.",
            None,
            "Ayr",
        ),
        ("two", spelt("Cork"), None, None, "Cork"),
        ("three", f"```json\n{spelt('Kiel')}\n```", None, None, "Kiel"),
        (
            "four",
            f"```json\n{spelt('Rye')}\n``` See?",
            None,
            f"```json\n{spelt('Rye')}\n``` See?",
            None,
        ),
    ],
    STICKLER: [
        ("one", '[tide(port="Hull")]', None, None, "Hull"),
        ("two", '{"name": "Ada", "age": 36}', None, '{"name": "Ada", "age": 36}', None),
    ],
}
OVERRULED = {
    "invents": f"<tool_call>{spelt('Oban', timeout=5)}</tool_call>",
    "muses": "<think>\n1, 3, 6",
    "hurries": '{"answer": true, "steps": "odd"}',
}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    yield from taught_client(tmp_path_factory.mktemp("thinker"), THINKER, OVERRULED.items())


@pytest.fixture(scope="module")
def stickler(tmp_path_factory):
    yield from taught_client(tmp_path_factory.mktemp("stickler"), STICKLER, [])


def taught_client(folder, template, more):
    tokenizer = tool_tokenizer(OFFER + template)
    options = {"add_generation_prompt": True, "return_dict": False}
    lessons = [
        (tokenizer.apply_chat_template([user(question)], TIDE, **options), reply)
        for question, reply, *_ in [*LESSONS[template], *more]
    ]
    pte = export_taught_model(folder, tokenizer, lessons)
    with serving(pte, "--backend=sim", "--temperature=0") as server:
        yield openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)


def ask(client, messages, **keys):
    return client.chat.completions.create(model="x", messages=messages, extra_body=keys)


def prompt(client, messages, **keys):
    body = {"messages": messages, **keys}
    ids = client.post("/tokenize", body=body, cast_to=object)["tokens"]
    return tool_tokenizer().decode(ids)


def ports(message):
    return [json.loads(call.function.arguments) for call in message.tool_calls or []]


@pytest.mark.parametrize(
    ("name", "template"), [("thinker", THINKER), ("stickler", STICKLER)], ids=["marks", "no marks"]
)
def test_a_reply_is_a_call_if_it_means_one_streamed_or_not(name, template, request):
    client = request.getfixturevalue(name)
    for question, _, reasoning, content, port in LESSONS[template]:
        keys = {"model": "x", "messages": [user(question)], "tools": TIDE}
        with client.chat.completions.stream(**keys) as stream:
            streamed = [event.snapshot for event in stream if event.type == "chunk"][-1]
        for choice in (client.chat.completions.create(**keys).choices[0], streamed.choices[0]):
            message = choice.message
            assert (getattr(message, "reasoning_content", None), message.content or None) == (
                reasoning,
                content,
            )
            assert ports(message) == [{"port": port}] * bool(port)
            assert choice.finish_reason == ("tool_calls" if port else "stop")


def test_the_model_is_overruled_where_its_reply_would_be_of_no_use(thinker):
    def message(question, **keys):
        return ask(thinker, [user(question)], tools=TIDE, **keys).choices[0].message

    assert ports(message("invents")) == [{"port": "Oban"}]
    answer = message("muses", max_tokens=40, tool_choice="none")
    assert answer.reasoning_content == "1, 3, 6" and answer.content.strip()
    schema = tool("", steps={"enum": ["odd"]}, answer={"type": "boolean"})["function"]["parameters"]
    schema |= {"required": ["steps", "answer"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "r", "strict": True, "schema": schema}}
    ordered = message("hurries", response_format=form, tool_choice="none").content
    assert list(json.loads(ordered)) == ["steps", "answer"]


SHAPES = [{"properties": {"kind": {"const": k}}, "required": ["kind"]} for k in ("disc", "box")]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 16, "maximum": 30},
        {"type": "string", "format": "date"},
        {"type": "string", "pattern": "^[a-z]=[a-z]$"},
        {"type": "boolean", "example": True, "x-order": 1},
        {
            "oneOf": [
                shape | {"type": "object", "additionalProperties": False} for shape in SHAPES
            ],
            "discriminator": {"propertyName": "kind"},
        },
    ],
    ids=["bounds", "format", "pattern", "annotations", "one of"],
)
def test_a_call_fits_the_schemas_that_clients_make(stickler, schema):
    reply = ask(stickler, [user("one")], tools=[tool("tide", x=schema)], tool_choice="required")
    (arguments,) = ports(reply.choices[0].message)
    jsonschema.validate(arguments["x"], schema, format_checker=jsonschema.FormatChecker())
    assert reply.runner["unenforced"] == []


def test_what_cannot_be_enforced_is_listed_or_with_strict_refused(thinker):
    odd = tool("tide", port={"type": "string", "pattern": r"(a+)b\1"})
    (line,) = ask(thinker, [user("one")], tools=[odd], max_tokens=1).runner["unenforced"]
    assert "tide" in line and "pattern" in line
    odd["function"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="pattern"):
        ask(thinker, [user("one")], tools=[odd])


def test_a_pattern_outranks_a_format_that_it_contradicts(stickler):
    clock = {"type": "string", "format": "time", "pattern": r"^[01]\d:[0-5]\d$"}
    tools = [tool("tide", at=clock, id={"type": "string", "format": "uuid4"})]
    tools[0]["function"]["parameters"]["required"] = ["at", "id"]
    reply = ask(stickler, [user("one")], tools=tools, tool_choice="required")
    (arguments,) = ports(reply.choices[0].message)
    assert re.match(clock["pattern"], arguments["at"]) and uuid.UUID(arguments["id"]).version == 4
    assert ["format" in line for line in reply.runner["unenforced"]] == [True]


def test_an_opened_call_outlasts_the_budget_and_a_begun_one_is_finished(thinker):
    opened = len(tool_tokenizer().encode('<think>\nI ask.\n<tool_call>\n{"name"'))
    reply = ask(thinker, [user("one")], tools=TIDE, reasoning_budget=opened)
    assert ports(reply.choices[0].message) == [{"port": "Ayr"}]
    begun = {"role": "assistant", "content": "<tool_call>" + spelt("Oban").removesuffix("}}")}
    reply = ask(
        thinker,
        [user("invents"), begun],
        tools=TIDE,
        continue_final_message=True,
        parallel_tool_calls=False,
    )
    assert ports(reply.choices[0].message) == [{"port": "Oban"}]


def test_no_thinking_starts_without_room_and_no_mark_follows_its_end(thinker):
    marks = set(tool_tokenizer().encode("<think></think>"))
    assert not marks & set(
        ask(thinker, [user("one")], tools=TIDE, max_tokens=2).runner["output_ids"]
    )
    eager = dict.fromkeys(map(str, marks), 100)
    reply = ask(
        thinker,
        [user("muses")],
        reasoning_budget=3,
        max_tokens=12,
        logit_bias=eager | {str(max(marks)): 50},
    )
    assert reply.choices[0].message.content and "think>" not in reply.choices[0].message.content


def test_other_servers_keys_are_honoured_or_listed(thinker):
    hello, usual = [user("hello")], {"max_tokens": 12, "seed": 1, "temperature": 3}

    def text(**keys):
        return ask(thinker, hello, **usual | keys).choices[0].message.model_dump()

    for keys in ({"reasoning_effort": "none"}, {"enable_thinking": False}):
        assert prompt(thinker, hello, **keys) == prompt(thinker, hello) + "<think></think>"
    assert text(options={"temperature": 0}) == text(temperature=0) != text()
    assert text(repeat_penalty=0.1) == text(repetition_penalty=0.1) != text()
    assert text(cache_prompt=True) == text()
    reply = ask(thinker, [user("two") | {"sender": "x"}], tools=TIDE, max_tokens=-1, cache_prompt=1)
    assert reply.runner["ignored_keys"] == ["cache_prompt", "messages[].sender"]
    assert ports(reply.choices[0].message) == [{"port": "Cork"}]


def test_histories_are_put_into_a_form_that_the_template_takes(thinker, stickler):
    result = {"role": "tool", "tool_call_id": '{"port": "Hu', "content": "Error"}
    assert "Hu" in prompt(thinker, [user("a"), called('{"port": "Hu'), result], tools=TIDE)
    greeted = {"role": "assistant", "content": "Hi.", "reasoning": "Greet."}
    assert "<think>Greet.</think>Hi." in prompt(thinker, [user("a"), greeted, user("b")])
    begun = [user("a"), {"role": "assistant", "content": "My colour is"}]
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    assert prompt(thinker, begun, **going_on).endswith("assistant\nMy colour is")
    assert ask(thinker, begun, **going_on, max_tokens=2).usage.completion_tokens > 0

    ids = ['{"port": "Ayr"}', '{"port": "Rye"}']
    results = [
        {"role": "tool", "tool_call_id": id, "content": t}
        for id, t in zip(ids, ["high", "low"], strict=True)
    ]
    text = prompt(stickler, [user("a"), called(*ids), *results], tools=TIDE)
    assert text.index("Ayr") < text.index("high") < text.index("Rye") < text.index("low")
    nullable = [tool("tide", port={"type": ["string", "null"]})]
    assert "tide" in prompt(stickler, [user("a")], tools=nullable)
    joined = prompt(
        stickler, [{"role": "system", "content": "Rules."}, user("Note."), user("Sum.")]
    )
    assert joined == prompt(stickler, [user("Rules.\n\nNote.\n\nSum.")])
    bare = [{"type": "function", "function": {"name": "now"}}]
    assert "now" in prompt(stickler, [user("a")], tools=bare)


def test_a_side_request_leaves_the_chat_in_the_cache(thinker):
    chat = [{"role": "system", "content": "once upon a time " * 8}, user("hello")]
    for messages in (chat, [user("story")], chat):
        usage = ask(thinker, messages, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_a_reply_is_continued_within_its_schema(thinker):
    form = {"type": "json_schema", "json_schema": {"name": "r", "schema": {"const": ["ab", 1]}}}
    keys = {"response_format": form, "continue_final_message": True}
    reply = ask(thinker, [user("a"), {"role": "assistant", "content": '["a'}], **keys)
    assert json.loads('["a' + reply.choices[0].message.content) == ["ab", 1]
    with pytest.raises(openai.BadRequestError, match="fits no schema"):
        ask(thinker, [user("a"), {"role": "assistant", "content": "Well"}], **keys)
