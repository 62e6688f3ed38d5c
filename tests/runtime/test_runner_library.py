"""The C API through llm.Session, on the real emulator."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runner_support import ids_file, rewritten, run, turns

import llm
from llm.errors import UserError


@pytest.fixture(scope="module")
def pte(tiny_pte):
    return tiny_pte()


@pytest.fixture(scope="module")
def expected(pte):
    return turns(pte, "--prompt", "hello", "--max-tokens", 4)[0]["output_ids"]


def hello(session):
    session.reset()
    return session.generate("hello", max_tokens=4).output_ids


def test_a_session_streams_what_the_command_prints(pte, expected, capfd):
    pieces = []
    with llm.Session(pte, performance_mode="burst") as session:
        reply = session.generate("hello", max_tokens=4, on_text=pieces.append)
        assert session.context == 128
    assert reply.output_ids == expected and reply.stop_reason == "max_tokens"
    assert "".join(pieces) == reply.text and len(pieces) > 1
    assert capfd.readouterr() == ("", "")


def test_logits_equal_the_commands(pte, tmp_path):
    ids = list(range(40))
    run(
        pte,
        "--ids-file",
        ids_file(tmp_path, ids),
        "--dump-logits",
        "x",
        "--context=41",
        cwd=tmp_path,
    )
    with llm.Session(pte) as session:
        np.testing.assert_array_equal(session.logits(ids), np.load(tmp_path / "x"))
        assert session.logits([]).shape == (0, 512)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("same_file", [True, False])
def test_two_sessions_close_in_either_order_and_reopen(pte, expected, tmp_path, first, same_file):
    # The other file holds the same QNN contexts, as two exports from one cache may.
    other = pte if same_file else rewritten(pte, tmp_path / "x.pte", model={"name": "other"})
    sessions = [llm.Session(pte), llm.Session(other)]
    sessions.pop(first).close()
    assert hello(sessions[0]) == expected
    sessions[0].close()
    with llm.Session(pte) as again:
        assert hello(again) == expected


def test_sessions_run_on_several_threads(pte, expected):
    def work(_):
        with llm.Session(pte) as session:
            return hello(session)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(6))) == [expected] * 6


def test_save_and_restore(pte, tmp_path):
    with llm.Session(pte, system="be good") as first, llm.Session(pte) as second:
        first.generate("one", max_tokens=3)
        first.save(tmp_path / "chat")
        second.restore(tmp_path / "chat")
        a, b = (s.generate("two", max_tokens=4, temperature=2, seed=5) for s in (first, second))
    assert (a.prompt_ids, a.output_ids) == (b.prompt_ids, b.output_ids) and b.cached_tokens > 20


def test_a_turn_can_be_cancelled_interrupted_or_fail_in_its_callback(pte, expected):
    with llm.Session(pte) as session:
        reply = session.generate("hello", on_text=lambda _: session.cancel())
        assert reply.stop_reason == "cancelled" and len(reply.output_ids) < 4
        with pytest.raises(ZeroDivisionError):
            session.generate("hello", on_text=lambda _: 1 / 0)
        interrupts = [signal.SIGINT]
        with pytest.raises(KeyboardInterrupt):
            session.generate(
                "hello", on_text=lambda _: interrupts and os.kill(os.getpid(), interrupts.pop())
            )
        for misuse in (session.reset, session.close):
            with pytest.raises(UserError, match=r"another call|is generating"):
                session.generate("hello", on_text=lambda _, misuse=misuse: misuse())
        assert hello(session) == expected


def test_mistakes_are_user_errors(pte, tmp_path):
    with pytest.raises(UserError, match="cannot read") as caught:
        llm.Session(tmp_path / "absent.pte")
    assert caught.value.fix == "check the path"
    with llm.Session(pte) as session:
        for prompt, words in (
            ([2**32], "out of range"),
            ([512], "no token 512"),
            ("~ " * 99, "128"),
        ):
            with pytest.raises(UserError, match=words):
                session.generate(prompt)
        with pytest.raises(TypeError, match="temprature"):
            session.generate("hello", temprature=1)
    session.close()
    with pytest.raises(UserError, match="closed"):
        session.generate("hello")
