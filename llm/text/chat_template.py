"""A model's Jinja chat template as `transformers` renders it: the reference for the runner."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from llm.errors import UserError

Message = dict[str, Any]

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_STOPPED_CLOCK = "{% macro strftime_now(format) %}{{ printed_times[format] }}{% endmacro %}\n"


class MismatchError(Exception):
    """The template does something that the runner cannot."""


class RefusedError(MismatchError):
    """The template fails on a conversation."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prompt: bool = True  # `add_generation_prompt`
    thinking: bool | None = None  # `enable_thinking`

    def __str__(self) -> str:
        turns = (f"{m['role']}: {m['content'][:40]!r}" for m in self.messages)
        return f"[{', '.join(turns)}]" + " with tools" * bool(self.tools)


def conversation(roles: str, texts: Sequence[str]) -> list[Message]:
    """Such as "suau", for a system prompt, the user, the assistant and the user."""
    return [{"role": _ROLES[r], "content": text} for r, text in zip(roles, texts, strict=False)]


class Template:
    """Its clock stands still, so that renderings can be compared."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.now = datetime.now().replace(microsecond=0)
        self._preamble = ""
        # Some templates loop over `tools` without asking whether there are any.
        if not self.try_render(Chat(conversation("u", ["Hello"]))):
            self._preamble = "{% set tools = tools or [] %}\n"

    def source(self, tools: bool = False) -> str:
        try:
            return self._preamble + str(
                self.tokenizer.get_chat_template(tools=[] if tools else None)
            )
        except ValueError:
            raise RefusedError("there are several templates, and none is named default") from None

    def render(self, chat: Chat) -> str:
        source = self.source(chat.tools is not None)
        variables: dict[str, Any] = (
            {} if chat.thinking is None else {"enable_thinking": chat.thinking}
        )
        try:
            if "strftime_now" in source:
                times = {text: self.now.strftime(text) for text in self.strings if "%" in text}
                source, variables["printed_times"] = _STOPPED_CLOCK + source, times
            text: str = self.tokenizer.apply_chat_template(
                chat.messages,
                chat.tools,
                chat_template=source,
                add_generation_prompt=chat.prompt,
                tokenize=False,
                **variables,
            )
            text.encode()  # fails on a lone surrogate, which the runner would not load
        except UserError:  # it ran too long
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise RefusedError(f"it fails on {chat}: {error}") from None
        return text

    def try_render(self, chat: Chat) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(chat)
        except RefusedError:
            return ""

    @cached_property
    def strings(self) -> list[str]:
        """The string constants in the source: whatever it looks for in a message is among them."""
        found = set()
        for source in {self.source(), self.source(tools=True)}:
            with suppress(jinja2.TemplateSyntaxError):  # rendering reports that
                tokens = jinja2.Environment().lexer.tokenize(source)
                found |= {token.value for token in tokens if token.type == "string"}
        return sorted(found)
