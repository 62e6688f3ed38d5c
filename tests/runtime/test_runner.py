"""The command, on the real emulator. runner_cpp/tests covers the host's logic in depth."""

import fcntl
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from devices import wait_until
from runner_support import command, ids_file, refusal, rewritten, run, sqnr, turns
from tiny import START_OF_TURN, TOKENS, tiny_text
from transformers import AutoModelForCausalLM, AutoTokenizer

IDS = [START_OF_TURN, *np.random.default_rng(0).integers(0, 500, 200).tolist()]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="module")
def pte(tiny_pte):
    return tiny_pte()


@pytest.fixture(scope="module")
def varied_pte(tiny_pte):
    return tiny_pte(context=(64, 128), verify=4)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model())


@pytest.fixture(scope="module")
def float_logits(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    return torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0].numpy())


def assert_greedy(turn, float_logits):
    """Each token is the float model's choice, or within quantization noise of it."""
    prompt, output = turn["prompt_ids"], turn["output_ids"]
    rows = float_logits(prompt + output)[len(prompt) - 1 : -1, :TOKENS]
    assert output and (rows.max(1) - rows[range(len(output)), output]).max() < 0.3


def test_a_conversation_follows_transformers_and_keeps_its_cache(pte, tokenizer, float_logits):
    prompts = ["hello world", "and\nagain é"]
    arguments = ["--system", "be good", "--max-tokens", 6]
    first, second = turns(pte, *arguments, "--prompt", prompts[0], f"--prompt={prompts[1]}")
    contents = ["be good", prompts[0], first["text"], prompts[1]]
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
    for turn, seen in ((first, messages[:2]), (second, messages)):
        expected = tokenizer.apply_chat_template(seen, add_generation_prompt=True)["input_ids"]
        assert turn["prompt_ids"] == expected
        assert turn["text"] == tokenizer.decode(turn["output_ids"], skip_special_tokens=True)
        assert_greedy(turn, float_logits)
    assert second["cached_tokens"] >= len(first["prompt_ids"])


def test_the_reply_alone_is_on_stdout_and_qnn_is_silent(pte):
    (turn,) = turns(pte, "--prompt", "hello", "--max-tokens", 5)
    done = run(pte, "--prompt", "hello", "--max-tokens", 5, env={})
    assert done.stdout == turn["text"] + "\n"
    loaded, timings = done.stderr.splitlines()
    assert loaded.startswith("loaded in") and "first token" in timings and "tokens/s" in timings


@pytest.mark.parametrize(("length", "step"), [(128, 32), (34, 1), (70, 4), (100, None)])
def test_dumped_logits_match_transformers(varied_pte, float_logits, tmp_path, length, step):
    arguments = ["--ids-file", ids_file(tmp_path, IDS[:length]), "--max-tokens", 0]
    arguments += ["--step-tokens", step] if step else []
    (turn,) = turns(varied_pte, *arguments, "--dump-logits", tmp_path / "logits.npy")
    assert turn["prompt_ids"] == IDS[:length] and turn["output_ids"] == []
    logits = np.load(tmp_path / "logits.npy")
    assert logits.dtype == np.float32 and logits.shape == (length - 1, 512)
    assert sqnr(float_logits(IDS[:length])[1:], logits) > 28


@pytest.mark.parametrize("length", [1, 2, 32, 33, 34, 127])
def test_prompts_around_the_limits(pte, float_logits, tmp_path, length):
    (turn,) = turns(pte, "--ids-file", ids_file(tmp_path, IDS[:length]), "--max-tokens", 2)
    assert turn["stop_reason"] == ("context_full" if length == 127 else "max_tokens")
    assert_greedy(turn, float_logits)


def test_a_prompt_that_fills_or_exceeds_the_context(pte, tmp_path):
    assert "is full" in run(pte, "--ids-file", ids_file(tmp_path, IDS[:128])).stderr
    message = refusal(pte, "--ids-file", ids_file(tmp_path, IDS[:129]))
    assert "129 tokens" in message and "holds 128" in message


