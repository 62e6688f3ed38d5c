"""The user's files and terminal come to no harm, and absurd input is refused."""

import errno
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from paths import GOLDEN
from runner_support import rewritten

import llm.export
import llm.info
from llm.base import cli, console, files
from llm.errors import UserError
from llm.planning.job import plan_job
from llm.planning.lookup import find_recipe
from llm.planning.plan import check_disk
from llm.planning.recipe import Recipe
from llm.spec.socs import Target, find_soc
from llm.stages import order as stages

RELEASED = GOLDEN / "format1.pte"
NOT_UTF8 = os.fsdecode(b"caf\xe9")


def test_another_build_is_not_replaced_without_a_word(
    tiny_pte, tiny_model, tmp_path, monkeypatch, capsys
):
    def plan(soc="SA8255", emulator=True, family="llama", output=None):
        capsys.readouterr()
        plan_job(Recipe("x", str(tiny_model(family))), Target(find_soc(soc), emulator), output, [])
        return capsys.readouterr().err

    shutil.copy(tiny_pte(), tmp_path / "x.pte")
    monkeypatch.chdir(tmp_path)
    assert "warning" not in plan()
    for change in ({"soc": "SM8650"}, {"emulator": False}, {"family": "qwen3"}):
        with pytest.raises(UserError, match=r"(?s)holds an emulator build .* SA8255.*-o x\.pte"):
            plan(**change)
        assert "warning: x.pte holds an emulator build" in plan(**change, output=Path("x.pte"))


@pytest.mark.parametrize("named", [False, True])
def test_a_build_that_appears_during_an_export_is_not_replaced(
    tiny_pte, tiny_model, tmp_path, monkeypatch, named
):
    output = tmp_path / f"{tiny_model().name}.pte"
    other = rewritten(tiny_pte(), tmp_path / "other.pte", target={"soc": "SM8650"})

    def while_another_export_ends(*arguments, compile=stages.compile_binaries):
        shutil.copy(other, output)
        return compile(*arguments)

    monkeypatch.setattr(stages, "compile_binaries", while_another_export_ends)
    monkeypatch.chdir(tmp_path)
    options = {"context": 128, "prefill": 32, "calibration_tokens": 2048, "check": False}
    options |= {"soc": "SA8255", "emulator": True, "scheme": "16a8w"}
    with pytest.raises(UserError, match=r"(?s)now holds .* for SM8650.*-o and another name"):
        llm.export.export(tiny_model(), output if named else None, **options)
    assert output.read_bytes() == other.read_bytes()


@pytest.mark.parametrize("in_cache", [False, True])
def test_a_full_disk_is_named(cache, tmp_path, capsys, in_cache):
    path = (cache if in_cache else tmp_path) / "x.pte"

    def write():
        with files.whole(path):
            raise OSError(errno.ENOSPC, "No space left on device")  # as write() does, with no name

    with pytest.raises(SystemExit):
        cli.run(write)
    message = capsys.readouterr().err
    assert str(path) in message and ("LLM_CACHE_DIR" in message) == in_cache


def test_the_cache_is_not_blamed_for_another_disk(cache, monkeypatch):
    usage = shutil.disk_usage(cache)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    plan = SimpleNamespace(file_bytes=2000, cache_bytes=0)
    for folder, advice in ((Path("/dev"), "there"), (cache, r"\(.*--clear-cache\)")):
        with pytest.raises(UserError, match=f"free some space {advice}, or change -o"):
            check_disk(plan, "x", folder / "x.pte", 0)


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "x").touch()
    path.chmod(mode)
    with files.whole(path) as partial:
        partial.write_text("new")
        assert partial.stat().st_mode & 0o077 == 0
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_control_characters_are_spelt_out(tmp_path, monkeypatch, capsys):
    name, spelt = f"é\x1b[2J\r\x9b\u202e{NOT_UTF8}", r"é\x1b[2J\r\x9b\u202ecaf\xe9"
    path = rewritten(RELEASED, tmp_path / f"{name}.pte", model={"name": name})
    for arguments in ([path], [f"{path}.absent"], [path, name]):
        monkeypatch.setattr(sys, "argv", ["info", *map(str, arguments)])
        with pytest.raises(SystemExit):
            cli.run(llm.info.main)
        assert spelt in "".join(capsys.readouterr())
    console.warn(name)
    assert capsys.readouterr().err == f"warning: {spelt}\n"


