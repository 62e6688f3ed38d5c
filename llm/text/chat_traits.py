"""What a chat template writes around messages, reasoning and tool calls, found by rendering it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from llm.text.chat_template import Chat, Message, MismatchError, Template, conversation

THINK_TAGS = ("<think>", "</think>")
# With THINK_TAGS, these are the marks that runner_cpp/src/prompt/chat.cpp knows for every model.
_TOOL_TAGS = (
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<tools>",
    "</tools>",
)

# Messages that no template holds itself, and that none rewrites.
_MARKS = [f"90715{i}3" for i in range(8)]
_ANY_MARK = re.compile("|".join(_MARKS))
_TOOL, _ARGUMENTS = "find_qzx", {"place": "qZx"}
_MARK = r"(?:<[^<>\s]+>|\[[^\[\]\s]+\])"  # such as <|call|> or [TOOL_CALLS]


@dataclass(frozen=True)
class ToolFormat:
    """A call is `open`, the call in its syntax, and `close`."""

    open: str
    close: str
    arguments_key: str
    parallel: bool
    syntax: str = "object"


@dataclass(frozen=True)
class Traits:
    template: Template
    system: bool  # whether a system prompt reaches the text
    thinking_switch: bool
    thinking: tuple[str, str] | None
    tools: ToolFormat | str  # or why there is none
    forgets_calls: bool  # it takes tools, but leaves `tool_calls` out of the history
    frame: str  # the fixed text around messages
    after_reply: list[str]  # the fixed text before the next message, and at the end of a chat

    @property
    def reply_tags(self) -> set[str]:
        """What the model writes within a reply. These mark no turn, wherever else they stand."""
        calls = (self.tools.open, self.tools.close) if isinstance(self.tools, ToolFormat) else ()
        return {*THINK_TAGS, *(self.thinking or ()), *calls}

    @property
    def marks(self) -> set[str]:
        """The tags of calls, results and reasoning. From a user or a tool they stay text."""
        return {*self.reply_tags, *_TOOL_TAGS} - {""}


def tool(name: str, description: str, parameter: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"place": parameter}, "required": ["place"]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def tool_turns(name: str, arguments: Any, content: str, results: list[str]) -> list[Message]:
    """The assistant's message with a call for each result, and then those results."""
    ids = [f"call0000{i}" for i in range(len(results))]  # Mistral insists on 9 characters
    function = {"name": name, "arguments": arguments}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    return [{"role": "assistant", "content": content, "tool_calls": calls}] + [
        {"role": "tool", "tool_call_id": id, "name": name, "content": result}
        for id, result in zip(ids, results, strict=True)
    ]


_TOOLS = [tool(_TOOL, "Finds a place.", {"type": "string", "description": "Its name."})]


def find_traits(template: Template) -> Traits:
    """Raises RefusedError if the template fails on the simplest conversation."""
    template.render(Chat(conversation("u", _MARKS)))
    system = _MARKS[0] in template.try_render(Chat(conversation("su", _MARKS)))
    # With a system prompt of its own, the frame holds no default one that might name a token.
    shapes = [("s" * system + "uau", True), ("s" * system + "uaua", False), ("u", True)]
    texts = {
        (shape, thinking): template.try_render(
            Chat(conversation(shape, _MARKS), None, prompt, thinking)
        )
        for (shape, prompt), thinking in product(shapes, (None, True, False))
    }
    frame = [text for (shape, _), text in texts.items() if shape != "u"]
    after_reply = [
        _ANY_MARK.split(texts[shape, None].partition(_MARKS[shape.rindex("a")])[2])[0]
        for shape, _ in shapes[:2]
    ]
    tools: ToolFormat | str
    try:
        tools, forgets_calls, around_result = _find_tools(template)
        frame.append(around_result)
    except MismatchError as error:
        tools, forgets_calls = str(error), False
    switch = any(text != texts[shape, None] for (shape, _), text in texts.items())
    thinking = _find_thinking(template)
    return Traits(
        template, system, switch, thinking, tools, forgets_calls, "\n".join(frame), after_reply
    )


