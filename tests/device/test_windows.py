"""The runner for Windows: the x64 one under wine on Qualcomm's emulator, and both as files."""

import datetime
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import time
import tty

import jsonschema
import pefile
import pytest
from paths import GOLDEN, ROOT
from runner_support import INCLUDE, message_of, run, turns
from tool_support import ASK
from wine import compile_for_windows, started_wine, windows_bundle, windows_path

pytestmark = pytest.mark.slow

GREEDY = ["--temperature", 0, "--max-tokens", 8, "--repetition-penalty", 1.5]
PROGRAMS = ROOT / "tests/support/stand_ins/windows"
PART_OF_WINDOWS = re.compile(
    r"api-ms-win-[\w-]+|kernel32|advapi32|shell32|shlwapi|version|wer|ntdll|ucrtbase"
)


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    with started_wine(tmp_path_factory.mktemp("wine")) as started:
        yield started


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return windows_bundle(GOLDEN / "format2.pte", tmp_path_factory.mktemp("b") / "Zoë's 模型")


@pytest.fixture(scope="module")
def runner(wine, bundle):
    def call(model, *flags, **options):
        return wine.run(bundle / "qnn_llama_runner.exe", "--model", model, *flags, **options)

    return call


@pytest.fixture(scope="module")
def probe(wine, tmp_path_factory):
    system = ROOT / "runner_cpp/src/base/os"
    sources = [PROGRAMS / "probe.cpp", *system.glob("*.cpp"), *system.glob("windows/*.cpp")]
    program = tmp_path_factory.mktemp("probe") / "probe.exe"
    compile_for_windows(
        program, "-std=gnu++17", f"-I{INCLUDE}", f"-I{ROOT}/runner_cpp/src", *sources
    )
    return lambda *words, **options: wine.run(program, *words, **options)


def ids_of(turn):
    return turn["prompt_ids"], turn["output_ids"]


@pytest.mark.parametrize(
    "case",
    [
        ["format1.pte", "--system", "be good", "--prompt", "hello world"],
        ["format1.pte", "--restore", GOLDEN / "format1.chat", "--prompt", "and again"],
        ["format2.pte", "--prompt", 'héllo "世界" 😀\\'],
        ["format3.pte", "--raw", "--prompt", "hello world"],
        ["format3.pte", "--raw", "--restore", GOLDEN / "format3.chat", "--prompt", " and again"],
        ["format3-drafter.pte", "--prompt", "hello world"],
    ],
)
def test_the_golden_files_give_the_tokens_of_linux(runner, case):
    arguments = [GOLDEN / case[0], *case[1:], *GREEDY]
    assert ids_of(json.loads(runner(*arguments, "--json").stdout)) == ids_of(*turns(*arguments))
    assert runner(*arguments).stdout == run(*arguments).stdout  # with no CR before an LF


def test_the_self_test_passes(runner):
    lines = runner(GOLDEN / "format3-drafter.pte", "--self-test", "--json").stdout.splitlines()
    assert [json.loads(line)["verdict"] for line in lines] == ["ok"] * 6


def test_requests_with_and_without_a_schema_get_the_replies_of_linux(runner):
    plain = {"messages": ASK, "temperature": 0, "max_tokens": 8}
    schema = {"type": "integer", "minimum": 4711, "maximum": 4799}
    form = {"type": "json_schema", "json_schema": {"name": "code", "schema": schema}}
    lines = [plain, plain | {"response_format": form, "max_tokens": 60}]
    stdin = "".join(json.dumps(line) + "\r\n" for line in lines)
    arguments = [GOLDEN / "format2.pte", "--request", "-"]
    replies = list(map(json.loads, runner(*arguments, "--json", stdin=stdin).stdout.splitlines()))
    expected = turns(*arguments, stdin=stdin)
    assert [ids_of(r["runner"]) for r in replies] == [ids_of(r["runner"]) for r in expected]
    jsonschema.validate(json.loads(message_of(replies[1])["content"]), schema)


def test_the_script_runs_from_any_folder_and_returns_the_status(wine, bundle, tmp_path):
    script = ["cmd", "/c", windows_path(bundle / "run.cmd")]
    turn = json.loads(
        wine.run(*script, *GREEDY, "--json", stdin="hello world", cwd=tmp_path).stdout
    )
    assert turn["output_ids"] == json.loads((GOLDEN / "format2.json").read_text())["output_ids"]
    assert "--nonsense" in wine.run(*script, "--nonsense", status=2).stderr