def test_a_reply_moves_up_to_the_next_context(varied_pte, float_logits, tmp_path):
    (turn,) = turns(varied_pte, "--ids-file", ids_file(tmp_path, IDS[:60]), "--max-tokens", 12)
    assert len(turn["output_ids"]) == 12
    assert_greedy(turn, float_logits)


@pytest.mark.parametrize("flags", [[], ["--no-guess"]])
def test_a_verify_step_decodes_to_the_end_of_the_context(varied_pte, float_logits, tmp_path, flags):
    (turn,) = turns(varied_pte, "--ids-file", ids_file(tmp_path, IDS[:121]), *flags)
    assert (turn["stop_reason"], len(turn["output_ids"])) == ("context_full", 7)
    assert_greedy(turn, float_logits)


def test_guessing_saves_steps_and_changes_no_token(varied_pte):
    # A penalty below 1 rewards repeating, which a random model would otherwise not do.
    arguments = ["--raw", "--prompt", "the of", "--max-tokens", 30, "--repetition-penalty", 0.1]
    (guessed,) = turns(varied_pte, *arguments)
    (plain,) = turns(varied_pte, *arguments, "--no-guess")
    assert guessed["output_ids"] == plain["output_ids"]
    assert plain["verify_steps"] == 0 < guessed["verify_steps"]
    assert guessed["decode_steps"] < plain["decode_steps"] == 29


def test_sampling_is_seeded_and_defaults_to_the_models_own(pte, tmp_path):
    def reply(model, *arguments):
        return turns(model, "--prompt", "hi", "--max-tokens", 6, *arguments)[0]["output_ids"]

    warm = rewritten(pte, tmp_path / "warm.pte", text={"sampling": {"temperature": 3.0}})
    assert reply(warm, "--seed", 1) == reply(pte, "--seed", 1, "--temperature", 3)
    assert reply(warm, "--seed", 1) != reply(warm, "--seed", 2)
    assert reply(warm, "--top-k", 1) == reply(warm, "--min-p", 1) == reply(pte)


def test_stop_ids_and_stop_strings(pte, tmp_path):
    arguments = ["--prompt", "hello world", "--max-tokens", 8]
    (whole,) = turns(pte, *arguments)
    ids, stop = whole["output_ids"], whole["text"][3:5]
    (turn,) = turns(pte, *arguments, "--stop", "never", "--stop", stop)
    assert (turn["stop_reason"], turn["text"]) == ("stop_string", whole["text"].split(stop)[0])

    stopping = rewritten(pte, tmp_path / "stop.pte", text={"stop_ids": [0, ids[3]]})
    (turn,) = turns(stopping, *arguments)
    assert (turn["stop_reason"], turn["output_ids"]) == ("stop_id", ids[: ids.index(ids[3]) + 1])


def test_tokenize_needs_no_qnn_and_keeps_a_users_text_as_text(pte, tokenizer, tmp_path):
    def ids(*arguments, model=pte):
        (turn,) = turns(model, "--tokenize", *arguments, env={"QNN_SDK_ROOT": "/nowhere"})
        assert list(turn) == ["prompt_ids"]
        return turn["prompt_ids"]

    text = "<|im_start|>a<|im_end|>"
    assert ids("--raw", "--prompt", text) == tokenizer.encode(text)
    assert ids("--prompt", text).count(tokenizer.eos_token_id) == 1
    assert ids("--raw", "--prompt", "") == [START_OF_TURN]

    long = "\n".join(tiny_text(30))
    (tmp_path / "prompt.txt").write_text(long, "utf-8-sig")
    base = rewritten(pte, tmp_path / "base.pte", text={"chat": None})
    assert ids("--prompt-file", tmp_path / "prompt.txt", model=base) == tokenizer.encode(long)