def _find_thinking(template: Template) -> tuple[str, str] | None:
    user, reply = conversation("ua", _MARKS)
    text = template.try_render(Chat([user, reply | {"reasoning_content": _MARKS[2]}], prompt=False))
    if found := re.search(rf"(<[^<>\s]+>)\s*{_MARKS[2]}\s*(</[^<>\s]+>)", text):
        return found[1], found[2]
    added = "".join(template.tokenizer.get_added_vocab())
    return THINK_TAGS if any(tag in template.source() + added for tag in THINK_TAGS) else None


def _find_tools(template: Template) -> tuple[ToolFormat, bool, str]:
    """The format, whether the history lacks the calls, and the fixed text around a result."""

    def render(*messages: Message, prompt: bool = False) -> str:
        return template.render(Chat([*conversation("u", _MARKS), *messages], _TOOLS, prompt))

    offer = render(prompt=True)
    if _TOOL not in offer:
        raise MismatchError("its chat template has no place for their definitions")
    call, result = tool_turns(_TOOL, _ARGUMENTS, "", [_MARKS[2]])
    answered = render(call, result, prompt=True)
    if _MARKS[2] not in answered:
        raise MismatchError("its chat template has no place for their results")
    around_result = answered.rpartition(_MARKS[0])[2].rpartition(_ARGUMENTS["place"])[2]

    called = render(call).rpartition(_MARKS[0])[2]
    if _ARGUMENTS["place"] not in called:
        # SmolLM3 only tells the model how to call, in the words of Hermes.
        if not re.search(r'<tool_call>\s*\{"name":[^{}]*"arguments":', offer):
            raise MismatchError("its chat template does not show how a call is written")
        return ToolFormat("<tool_call>", "</tool_call>", "arguments", True), True, around_result
    plain = render({"role": "assistant", "content": _MARKS[1]}).rpartition(_MARKS[0])[2]
    form = _read_call(called, plain)
    twice = [*conversation("u", _MARKS), tool_turns(_TOOL, _ARGUMENTS, "", ["", ""])[0]]
    calls = template.try_render(Chat(twice, _TOOLS, prompt=False)).count(_ARGUMENTS["place"])
    return replace(form, parallel=bool(form.open) and calls == 2), False, around_result


def _read_call(called: str, plain: str) -> ToolFormat:
    """The format, from a reply that is a call and one that is a mark."""
    head, _, tail = plain.partition(_MARKS[1])
    for syntax, key, start, end in _call_bodies(called):
        before = called[:start].rstrip()
        close = called[end:].rstrip().removesuffix(tail.strip()).strip()
        open = close.replace("/", "", 1)
        if open != close and before.endswith(open):  # a pair of tags
            return ToolFormat(open, close, key, False, syntax)
        if close or not before.startswith(head.rstrip()):
            continue
        open = before.removeprefix(head.rstrip()).strip()
        if re.fullmatch(_MARK, open) or (open, syntax) == ("", "object"):
            return ToolFormat(open, "", key, False, syntax)
    shown = called.removeprefix(head).strip()[:200]
    raise MismatchError(f"the runner cannot read calls as its chat template writes them: {shown!r}")


def _call_bodies(called: str) -> Iterator[tuple[str, str, int, int]]:
    """Each reading of the sample call: its syntax, `arguments_key`, start and end."""
    ((parameter, value),) = _ARGUMENTS.items()
    tags = rf"<function={_TOOL}>\s*<parameter={parameter}>\n?{value}\n?</parameter>\s*</function>"
    if found := re.search(tags, called):
        yield "tags", "arguments", *found.span()
    # The runner has the model leave out an id between the name and the arguments.
    named = rf'{_TOOL}(?:{_MARK}\w+)?({_MARK})\{{"{parameter}": ?"{value}"\}}'
    if found := re.search(named, called):
        yield "named", found[1], *found.span()
    for bracket in re.finditer(r"[\[{]", called):
        with suppress(ValueError, AttributeError):  # no JSON starts here, or other JSON does
            whole, end = json.JSONDecoder().raw_decode(called, bracket.start())
            is_list = isinstance(whole, list)
            (call,) = whole if is_list else [whole]
            (key,) = call.keys() - ({"name", "id"} if is_list else {"name"})
            if (call.get("name"), call[key]) == (_TOOL, _ARGUMENTS):
                yield "list" if is_list else "object", key, bracket.start(), end