@pytest.mark.parametrize("folder", ["données 世界", "long/" * 60])
def test_files_have_any_name_and_saves_pass_between_the_systems(runner, tmp_path, folder):
    (folder := tmp_path / folder).mkdir(parents=True)
    model, save, prompt, output = (folder / name for name in ("模.pte", "ü.chat", "λ.txt", "я.txt"))
    shutil.copy(GOLDEN / "format2.pte", model)
    prompt.write_text("hello world")
    names = ["--prompt-file", prompt, "--save", save, "--output", output]
    for _ in range(2):  # the second time, they are replaced
        flags = [windows_path(word) if word != str(word) else word for word in names]
        first = runner(windows_path(model), *flags, *GREEDY).stdout
    assert output.read_text() == first and len(list(folder.iterdir())) == 4
    again = [model, "--restore", save, "--prompt", "and again", *GREEDY]
    _, expected = turns(model, "--prompt", "hello world", "--prompt", "and again", *GREEDY)
    assert ids_of(json.loads(runner(*again, "--json").stdout)) == ids_of(expected)
    assert ids_of(*turns(*again)) == ids_of(expected)


def test_errors_name_the_file_and_no_input_is_overwritten(runner, tmp_path):
    model = shutil.copy(GOLDEN / "format2.pte", tmp_path / "é.pte")
    assert "cannot read 無.pte: " in runner("無.pte", "--prompt", "a", status=1).stderr
    assert "not a regular file" in runner(tmp_path, "--prompt", "a", status=1).stderr
    ask = [model, "--prompt", "a"]
    assert "would overwrite" in runner(*ask, "--output", windows_path(model), status=2).stderr
    assert "not a saved conversation" in runner(*ask, "--save", model, status=1).stderr
    assert "cannot write" in runner(*ask, "--save", tmp_path / "no/x", status=1).stderr
    assert model.read_bytes() == (GOLDEN / "format2.pte").read_bytes()


def test_ctrl_c_ends_the_turn_and_keeps_the_conversation(wine, bundle, tmp_path):
    flags = ["--raw", "--prompt", "hello", "--temperature", 1e9, "--seed", 3, "--no-guess"]
    flags += ["--model", GOLDEN / "format1.pte", "--save", tmp_path / "x.chat"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with wine.start(bundle / "qnn_llama_runner.exe", *flags, **pipes) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)  # which wine turns into the console's event
        errors = process.communicate()[1].decode()
    assert process.returncode == 130 and "(cancelled)" in errors
    restore = ["--raw", "--restore", tmp_path / "x.chat", "--prompt", "a", "--max-tokens", 1]
    assert turns(GOLDEN / "format1.pte", *restore)[0]["cached_tokens"] > 2


@pytest.mark.parametrize("loaded", [False, True])
def test_a_closed_pipe_ends_it_quietly(wine, bundle, loaded):
    flags = ["--model", GOLDEN / "format2.pte", "--request", "-", "--json", "--heartbeat", 20]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with wine.start(bundle / "qnn_llama_runner.exe", *flags, **pipes) as process:
        try:
            if loaded:
                assert any(b"loaded in" in line for line in process.stderr)
            process.stdout.close()
            assert process.wait(60) == 141 and b"error" not in process.stderr.read()
        finally:
            process.kill()


def test_the_console_reads_and_shows_unicode(wine, bundle):
    ours, theirs = pty.openpty()
    tty.setraw(theirs)  # as wine does, but only at its first read
    model, shown = GOLDEN / "format2.pte", bytearray()

    def wait_for(text):
        deadline = time.monotonic() + 60
        while text.encode() not in re.sub(rb"\x1b\[[\d;?]*\w|\s", b"", shown):
            assert time.monotonic() < deadline, shown
            shown.extend(os.read(ours, 4096) if select.select([ours], [], [], 0.1)[0] else b"")

    flags = [model, "--raw", *GREEDY, "--json"]
    (expected,) = turns(*flags, "--prompt", "héllo 世界")
    assert not expected["text"].isascii()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with wine.start(bundle / "qnn_llama_runner.exe", "--model", *flags, **streams) as process:
        try:
            wait_for("Typeamessage")
            os.write(ours, "héllo 世界\r".encode())
            start = {key: expected[key] for key in ("text", "prompt_ids")}
            wait_for(re.sub(r"\s", "", json.dumps(start, ensure_ascii=False))[:-1])
            wait_for("(max_tokens)>")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_c_program_opens_a_model_past_4_gib_of_its_file(wine, bundle, tmp_path):
    program = bundle / "app.exe"
    compile_for_windows(program, f"-I{INCLUDE}", "-xc", PROGRAMS / "app.c", "-lqnn_llama")
    offset, request = 2**32 + 3 * 4096, {"messages": ASK, "temperature": 0, "max_tokens": 4}
    with (tmp_path / "large").open("wb") as file:
        file.seek(offset)
        file.write((GOLDEN / "format2.pte").read_bytes())
    reply = json.loads(wine.run(program, tmp_path / "large", offset, json.dumps(request)).stdout)
    (expected,) = turns(GOLDEN / "format2.pte", "--request", "-", stdin=json.dumps(request))
    assert ids_of(reply["runner"]) == ids_of(expected["runner"])
    assert "descriptor 77: it is not open" in wine.run(program, "gone", 0, "{}", status=1).stderr


