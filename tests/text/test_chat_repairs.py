"""Histories that a template rejects, and begun replies, on model-written templates."""

import random
import re
import time
from dataclasses import dataclass
from functools import cache

import pytest
from test_chat import (
    CONTROLS,
    INSTRUCTIONS,
    NO_SYSTEM,
    PROMPT,
    REASONING,
    random_conversations,
    template_ids,
    turns,
)
from test_chat_tools import BARE, FIND, HERMES, TAGGED, TAGS, tool_tokenizer
from text_support import REAL_TOKENIZERS, real_templates

from llm.text.chat import chat_traits, unverified_format
from llm.text.chat_check import runner_ids
from llm.text.chat_template import Chat, Template, conversation
from llm.text.tokenizer import pack_tokenizer

IN_TURN = """
{%- for m in messages[(messages[0].role == 'system') | int:]
      if m.role != 'tool' and not m.tool_calls %}
  {{- raise_exception('Take turns') if m.role != ['user', 'assistant'][loop.index0 % 2] }}
{%- endfor %}"""
SHORT_IDS = """
{%- for m in messages %}
  {%- for id in ([m.tool_call_id] if m.role == 'tool' else m.tool_calls | map(attribute='id')) %}
    {{- '#' + id if id | length == 9 else raise_exception('Nine characters') }}
  {%- endfor %}
{%- endfor %}"""
SIGNATURES = """
{%- for f in (tools or []) | map(attribute='function') %}{{ f.name + ': ' + f.description }}
  {%- for name, p in f.parameters.properties | items %}{{ name + p.type + p.description }}
  {%- endfor %}
{%- endfor %}"""
NAMES = "{% for m in messages if m.role == 'tool' %}{{ '@' + m.name }}{% endfor %}"
OBJECTS = """
{%- for m in messages %}{% for call in m.tool_calls %}
  {{- call.function.arguments | items | map('first') | join }}
{%- endfor %}{% endfor %}"""
LAST_SYSTEM = """
{{- (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list)[-1:] | join }}
""" + turns("m.content if m.role != 'system' else ''")
# Writes the system prompt only into a user's message that ends the chat.
LATE_SYSTEM = turns(
    "'' if m.role == 'system' else (messages[0].content if loop.last and m.role == 'user'"
    " and messages[0].role == 'system' else '') + m.content"
)


@dataclass(frozen=True)
class Sent(Chat):
    """A chat as the runner takes it from a request."""

    repair: bool = True
    continues: bool = False


class Runner:
    """Skips export's verification of the template, which is slow."""

    def __init__(self, tokenizer):
        self.tokenizer, self.tables = tokenizer, pack_tokenizer(tokenizer)
        self.format = unverified_format(chat_traits(tokenizer))

    def chats(self, chats, now=None):
        return runner_ids(self.format, self.tables, chats, now or time.time())


@cache
def runner_for(template, pipeline="gpt2"):
    runner = Runner(tool_tokenizer(pipeline, template))
    return runner.tokenizer, runner


def calls(*ids, content="", arguments=None):
    functions = [{"name": f"f{id}", "arguments": arguments or {"place": id}} for id in ids]
    made = [{"id": id, "function": f} for id, f in zip(ids, functions, strict=True)]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(id, **keys):
    return {"role": "tool", "tool_call_id": id, "content": f"result {id}"} | keys


def said(roles, texts):
    """A "+" stands between paragraphs, and a "," between messages."""
    return conversation(roles, texts.replace("+", "\n\n").split(","))


