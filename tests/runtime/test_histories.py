"""Truncation, warm prompts and repairs through Python and the command, on the emulator."""

import json

import pytest
from paths import GOLDEN
from runner_support import refusal, rewritten, turns

import llm
from llm.artifact.container import read_trailer
from llm.errors import UserError

PTE = GOLDEN / "format1.pte"
ASKED = {"role": "user", "content": "hello world"}
LONG = [ASKED, {"role": "assistant", "content": "once upon a time"}] * 20 + [ASKED]
SIDE = [{"role": "user", "content": "water"}]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("keeps", [True, False])
def test_a_long_chat_is_cut_and_outlasts_a_side_request(keeps):
    requests = [{"messages": messages, "max_tokens": 1} for messages in (LONG, SIDE, LONG)]
    with llm.Session(PTE, truncation="auto", cache_mb=None if keeps else 0) as session:
        replies = [session.chat(**request) for request in requests]
        with pytest.raises(UserError, match="prompt is too long"):
            session.chat(LONG, truncation="disabled")
    first, _, again = replies
    assert first["runner"]["dropped_messages"] > 0 and first["choices"] == again["choices"]
    assert (cached(again) == again["usage"]["prompt_tokens"] - 1) == keeps

    flags = ["--truncation", "auto", "--cache-mb", int(keeps), "--request", "-"]
    lines = turns(PTE, *flags, stdin="\n".join(map(json.dumps, requests)))
    assert [line["usage"] for line in lines] == [reply["usage"] for reply in replies]


def test_an_unknown_mode_of_truncation_is_refused():
    assert "auto or disabled" in refusal(PTE, "--truncation", "yes", status=2)
    with pytest.raises(UserError, match="truncation is 'yes'"):
        llm.Session(PTE, truncation="yes")


def test_a_system_prompt_that_the_file_refuses_goes_before_the_first_turn(tmp_path):
    chat = read_trailer(PTE)["text"]["chat"]
    del chat["default"]["turns"]["system"]
    path = rewritten(PTE, tmp_path / "x.pte", text={"chat": chat})
    given = turns(path, "--tokenize", "--system", "be good", "--prompt", "a", "--prompt", "b")
    assert given == turns(PTE, "--tokenize", "--prompt", "be good\n\na", "--prompt", "b")
