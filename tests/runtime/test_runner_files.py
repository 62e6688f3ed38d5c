"""The runner loses, leaks and misreads nothing of the user's."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import stat
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from devices import wait_until
from paths import GOLDEN
from runner_support import command, refusal, rewritten, run, turns
from tokenizers import Tokenizer

import llm
from llm.artifact.container import read_trailer
from llm.device.remote import transfer
from llm.device.remote.invocation import check_written, make_invocation
from llm.errors import UserError
from llm.runtime.flags import split_flags

PTE = GOLDEN / "format1.pte"
ASK = ("--prompt", "hi", "--max-tokens", 1)
PREFIX = 505


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def files(tmp_path, monkeypatch):
    folder = tmp_path / "files"
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("prompt").write_text("hello")
    Path("ids").write_text("1 2 3")
    Path("soft").symlink_to("prompt")
    Path("hard").hardlink_to("prompt")
    Path("dangling").symlink_to("new")
    Path("here").symlink_to(".")
    shutil.copyfile(PTE, "other.pte")
    shutil.copyfile(GOLDEN / "format1.chat", "chat")
    shutil.copyfile(GOLDEN / "format1-checkpoint/model.safetensors", "weights")
    return folder


@pytest.mark.parametrize("flag", ["--output", "--dump-logits"])
@pytest.mark.parametrize(
    "rest",
    [
        "prompt --prompt-file prompt",
        "soft --prompt-file prompt",
        "hard --prompt-file here/soft",
        "../files/ids --ids-file ids",
        "chat --restore chat",
        "chat",
        "other.pte",
        "weights",
        "new --save here/new",
        "dangling --save new",
        "new OTHER ./new",
    ],
)
def test_an_output_overwrites_no_other_file(files, capfd, flag, rest):
    other = "--dump-logits" if flag == "--output" else "--output"
    arguments, before = [flag, *rest.replace("OTHER", other).split()], contents(files)
    assert "would overwrite" in refusal(PTE, *arguments, *ASK, status=2)
    assert check_written(split_flags(arguments)[0], PTE)
    assert "would overwrite" in capfd.readouterr().err
    assert contents(files) == before


def test_an_output_does_not_overwrite_standard_input(files):
    with open("prompt") as prompt:
        done = subprocess.run(command(PTE, "--output", "prompt"), stdin=prompt, capture_output=True)
    assert b"standard input" in done.stderr and Path("prompt").read_text() == "hello"


def test_earlier_results_are_replaced_through_links_and_keep_their_modes(files):
    arguments = ["--save", "dangling", "--output", "out", "--dump-logits", "logits"]
    run(PTE, *ASK, *arguments, umask=0o022)
    written = [Path("new"), Path("out"), Path("logits")]
    assert list(map(mode, written)) == [0o600, 0o644, 0o644]
    before = contents(files)
    for path in written:
        path.chmod(0o640)
    arguments += ["--restore", "new"]
    assert check_written(split_flags(arguments)[0], PTE) == 0
    assert len(make_invocation(*split_flags(arguments), files.parent).fetch) == 3
    (turn,) = turns(PTE, *ASK, *arguments)
    assert list(map(mode, written)) == [0o640] * 3 and Path("dangling").is_symlink()
    assert len(np.load("logits")) == len(turn["prompt_ids"]) - 1
    assert contents(files).keys() == before.keys() and contents(files)["new"] != before["new"]


def test_a_save_from_a_device_replaces_only_a_save_and_is_private(files, capfd):
    assert check_written([("--save", "prompt")], PTE)
    assert "not a saved conversation" in capfd.readouterr().err
    link = SimpleNamespace(shell=lambda *_: [transfer.md5(Path("chat"))], pull=shutil.copyfile)
    transfer.receive(link, "chat", Path("new"))
    assert mode(Path("new")) == 0o600 and Path("new").read_bytes() == Path("chat").read_bytes()
    Path("new").chmod(0o640)
    transfer.receive(link, "chat", Path("new"))
    assert mode(Path("new")) == 0o640


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_partial_file(tmp_path, number):
    def is_writing():
        with contextlib.suppress(FileNotFoundError):
            opened = map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
            return any(name.startswith(str(tmp_path)) for name in opened)

    # Its output is a full pipe, so it stays in the turn.
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    arguments = ["--raw", "--prompt", "the", "--dump-logits", tmp_path / "logits"]
    pipes = {"stdout": writer, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command(PTE, *arguments), **pipes) as process:
        wait_until(lambda: Path(f"/proc/{process.pid}/syscall").read_text().startswith("1 0x1 "))
        assert is_writing()
        wait_until(lambda: process.send_signal(number) or process.poll() is not None)
    os.close(reader)
    os.close(writer)
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_the_old_one(files):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    before = contents(files)
    done = run(PTE, *ASK, "--save", "chat", status=1, preexec_fn=limit)
    assert "File too large" in done.stderr and contents(files) == before


def test_logits_and_forgotten_turns_leave_no_trace_in_a_session(tmp_path):
    def saved():
        session.save(tmp_path / "chat")
        return (tmp_path / "chat").read_bytes()

    with llm.Session(PTE) as session:
        session.generate("one", max_tokens=2)
        before, logits = saved(), session.logits("two")
        assert saved() == before
        assert len(logits) == len(session.generate("two", max_tokens=0).prompt_ids) - 1
        session.reset()
        forgotten = saved()
        session.generate("other words", max_tokens=0)
        session.reset()
        assert saved() == forgotten

        session.cancel()
        assert session.generate("one", max_tokens=1).stop_reason == "cancelled"
        assert session.generate("one", max_tokens=1).stop_reason == "max_tokens"
        for prompt in (b"hi", bytearray(b"hi"), memoryview(b"hi")):
            with pytest.raises(UserError, match="is bytes"):
                session.generate(prompt)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends_change_no_id(tmp_path, mark, end):
    def ids(*arguments, text):
        text = mark + text.replace("\n", end)
        (tmp_path / "\udcff").write_bytes(text.encode())  # a name that is not UTF-8
        found = turns(PTE, "--tokenize", "--raw", *arguments, stdin=text, cwd=tmp_path)
        return [turn["prompt_ids"] for turn in found]

    tokenizer = Tokenizer.from_file(str(GOLDEN / "format1-checkpoint/tokenizer.json"))
    text, first, second = "hello é\n\n \nworld\n", "hello é", "world"
    whole, first, second = (tokenizer.encode(part).ids for part in (text, first, second))
    for name in ("\udcff", "-"):
        assert ids("--prompt-file", name, text=text) == [[PREFIX, *whole]]
        assert ids("--ids-file", name, text="1 2\n3\n") == [[PREFIX, 1, 2, 3]]
    assert ids(text=text) == [[PREFIX, *first], [PREFIX, *first, *second]]


@pytest.mark.parametrize("flags", [["--prompt-file", "-"], ["--ids-file", "-"], []])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_other_encodings_are_refused(flags, encoding):
    text = "1 2 é\n".encode(encoding).decode(errors="surrogateescape")
    options = {"stdin": text, "errors": "surrogateescape", "status": 2 if flags else 1}
    assert "save it as UTF-8" in refusal(PTE, "--tokenize", *flags, **options)


@pytest.mark.parametrize("flag", ["--prompt-file", "--ids-file"])
def test_an_empty_file_gets_a_note(flag):
    assert "/dev/null is empty" in run(PTE, "--tokenize", flag, "/dev/null").stderr


@pytest.mark.parametrize("flag", ["--prompt-file", "--ids-file"])
def test_an_endless_file_is_refused(tmp_path, flag):
    assert "16 MiB" in refusal(PTE, flag, "/dev/zero", status=2)
    with subprocess.Popen(["yes", "1 2 3 4 5 6 7 8 9"], stdout=subprocess.PIPE) as endless:
        done = subprocess.run(command(PTE, flag, "-"), stdin=endless.stdout, capture_output=True)
    assert done.returncode == 2 and b"16 MiB" in done.stderr
    with pytest.raises(UserError, match="16 MiB"):
        make_invocation(*split_flags([flag, "/dev/zero"]), tmp_path)


def test_an_endless_line_is_refused():
    with open("/dev/zero") as endless:
        done = subprocess.run(command(PTE, "--tokenize"), stdin=endless, capture_output=True)
    assert done.returncode == 1 and b"16 MiB" in done.stderr


def test_control_characters_in_names_are_escaped(tmp_path):
    name, shown = "a\x1b[2J\n\x9bz", r"a\x1b[2J\x0a\x9bz"
    model = rewritten(PTE, tmp_path / "x.pte", target={"emulator": False, "soc": name})
    assert shown in refusal(model, *ASK)
    assert shown in refusal(name, *ASK)
    assert shown in refusal(PTE, "--prompt-file", name, status=2)
    assert shown in refusal(PTE, name, status=2)
    with pytest.raises(UserError) as caught:
        llm.Session(name)
    assert shown in caught.value.cause


def test_no_think_says_when_it_does_nothing(tmp_path):
    def notes(model, *arguments):
        return run(model, "--tokenize", "--no-think", *arguments, stdin="1").stderr

    chat = read_trailer(PTE)["text"]["chat"]
    layout = chat["default"] | {"ends": {"user_prompt": "<think></think>"}}
    switched = rewritten(PTE, tmp_path / "x.pte", text={"chat": chat | {"no_thinking": layout}})
    assert notes(switched) == ""
    assert "has no switch" in notes(PTE)
    assert "raw text" in notes(switched, "--raw")
    assert "--ids-file" in notes(switched, "--ids-file", "-")
    with pytest.warns(UserWarning, match="does nothing"):
        llm.Session(PTE, think=False).close()