ASK, SILENT = said("ua", "q,")
STRICT = IN_TURN + TAGGED
CASES = {
    "users": (STRICT, said("uuau", "a,b,c,d"), said("uau", "a+b,c,d")),
    "replies": (STRICT, said("uaau", "a,b,c,d"), said("uau", "a,b+c,d")),
    "greeting": (STRICT, said("sauu", "a,b,c,d"), said("suau", "a,,b,c+d")),
    "late system": (STRICT, said("uasu", "a,b,c,d"), said("uau", "a,b,c+d")),
    "two systems": (LAST_SYSTEM, said("ssuu", "a,b,c,d"), said("suu", "a+b,c,d")),
    "lost system": (LAST_SYSTEM, said("susu", "a,b,c,d"), said("suuu", "a,b,c,d")),
    "refused system": (NO_SYSTEM + turns(), said("su", "a,b"), said("u", "a+b")),
    "dropped system": (LATE_SYSTEM, said("sua", "a,b,c"), said("ua", "a+b,c")),
    "written system": (LATE_SYSTEM, said("su", "a,b"), said("su", "a,b")),
    "interrupted": (
        STRICT,
        [ASK, calls("1"), result("1"), ASK],
        [ASK, calls("1"), result("1"), SILENT, ASK],
    ),
    "two calls": (
        BARE,
        [ASK, ASK, calls("1", "2", content="Wait."), result("2"), result("1")],
        [ASK, ASK, SILENT | {"content": "Wait."}, calls("1"), result("1"), calls("2"), result("2")],
    ),
    "no names": (
        NAMES + TAGGED,
        [ASK, calls("1", "2"), result("2"), result("1")],
        [ASK, calls("1", "2"), result("2", name="f2"), result("1", name="f1")],
    ),
    "broken arguments": (
        OBJECTS + TAGGED,
        [ASK, calls("1", arguments='{"pla'), result("1")],
        [ASK, calls("1", arguments={"arguments": '{"pla'}), result("1")],
    ),
    "no tools": (
        turns(),
        [ASK, calls("1"), result("1")],
        conversation("uau", ["q", '{"name":"f1","arguments":{"place":"1"}}', "result 1"]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_history_gets_only_the_repairs_that_it_needs(name):
    template, sent, repaired = CASES[name]
    tokenizer, runner = runner_for(template + PROMPT)
    (ids,) = runner.chats([Sent(sent)])
    assert ids == template_ids(tokenizer, repaired)


def test_ids_of_calls_are_mapped_stably():
    tokenizer, runner = runner_for(SHORT_IDS + TAGGED)
    first = [ASK, calls("call_1", "Ab3456789"), result("Ab3456789"), result("call_1")]
    old = [calls("x"), result("x")]
    del old[0]["tool_calls"][0]["id"], old[1]["tool_call_id"]
    answers = runner.chats([Sent(first), Sent(first + old)])
    before, after = (re.findall(r"#([0-9A-Za-z]+)", tokenizer.decode(ids)) for ids in answers)
    assert before == [before[0], "Ab3456789", "Ab3456789", before[0]] == after[:4]
    assert after[4] == after[5] not in before


def test_tools_get_the_keys_that_a_template_needs():
    tokenizer, runner = runner_for(SIGNATURES + TAGGED)

    def offering(**function):
        return [{"type": "function", "function": {"name": "now"} | function}]

    def taking(place):
        parameters = {"type": "object", "properties": {"place": place}, "required": []}
        return offering(description="Tells.", parameters=parameters)

    bare, vague = runner.chats([Sent([ASK], offering()), Sent([ASK], taking({}))])
    empty = offering(description="", parameters={"type": "object", "properties": {}})
    assert bare == template_ids(tokenizer, [ASK], tools=empty)
    assert vague == template_ids(tokenizer, [ASK], tools=taking({"type": "any", "description": ""}))


def disorderly_history(rng, typed=""):
    """Messages in any order, and the texts that must reach the model."""
    messages, texts = [], []

    def text(extra=""):
        texts.append(f"w{len(texts)}x{extra}")
        return texts[-1]

    for role in rng.choices("suuaac", k=rng.randint(1, 7)):
        if role != "c":
            messages += conversation(role, [text(typed if role == "u" else "")])
            continue
        ids = [text() for _ in range(rng.randint(1, 3))]
        messages.append(calls(*ids, arguments=rng.choice([None, "{" + ids[0]])))
        messages += [result(id, content=text(typed)) for id in rng.sample(ids, len(ids))]
    return messages, texts


def assert_nothing_is_lost(tokenizer, runner, count):
    """Returns how many histories needed a repair."""
    tools = FIND if isinstance(runner.format["tools"], dict) else None
    histories = [disorderly_history(random.Random(seed)) for seed in range(count)]
    chats = [Sent(messages, tools) for messages, _ in histories]
    template, repaired = Template(tokenizer), 0
    answers = runner.chats(chats, template.now.timestamp())
    for (messages, texts), chat, ids in zip(histories, chats, answers, strict=True):
        assert isinstance(ids, list), (ids, messages)
        assert all(text in tokenizer.decode(ids) for text in texts), messages
        theirs = template.try_render(chat)
        usable = tools or not any(message["role"] == "tool" for message in messages)
        if usable and all(text in theirs for text in texts):
            assert ids == tokenizer.encode(theirs, add_special_tokens=False), messages
        else:
            repaired += 1
    return repaired


@pytest.mark.parametrize(
    "template",
    [SHORT_IDS + NAMES + OBJECTS + STRICT, BARE, IN_TURN + INSTRUCTIONS, LAST_SYSTEM],
    ids=["strict", "bare", "instructions", "last-system"],
)
def test_any_history_arrives_whole_and_forges_no_token(template):
    tokenizer, runner = runner_for(template)
    assert 10 < assert_nothing_is_lost(tokenizer, runner, 60) < 60

    def guarded_tokens(typed):
        guarded = tokenizer.convert_tokens_to_ids(CONTROLS + TAGS)
        chats = [Sent(disorderly_history(random.Random(seed), typed)[0]) for seed in range(30)]
        return [[id for id in ids if id in guarded] for ids in runner.chats(chats)]

    assert guarded_tokens("".join(CONTROLS + TAGS)) == guarded_tokens("")


def assert_replies_go_on(tokenizer, runner, conversations):
    answers = runner.chats([Sent(messages, continues=True) for messages in conversations])
    options = {"continue_final_message": True, "chat_template": Template(tokenizer).source()}
    for messages, ids in zip(conversations, answers, strict=True):
        assert ids == template_ids(tokenizer, messages, False, **options)


@pytest.mark.parametrize("template", [turns(), INSTRUCTIONS, REASONING], ids=range(3))
def test_a_begun_reply_has_the_ids_of_transformers(template):
    tokenizer, runner = runner_for(template, "metaspace-first")
    begun = [m for m in random_conversations(60, ()) if m[-1]["role"] == "assistant"]
    begun += [conversation("ua", ["q", text]) for text in ("", "It is ", "It is\u3000\n")]
    assert_replies_go_on(tokenizer, runner, begun)
    (ids,) = runner.chats([Sent(conversation("ua", ["q", "It is <|close|>"]), continues=True)])
    assert tokenizer.convert_ids_to_tokens(ids[-1]) != "<|close|>"


def test_only_a_reply_without_calls_can_go_on():
    _, runner = runner_for(TAGGED)
    asked, called = runner.chats([Sent(m, continues=True) for m in ([ASK], [ASK, calls("1")])])
    assert "is not the assistant's" in asked and "has tool calls" in called


@pytest.mark.real
@pytest.mark.parametrize("source", [s for s in REAL_TOKENIZERS if not s.endswith(".json")])
def test_real_templates(source):
    tokenizer, templates = real_templates(source)
    for name, tokenizer.chat_template in templates.items():
        runner = Runner(tokenizer)
        if "cannot read calls" in runner.format["tools"]:
            runner.format["tools"] = HERMES  # its histories can be written all the same
        print(f"\n{source} {name}: {assert_nothing_is_lost(tokenizer, runner, 300)} repaired")
        begun = [conversation("uaua", [*"abc", text]) for text in ("It is", "It is ")]
        assert_replies_go_on(tokenizer, runner, begun)
