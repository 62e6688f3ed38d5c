"""Makes the manifest's `text.chat` from a model's own Jinja template, and verifies it."""

from dataclasses import asdict
from functools import cache
from itertools import chain, groupby, product
from typing import Any

from llm.base import console
from llm.base.limits import TOO_DEEP, too_deep
from llm.errors import UserError
from llm.runtime.native import NotBuiltError
from llm.text.chat_check import first_differences
from llm.text.chat_template import Chat, MismatchError, Template, conversation
from llm.text.chat_traits import Traits, find_traits
from llm.text.chat_tree import template_tree
from llm.text.controls import reserved_ids


def chat_traits(tokenizer: Any) -> Traits | None:
    """None for a base model."""
    try:
        return find_traits(Template(tokenizer)) if tokenizer.chat_template else None
    except MismatchError as error:
        raise _refusal(str(error)) from None


def chat_format(traits: Traits, tables: bytes) -> dict[str, Any]:
    """Raises UserError unless the runner, with the tokenizer's `tables`, gives the same ids.

    If only tools differ, the runner will refuse those. If only system prompts do, it will put them
    before the first user message.
    """
    chat = unverified_format(traits)
    if too_deep({"text": {"chat": chat}}):
        raise _refusal(TOO_DEEP)
    try:
        differences = first_differences(traits, chat, tables)
    except MismatchError as error:
        raise _refusal(str(error)) from None
    except NotBuiltError as error:  # a checkout can export before it has a runner
        console.warn(f"the chat template is not verified, since {error.cause}: {error.fix}")
        return chat
    if why := differences.get("plain"):
        raise _refusal(why)
    if why := differences.get("system"):
        console.warn(
            "the runner will put a system prompt before the first user message, "
            f"as it cannot reproduce the template's own: {why}"
        )
        chat["system"] = False
    if why := differences.get("tools"):
        console.warn(f"the runner will refuse tools, as it cannot reproduce them: {why}")
        chat["tools"] = why
    return chat


def unverified_format(traits: Traits) -> dict[str, Any]:
    template, tools, thinking = traits.template, traits.tools, traits.thinking
    plain, with_tools = template.source(), template.source(tools=True)
    return {
        "template": template_tree(plain),
        "tool_template": template_tree(with_tools) if with_tools != plain else None,
        "tokens": template.tokenizer.special_tokens_map,
        "system": traits.system,
        "thinking_switch": traits.thinking_switch,
        "thinking": {"open": thinking[0], "close": thinking[1]} if thinking else None,
        "tools": tools if isinstance(tools, str) else asdict(tools),
        "forgets_calls": traits.forgets_calls,
        "reserved_ids": reserved_ids(traits),
        "printable": _printable_changes(),
    }


def _refusal(why: str) -> UserError:
    return UserError(
        f"the runner cannot reproduce this chat template: {why}",
        "give the checkpoint its base model's template, or remove the template "
        "(chat_template.jinja, or chat_template in tokenizer_config.json) and write the format "
        "into your prompts",
    )


@cache
def _printable_changes() -> list[int]:
    """Where `str.isprintable` changes. A template that prints a dict escapes text by it."""
    characters = map(chr, chain(range(0x40000), range(0xE0000, 0xE1000)))  # the rest is unassigned
    return [ord(next(run)) for _, run in groupby(characters, str.isprintable)][1:]


def prefix_id(tokenizer: Any) -> int:
    """The token that is computed at export: the template's first, else BOS, else end-of-text."""
    candidates = (
        _first_template_id(tokenizer),
        tokenizer.bos_token_id,
        tokenizer.get_added_vocab().get("<|endoftext|>"),
        tokenizer.eos_token_id,
    )
    for candidate in candidates:
        if candidate is not None:
            return int(candidate)
    raise UserError(
        "the tokenizer has no chat template, BOS or end-of-text token to start a sequence with",
        "set bos_token or eos_token in tokenizer_config.json",
    )


def bos_id(tokenizer: Any) -> int | None:
    """The token that the tokenizer puts before a text. Many name a BOS, and never add it."""
    first, own = (tokenizer.encode("a", add_special_tokens=add)[:1] for add in (True, False))
    return int(first[0]) if first != own else None


def _first_template_id(tokenizer: Any) -> int | None:
    """None unless every conversation starts with the same token."""
    if not tokenizer.chat_template:
        return None
    template, firsts = Template(tokenizer), set()
    for roles, text in product(("u", "su"), ("a", "Z", " 1", "\n", "?")):
        chat = template.try_render(Chat(conversation(roles, [text, text])))
        firsts.update(tokenizer.encode(chat, add_special_tokens=False)[:1])
    return firsts.pop() if len(firsts) == 1 else None