@pytest.mark.parametrize("key", ["model", "output", "checkpoint", "calibration", "plugins"])
def test_an_export_refuses_a_name_that_is_not_utf8(tiny_model, tmp_path, key):
    options = {"model": tiny_model(), "output": tmp_path / "x.pte", key: tmp_path / NOT_UTF8}
    with pytest.raises(UserError, match=r"caf\\xe9 is not UTF-8"):
        llm.export.export(**options, soc="SM8650")


def test_a_bar_shows_on_a_terminal_with_no_size(monkeypatch):
    ours, theirs = os.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        console.bar("quantize", total=3).close()
        assert b"quantize" in (shown := screen.read(4096)) and b"0/3 [00:00<?]" in shown


def test_calibration_files_add_up(monkeypatch):
    given = {}
    monkeypatch.setattr(llm.export, "export", lambda **options: given.update(options))
    flags = "x --calibration a b --mix-calibration --calibration c"
    monkeypatch.setattr(sys, "argv", ["export", *flags.split()])
    llm.export.main()
    assert given["calibration"] == list(map(Path, "abc")) and given["mix_calibration"]


def test_a_size_is_never_taken_for_another():
    for spelling in ("qwen2_5-1_5b", "Qwen2.5-1.5B-Instruct", "qwen2_5_1_5b", "qwen 2.5 1.5b"):
        assert find_recipe(spelling).name == "qwen2.5-1.5b"
    for other in ("qwen2.5-15b", "qwen3-17b", "qwen3.1-7b", "llama32-1b"):
        with pytest.raises(UserError, match="is no recipe"):
            find_recipe(other)


@pytest.mark.parametrize("name", ["gemma3-1b", "phi4-1.7b"])
def test_another_family_is_offered_no_recipe(name):
    with pytest.raises(UserError, match=r"Face id\n.*families \(Granite, Llama, "):
        find_recipe(name)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("context = " + "[" * 5000 + "]" * 5000, "more than 64 levels"),
        ("methods" + ".a" * 100 + " = true", "more than 64 levels"),
        ("a" + ".a" * 100_000 + " = 1", "more than 2,000 dots"),
        ("#" * 300_000, "more than 256 KiB"),
        ("calibration_tokens = 1" + "0" * 400, "up to 16,777,216"),
        ("context = [512, 9223372036854775807]", "up to 16,777,216"),
        ("shards = " + "9" * 5000, "cannot read the recipe"),
        ("name = ' '", "name must be"),
        ('name = "a\\u0000"', "NUL"),
        ('[weights.16a4w]\n"' + "{a,b}" * 40 + '" = "int8"', "at most 4096 choices"),
    ],
    ids=lambda value: value[:16],
)
def test_an_absurd_recipe_is_refused(tmp_path, line, words):
    (tmp_path / "x.toml").write_text(f"source = 'a/b'\n{line}")
    with pytest.raises(UserError, match=words):
        find_recipe(str(tmp_path / "x.toml"))


def test_an_endless_recipe_is_refused(tmp_path):
    (tmp_path / "x.toml").symlink_to("/dev/zero")
    with pytest.raises(UserError, match="more than 256 KiB"):
        find_recipe(str(tmp_path / "x.toml"))


@pytest.mark.parametrize("depth", [70, 100_000])
def test_a_deeply_nested_manifest_is_refused(tmp_path, monkeypatch, depth):
    with monkeypatch.context() as patch:
        patch.setattr("json.dumps", lambda *_, **__: '{"a":' * depth + "1" + "}" * depth)
        path = rewritten(RELEASED, tmp_path / "x.pte")
    with pytest.raises(UserError, match="more than 64 levels"):
        llm.info.info(path)
