"""Checks that the runner's own evaluator gives the ids of `apply_chat_template`."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, product, zip_longest
from pathlib import Path
from typing import Any

from llm.checkpoint.tokenizer.vocabularies import SYMBOL_MARK
from llm.runtime.native import chat_ids_path
from llm.text.chat_template import Chat, Message, MismatchError, conversation
from llm.text.chat_traits import ToolFormat, Traits, tool, tool_turns

_AWKWARD_TEXTS = [
    "Hello.",
    "",
    " ",
    "\n\n",
    " \n\tOne two.\t\n ",
    "\n \u3000\x1fÜber\r\n\r\n100% {{ 你好 }} \\n &<b>'\"\x85\xa0\u200d😀 \n",
    "<think>\nWhy.\n</think>\n\nSo.",
    "a<think>b<think>\n \nc\n \n</think>d</think>\n \ne \n",
    "a</think> b",
    "<think>\nCut short",
    "<think></think>",
    "A long message. " * 700,
]
_SETTINGS = list(product((True, False), (None, True, False)))  # the prompt, and thinking


def runner_ids(
    chat: dict[str, Any], tables: bytes, chats: Sequence[Chat], time: float
) -> list[list[int] | str]:
    """For each of `chats` the ids, or why the runner refuses it."""
    lines = "".join(json.dumps(vars(sample) | {"time": int(time)}) + "\n" for sample in chats)
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "tables"), Path(folder, "chat")
        files[0].write_bytes(tables)
        files[1].write_text(json.dumps(chat))
        done = subprocess.run([chat_ids_path(), *files], input=lines.encode(), capture_output=True)
    if done.returncode:
        raise MismatchError(f"it cannot be loaded: {done.stderr.decode(errors='replace')}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def first_differences(traits: Traits, chat: dict[str, Any], tables: bytes) -> dict[str, str]:
    """For "plain", "system" and "tools" conversations, the first that the runner gets wrong."""
    template, tokenizer = traits.template, traits.template.tokenizer
    controls = [
        token.content.removeprefix(SYMBOL_MARK)
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.special or id in chat["reserved_ids"]
    ]
    # A control token in a message stays text here, and so differs by design.
    words = [word for word in template.strings if not any(mark in word for mark in controls)]
    samples = []
    for kind, written in _samples(chat, words, controls):
        sample = _without_untrusted_marks(written, traits.marks)
        # What the template refuses has no right ids.
        if text := template.try_render(_with_calls_in_content(sample, traits)):
            samples.append((kind, sample, text))
    answers = runner_ids(
        chat, tables, [sample for _, sample, _ in samples], template.now.timestamp()
    )
    found: dict[str, str] = {}
    for (kind, sample, text), ids in zip(samples, answers, strict=True):
        if kind in found:
            continue
        if isinstance(ids, str):
            found[kind] = ids
        elif ids != (expected := tokenizer.encode(text, add_special_tokens=False, verbose=False)):
            first = next(i for i, (a, b) in enumerate(zip_longest(ids, expected)) if a != b)
            theirs, ours = (
                tokenizer.decode(x[max(0, first - 6) : first + 12]) for x in (expected, ids)
            )
            found[kind] = f"for {sample} it writes {theirs!r} where the runner would write {ours!r}"
    return found


def _without_untrusted_marks(chat: Chat, marks: set[str]) -> Chat:
    """Such marks stay text in the runner, so they differ from `transformers` by design."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        if isinstance(value, str):
            for mark in sorted(marks):
                value = value.replace(mark, f"{mark[0]} {mark[1:]}")
        return value

    messages = [cleaned(m) if m["role"] in ("user", "tool") else m for m in chat.messages]
    return replace(chat, messages=messages, tools=cleaned(chat.tools))


def _with_calls_in_content(chat: Chat, traits: Traits) -> Chat:
    """The history as users of `transformers` must write it, if the template leaves calls out."""
    form = traits.tools
    if not traits.forgets_calls or not isinstance(form, ToolFormat):
        return chat

    def spelt(message: Message) -> Message:
        lines = [message["content"]] if message["content"] else []
        for call in message.get("tool_calls", []):
            function = call["function"]
            fields = {"name": function["name"], form.arguments_key: function["arguments"]}
            lines += [form.open, json.dumps(fields, ensure_ascii=False), form.close]
        return message | {"content": "\n".join(lines)}

    return replace(chat, messages=[spelt(message) for message in chat.messages])


def _samples(
    chat: dict[str, Any], words: list[str], controls: list[str]
) -> Iterator[tuple[str, Chat]]:
    awkward = [text for text in _AWKWARD_TEXTS if not any(mark in text for mark in controls)]
    rows = [(awkward[:1] * 8, setting) for setting in _SETTINGS]
    mixed = [(awkward * 8)[i : i + 8] for i in range(len(awkward))]
    rows += zip(mixed + [[text] * 8 for text in awkward + words], cycle(_SETTINGS))
    systems = ["", "s"] if chat["system"] else [""]
    for (texts, setting), system in product(rows, systems):
        for shape in ("u", "uaua"):
            messages = conversation(system + shape + "u" * (setting[0] and shape != "u"), texts)
            if shape != "u" and texts[0] != texts[1]:
                messages[len(system) + 3]["reasoning_content"] = texts[7]
            yield "system" if system else "plain", Chat(messages, None, *setting)
        if isinstance(chat["tools"], dict):
            parameter = {"type": "string", "description": texts[2], "enum": [texts[3], None]}
            tools = [tool("find", texts[4], parameter), tool("count", "", {"type": "integer"})]
            arguments: Any = {"place": texts[5], "more": [1, -2.5, 1e-7, True, None, {}]}
            results = texts[6 : 7 + chat["tools"]["parallel"]]
            messages = conversation(system + "u", texts) + tool_turns(
                "find", arguments, texts[1], results
            )
            yield (
                "tools",
                Chat(messages + conversation("au" * bool(system), texts), tools, *setting),
            )
