"""The float model's tool calls, as a user of `transformers` gets them.

Neither the prompt nor the calls come from the runner's code, so that a fault there shows too.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llm.artifact.manifest import TextRecord
from llm.quality.measure.float_decoding import Task, decode
from llm.quality.measure.reference import Reference
from llm.quality.measure.requests import Request
from llm.quality.measure.written_calls import Call, call_opening, read_calls
from llm.simulation.model import Model
from llm.text.chat_template import Chat, Message, Template


@dataclass(frozen=True)
class Answer:
    calls: list[Call]
    text: str  # the whole reply, with its marks
    ids: list[int]
    stopped: bool  # by itself, and not at the limit


class FloatChat:
    def __init__(self, reference: Reference, model: Model, text: TextRecord) -> None:
        assert text.chat
        self._reference, self._config, self._text = reference, model.config, text
        self._tokenizer = model.checkpoint.tokenizer()
        self._template = Template(self._tokenizer)
        self._tools, self._thinking = text.chat["tools"], text.chat["thinking"]
        marks = [self._tools[key] for key in ("open", "close", "arguments_key")]
        marks += (self._thinking or {}).values()
        self._unprinted = {
            id
            for id, token in self._tokenizer.added_tokens_decoder.items()
            if token.special and not any(token.content in mark for mark in marks)
        }.union(text.stop_ids)

    def prompt(self, request: Request) -> list[int]:
        body = request.body
        thinking = body.get("chat_template_kwargs", {}).get("enable_thinking")
        chat = Chat([*map(plain_message, body["messages"])], body["tools"], thinking=thinking)
        return self._encode(self._template.render(chat))

    def spell(self, ids: Sequence[int]) -> str:
        """A reply's text, with no control tokens but the marks of calls and reasoning."""
        printed = [id for id in ids if id not in self._unprinted]
        return str(self._tokenizer.decode(printed, clean_up_tokenization_spaces=False))

    def answer(self, requests: Sequence[Request], drafts: Sequence[list[int]]) -> list[Answer]:
        """Greedy and unconstrained. `drafts` has a build's replies, which only save time.

        A reply that lacks the call that `tool_choice` demands is written again from its opening.
        """
        tasks = [
            Task(self.prompt(request), request.body["max_tokens"], draft, request.preamble)
            for request, draft in zip(requests, drafts, strict=True)
        ]
        replies = decode(self._reference, self._config, self._text, tasks)
        again = {}
        for i, (request, task) in enumerate(zip(requests, tasks, strict=True)):
            if start := self._forced_start(request, task.prompt, replies[i]):
                replies[i] = start[: task.max_tokens]
                if (left := task.max_tokens - len(start)) > 0:
                    draft = task.draft[len(start) :]
                    again[i] = replace(
                        task, prompt=task.prompt + start, max_tokens=left, draft=draft
                    )
        if again:
            rests = decode(self._reference, self._config, self._text, [*again.values()])
            for i, rest in zip(again, rests, strict=True):
                replies[i] += rest
        return [
            self._read(request, task.prompt, ids)
            for request, task, ids in zip(requests, tasks, replies, strict=True)
        ]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _read(self, request: Request, prompt: list[int], ids: list[int]) -> Answer:
        text = self.spell(ids)
        calls = read_calls(self._split(prompt, text)[1] or "", self._tools, request.body["tools"])
        if _named_tool(request) or request.body.get("parallel_tool_calls") is False:
            del calls[1:]
        return Answer(calls, text, ids, ids[-1] in self._text.stop_ids)

    def _split(self, prompt: list[int], text: str) -> tuple[str, str | None]:
        """The reasoning with its marks, and the rest; None if the reasoning never ends."""
        if not self._thinking:
            return "", text
        open, close = self._thinking["open"], self._thinking["close"]
        if not (self.spell(prompt).rstrip().endswith(open) or text.lstrip().startswith(open)):
            return "", text
        thought, mark = text.partition(close)[0], self._tools["open"]
        if mark and any(read_calls(thought, self._tools)):  # a call ends it too
            before = thought.rpartition(mark)[0]
            while any(read_calls(before, self._tools)):
                before = before.rpartition(mark)[0]
            return before, text.removeprefix(before)
        if close not in text:
            return text, None
        rest = text.partition(close)[2].lstrip()
        return text.removesuffix(rest), rest

    def _forced_start(self, request: Request, prompt: list[int], ids: list[int]) -> list[int]:
        """The reply's reasoning and the opening of a call, or nothing if the reply may stand."""
        name = _named_tool(request)
        if not name and request.body.get("tool_choice") != "required":
            return []
        answer = self._read(request, prompt, ids)
        reasoning, rest = self._split(prompt, answer.text)
        if rest is None or (answer.calls and name in (None, answer.calls[0]["name"])):
            return []
        return self._encode(reasoning + call_opening(self._tools, name))


def _named_tool(request: Request) -> str | None:
    choice = request.body.get("tool_choice")
    return choice["function"]["name"] if isinstance(choice, dict) else None


def plain_message(given: Message) -> Message:
    """From OpenAI's format to that of `transformers`, where a call's arguments are an object."""
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if isinstance(content := message.setdefault("content", ""), list):
        message["content"] = "\n".join(part["text"] for part in content)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [call | {"function": _function(call["function"])} for call in calls]
    return message


def _function(given: Mapping[str, Any]) -> Call:
    arguments = given["arguments"]
    parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    return {"name": given["name"], "arguments": parsed}
