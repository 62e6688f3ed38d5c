"""Which added tokens frame a conversation, and which are a fine-tune's own words."""

import re
from collections.abc import Sequence
from typing import Any

from llm.base.console import warn
from llm.checkpoint.tokenizer.vocabularies import SYMBOL_MARK
from llm.text.chat_traits import Traits

# The special tokens that the supported families are published with.
_STOCK = re.compile(
    r"""<(/?s|unk|pad|mask)>
    # Qwen
    | <\|(endoftext|im_(start|end)|(object_ref|box|quad|vision)_(start|end)
        |(vision|image|video)_pad|fim_\w+|repo_name|file_sep)\|>
    # Llama 3
    | <\|(begin_of_text|end_of_text|(start|end)_header_id|eo[mt]_id|python_tag|step_id|image
        |finetune_right_pad_id|reserved_special_token_\d+)\|>
    # SmolLM2
    | <(repo_?name|file_sep|filename|gh_stars|issue_(start|comment|closed)|empty_output
        |jupyter_(start|text|code|output|script))>
    # Mistral
    | \[/?(INST|AVAILABLE_TOOLS|TOOL_(CALLS|RESULTS|CONTENT)|SYSTEM_PROMPT|PREFIX|MIDDLE|SUFFIX
        |IMG(_BREAK|_END)?|control_\d+)\] | <SPECIAL_\d+>
    # Granite. Its <tools>, <documents> and <schema> are meant to be written in a system prompt.
    | <\|((start|end)_of_(role|plugin)|unused_\d+)\|> | <think_(on|off)>
    # DeepSeek
    | <｜.+｜>""",
    re.VERBOSE,
)


def reserved_ids(traits: Traits) -> list[int]:
    """Added tokens that mark turns but are not flagged as special, as in some fine-tunes."""
    return sorted(
        id
        for id, token in traits.template.tokenizer.added_tokens_decoder.items()
        if not token.special
        and (text := token.content.removeprefix(SYMBOL_MARK)) in traits.frame
        and text not in traits.marks
        and re.fullmatch(r"<.+>|\[.+\]", text)
    )


def with_turn_ends(stop_ids: Sequence[int], traits: Traits | None) -> list[int]:
    """Adds the token with which the template ends a reply, which fine-tunes often leave unnamed."""
    if traits is None:
        return list(stop_ids)
    reserved = reserved_ids(traits)
    marks = {
        token.content.removeprefix(SYMBOL_MARK): id
        for id, token in traits.template.tokenizer.added_tokens_decoder.items()
        if token.special or id in reserved
    }
    ends = []
    for text in traits.after_reply:
        if found := [
            (text.index(mark), -len(mark), id) for mark, id in marks.items() if mark in text
        ]:
            ends.append(min(found)[2])
    if not ends:
        warn(
            f"the chat template follows a reply with {traits.after_reply[0]!r}, which holds no "
            "special token: if replies run on, give the runner that text with --stop"
        )
    return list(dict.fromkeys([*stop_ids, *ends]))


def own_special_ids(
    tokenizer: Any, traits: Traits | None, framing: Sequence[int]
) -> dict[int, str]:
    """The special tokens that a fine-tune added to read and write, with their text.

    They are those that have no role, mark no turn, are not among the `framing` ids, and are not
    stock. Nothing in a tokenizer's files says who added a token.
    """
    named = {getattr(tokenizer, role) for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    return {
        id: text
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.special
        and id not in framing
        and (text := token.content) not in named
        and (traits is None or text not in traits.frame or text in traits.reply_tags)
        and not _STOCK.fullmatch(text)
    }