def test_a_file_of_over_4_gib_maps_whole(probe, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.seek(5 * 2**30)
        file.write(b"end")
    assert probe("tail", tmp_path / "large").stdout == f"{5 * 2**30 + 3} end"


def test_a_file_appears_whole_or_not_at_all(probe, tmp_path):
    path = tmp_path / "x"
    probe("write", path, "whole")
    assert path.read_text() == "final, which is longer" and path.stat().st_mode & 0o007 == 0
    path.write_text("old")
    probe("write", path, "abandoned")
    probe("write", path, "killed", status=9)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    (tmp_path / ".qnn_llama.1.2.part").touch()  # as a power cut leaves it
    probe("write", path, "whole")
    assert path.read_text().startswith("final") and list(tmp_path.iterdir()) == [path]
    for irregular in (tmp_path, "NUL"):
        assert "not a regular file" in probe("write", irregular, "whole", status=1).stderr


def test_fastrpc_is_found_beside_the_drivers_service(wine, probe, tmp_path):
    (tmp_path / "rpc.c").write_text("__declspec(dllexport) void* rpcmem_alloc(void) { return 0; }")
    library = compile_for_windows(tmp_path / "libcdsprpc.dll", "-shared", "-xc", tmp_path / "rpc.c")
    assert probe("fastrpc", cwd=tmp_path).stdout == "none"  # the current folder is not searched
    (store := wine.drive / "windows/system32/DriverStore/npu").mkdir(parents=True)
    shutil.copy(library, store)
    driver = r"\SystemRoot\system32\DriverStore\npu\qcnspmcdm8380.sys"
    wine.run("sc", "create", "qcnspmcdm", "binpath=", driver)
    assert probe("fastrpc").stdout == "C:\\windows\\system32\\DriverStore\\npu\\"


@pytest.mark.parametrize("day", [(2026, 3, 5, 32707), (1900, 1, 1, 0), (9999, 10, 30, 86400)])
def test_dates_are_written_as_glibc_writes_them(probe, day):
    letters = "aAbBcCdDeFgGhHIjklmMpPrRStTuUVwWxXyY%"
    pattern = " ".join(f"%{flag}{x}" for flag in ("", "-", "_", "0", "^") for x in letters)
    pattern += " %Q é %"
    date = datetime.datetime(*day[:3]) + datetime.timedelta(seconds=day[3])
    assert probe("date", *day, pattern).stdout == time.strftime(pattern, date.timetuple())


@pytest.mark.parametrize(("platform", "machine"), [("arm64", 0xAA64), ("x64", 0x8664)])
def test_a_bundle_for_the_npu_needs_only_windows_and_its_driver(
    tiny_pte, tmp_path, platform, machine
):
    pte = shutil.copy(tiny_pte(soc="SC8380XP", emulator=False), tmp_path / "modèle 1%.pte")
    folder = windows_bundle(pte, tmp_path / "out", f"windows-{platform}")
    names = {path.name for path in folder.iterdir()}
    ours = {"qnn_llama_runner.exe", "qnn_llama.dll"}
    qnn = {"QnnHtp.dll", "QnnSystem.dll", "QnnHtpV73Stub.dll"}
    others = {"libQnnHtpV73Skel.so", "libqnnhtpv73.cat", "run.cmd", "mod_le 1_.pte"}
    assert names == ours | qnn | others
    assert '"%~dp0mod_le 1_.pte"' in (folder / "run.cmd").read_text("ascii")
    for name in ours | qnn:
        image = pefile.PE(folder / name, fast_load=True)
        image.parse_data_directories([0, 1])  # exports and imports
        assert name in qnn or image.FILE_HEADER.Machine == machine
        for needed in (entry.dll.decode() for entry in image.DIRECTORY_ENTRY_IMPORT):
            from_driver = (name, needed) == ("QnnHtpV73Stub.dll", "libcdsprpc.dll")
            assert needed in names or from_driver or PART_OF_WINDOWS.fullmatch(needed.lower()[:-4])
        if name == "qnn_llama.dll":
            exported = {symbol.name.decode() for symbol in image.DIRECTORY_ENTRY_EXPORT.symbols}
            header = (INCLUDE / "qnn_llama.h").read_text()
            declared = set(re.findall(r"(?m)^(?!static|typedef| |/)[^(\n]* (qnn_\w+)\(", header))
            assert exported == declared | {"qnn_llama_private_simulate"}


def test_a_build_for_a_phones_chip_is_refused(tmp_path):
    errors = windows_bundle(GOLDEN / "format2.pte", tmp_path, "windows-arm64", status=1)
    assert "built for SM8650" in errors and "--soc 'X Elite'" in errors