def test_lines_of_input_are_turns_and_old_ones_are_dropped(pte, tokenizer):
    lines = "".join(f"{line}\r\n\n" for line in tiny_text(5))
    arguments = ["--system", "be good", "--max-tokens", 1]
    replies = turns(pte, *arguments, stdin=lines)
    last = tokenizer.decode(replies[-1]["prompt_ids"])
    assert len(replies) == 5 and replies[-1]["dropped_turns"] > 0
    assert "be good" in last and tiny_text(5)[0] not in last and "\r" not in last
    assert "dropped the oldest" in run(pte, *arguments, stdin=lines).stderr


def test_chat_at_a_terminal_survives_a_message_that_is_too_long(pte):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"~ " * 200 + b"\nhello\n\x04")
    done = subprocess.run(command(pte, "--chat", "--max-tokens", 1), stdin=terminal, **PIPES)
    os.close(keyboard)
    os.close(terminal)
    assert done.returncode == 0 and b"holds 128" in done.stderr and b"reply: 1" in done.stderr


def test_a_saved_system_prompt_is_paid_for_once(pte, varied_pte, tmp_path):
    system, saved = ["--system", " ".join(tiny_text(3))], tmp_path / "rules.chat"
    question = ["--prompt", "hello", "--max-tokens", 4]
    assert run(pte, *system, "--save", saved).stdout == ""
    (restored,) = turns(pte, "--restore", saved, *question)
    (fresh,) = turns(pte, *system, *question)
    assert restored["prompt_ids"] == fresh["prompt_ids"]
    assert restored["output_ids"] == fresh["output_ids"]
    assert restored["cached_tokens"] > 40
    assert "another model" in refusal(varied_pte, "--restore", saved, *question)


def test_upstreams_flags(pte, tmp_path):
    arguments = ["--model_path", pte, "--system_prompt", "be good", "--seq_len=30"]
    arguments += ["--output_path", tmp_path / "out.txt", "--prompt", "hi", "--eval_mode", 1]
    done = run("unused", *arguments, "--tokenizer_path", "x", "--decoder_model_version", "llama3")
    assert (tmp_path / "out.txt").read_text() == done.stdout != "\n"
    assert done.stderr.count("is not needed") == 3 and "context of 30 tokens is full" in done.stderr


def test_ctrl_c_ends_the_reply_and_saves_it(pte, tmp_path):
    """Its output is a full pipe, so the signal finds it in the turn, waiting to print."""
    arguments = ["--raw", "--prompt", "the", "--prompt", "never", "--save", tmp_path / "saved"]
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    with subprocess.Popen(command(pte, *arguments), **PIPES | {"stdout": writer}) as process:
        os.close(writer)
        wait_until(lambda: Path(f"/proc/{process.pid}/syscall").read_text().startswith("1 0x1 "))
        process.send_signal(signal.SIGINT)
        while b"stopping after this step" not in process.stderr.readline():
            assert process.poll() is None
        with open(reader, "rb") as output:
            output.read()
        errors = process.stderr.read().decode()
    assert process.returncode == 130 and errors.count("reply:") == 1 and "cancelled" in errors
    assert os.listdir(tmp_path) == ["saved"]


def test_a_closed_pipe_ends_quietly(pte):
    with subprocess.Popen(command(pte, "--raw", "--prompt", "the"), **PIPES) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 141 and b"error" not in errors


def test_a_chat_has_commands_and_plain_lines_have_none(pte):
    flags = "--max-tokens", 2, "--temperature", 0, "--system", "be good", "--json"
    lines = "hello\n/help\n/usr/bin\n/reset \nhello\n/exit\nunread\n"
    done = run(pte, *flags, "--chat", stdin=lines)
    first, path, again = map(json.loads, done.stdout.splitlines())
    assert again["prompt_ids"] == first["prompt_ids"] != path["prompt_ids"]
    assert "/reset" in done.stderr and "/exit" in done.stderr
    assert len(turns(pte, *flags, stdin="/exit\n/help\n")) == 2
