"""llm.pack, and the commands on what it makes, as a folder and on the hub."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import safetensors.torch
from devices import Phones, deploy
from hub_support import stand_in_hub, switch_off
from runner_support import refusal, rewritten
from server_support import connect
from serving import serving
from tiny import tiny_checkpoint

import llm
from llm.artifact import packs
from llm.artifact.container import read_trailer
from llm.base import files, host
from llm.errors import UserError
from llm.export import export
from llm.info import info
from llm.pack import pack
from llm.spec.local_soc import laptop_soc
from llm.spec.socs import find_soc

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 8, "repetition_penalty": 1.5}
FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in GREEDY.items()]
EMULATED, LAPTOP = "tiny-SA8255-emulator.pte", "tiny-SC8380XP.pte"


def command(verb, *arguments, status=0, **environment):
    words = [sys.executable, "-m", f"llm.{verb}", *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == status, done.stderr
    return done


def tokens_of(model, backend="sim"):
    with llm.Session(model, backend=backend) as session:
        return session.generate("hello world", **GREEDY).output_ids


@pytest.fixture(scope="module")
def made(made_once):
    """Two builds, their pack, and the exporter's tokens. The checkpoint is gone."""

    def make(folder):
        source = folder / "tiny"
        tiny_checkpoint(source, "qwen3")
        (source / "README.md").write_text("---\nlicense: other\nlicense_name: tiny-terms\n---\n")
        (source / "LICENSE").write_text("Be kind.")
        sizes = {"context": 64, "prefill": 32, "calibration_tokens": 512, "scheme": "16a8w"}
        export(source, folder / "a.pte", soc="SA8255", emulator=True, **sizes)
        export(source, folder / "b.pte", soc="X Elite", check=False, **sizes)
        (folder / "tokens").write_text(json.dumps(tokens_of(folder / "b.pte")))
        command("pack", folder / "a.pte", folder / "pack")
        command("pack", folder / "b.pte", folder / "pack")
        source.rename(folder / "moved")

    return made_once("packed", (), make)


@pytest.fixture
def folder(made, tmp_path, monkeypatch):
    """A copy of the pack, on a computer with an empty cache."""
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "empty"))
    return shutil.copytree(made / "pack", tmp_path / "hub/someone/tiny")


@pytest.fixture
def expected(made):
    return json.loads((made / "tokens").read_text())


def test_it_runs_with_neither_checkpoint_nor_cache(folder, expected):
    done = command("run", folder, "--prompt", "hello world", "--json", *FLAGS, HF_HUB_OFFLINE="1")
    assert json.loads(done.stdout)["output_ids"] == expected and "simulation" in done.stderr
    assert tokens_of(folder / LAPTOP) == expected
    assert tokens_of(folder, "htp") == tokens_of(folder / EMULATED, "htp")
    with serving(folder, *FLAGS) as server:
        messages = [{"role": "user", "content": "hello world"}]
        reply = connect(server).chat.completions.create(model="m", messages=messages)
    assert reply.runner["output_ids"] == expected


def test_it_is_described_and_evaluated(folder, made):
    assert json.loads(command("info", folder, "--json").stdout)["soc"] == "SA8255"
    flags = ["--tokens", 64, "--generate", 0, "--json", "--checkpoint", made / "moved"]
    done = command("eval", folder, *flags)
    assert json.loads(done.stdout)["sqnr_db"] > 20 and "quantizing" not in done.stderr


def test_the_card_has_the_licence_and_the_figures(folder, made):
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    assert (card.data.license, card.data.license_name) == ("other", "tiny-terms")
    assert (folder / "LICENSE").read_text() == "Be kind."
    assert f"| {info(made / 'a.pte')['accuracy']['kl']:#.3g} |" in card.text
    assert LAPTOP in card.text and "not checked" in card.text and str(made) not in card.content


def test_packing_again_keeps_what_is_not_ours(folder, made, tiny_pte):
    card = folder / "README.md"
    card.write_text(card.read_text().replace("# tiny for", "# Mine, for") + "\nMy notes.\n")
    (folder / "weights/mine.safetensors").touch()
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    pack([folder / LAPTOP], folder)
    with pytest.raises(UserError, match="different models"):
        pack([tiny_pte()], folder)
    with pytest.raises(UserError, match="both for SC8380XP"):
        pack([folder / LAPTOP, made / "b.pte"], folder)
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before

    (clone := folder.with_name("clone")).mkdir()
    (clone / "README.md").write_text("---\nlicense: mit\n---\nHello")
    (clone / LAPTOP).write_text("another file")
    with pytest.raises(UserError, match="is not part of the pack"):
        pack([folder / LAPTOP], clone)
    pack([folder / EMULATED], clone)
    assert (clone / "README.md").read_text().startswith("---\nlicense: mit\n---\nHello\n\n<!--")


def test_the_hub_gives_only_the_files_in_use(folder, expected, tmp_path, monkeypatch):
    (folder / "setup.py").touch()
    with stand_in_hub(tmp_path, monkeypatch) as hub:
        assert info("someone/tiny")["soc"] == "SA8255" and hub.asked == {packs.INDEX, EMULATED}
        assert tokens_of("someone/tiny") == expected
        assert {name.split("/")[0] for name in hub.asked} == {
            packs.INDEX,
            EMULATED,
            LAPTOP,
            "weights",
        }
        with pytest.raises(UserError, match="does not serve it"):
            info("someone/other")
        switch_off(hub)
        assert tokens_of("someone/tiny") == expected


def test_a_snapdragon_gets_the_build_for_its_chip(folder, monkeypatch):
    monkeypatch.setattr(host, "HAS_EXPORTER", False)
    monkeypatch.setattr(host, "IS_ARM", True)

    def chosen(processor):
        monkeypatch.setattr(packs, "local_soc", lambda: laptop_soc(processor))
        return packs.find_build(folder).name

    assert chosen("Snapdragon(R) X Elite - X1E80100 - Qualcomm(R) Oryon(TM) CPU") == LAPTOP
    assert chosen("Snapdragon(R) X 10-core X1P64100 @ 3.40 GHz") == LAPTOP
    with pytest.raises(UserError, match="SA8255, SC8380XP, and none for SC8340XP"):
        chosen("Snapdragon(R) X Plus - X1P42100 - Qualcomm(R) Oryon(TM) CPU")
    with pytest.raises(UserError, match="is not known"):
        chosen("Virtual CPU")
    assert laptop_soc("Snapdragon (TM) 8cx Gen 3 @ 3.0 GHz") == find_soc("8cx Gen 3")


def test_a_device_and_a_bundle_get_theirs(folder, tmp_path, monkeypatch):
    phones = Phones(tmp_path, monkeypatch)
    phones.attach("other", soc="SM8650")
    assert "none for SM8650" in deploy(folder, "--prompt", "a").stderr
    car = phones.attach("car", soc="SA8255")
    assert deploy(folder, "--prompt", "a", "--max-tokens", 1).returncode == 0
    assert [path.name for path in car.rglob("*.pte")] == [EMULATED]
    assert "choose one with --soc" in deploy(folder, "--bundle", tmp_path / "out").stderr
    assert deploy(folder, "--bundle", tmp_path / "out", "--soc", "SA8255").returncode == 0
    assert (tmp_path / "out" / EMULATED).is_file()


@pytest.mark.parametrize(
    "name",
    ["../x.pte", "/tmp/x.pte", "a/x.pte", "C:x.pte", "a\\x.pte", "-x.pte", "x.py", "x.pte\n"],
)
def test_no_name_in_the_index_leads_out(folder, name):
    index = {"format_version": 3, "builds": [{"file": name, "soc": "SA8255", "emulator": True}]}
    (folder / packs.INDEX).write_text(json.dumps(index))
    with pytest.raises(UserError, match="is damaged"):
        info(folder)


def test_bad_weights_are_refused(folder):
    digests = read_trailer(folder / LAPTOP)["origin"]["weights_digests"]
    original = shutil.copy(folder / LAPTOP, folder.parent / "original.pte")

    def refused(message, block):
        origin = {"weights_digests": [digests[0], block, *digests[2:]]}
        rewritten(original, folder / LAPTOP, origin=origin)
        with pytest.raises(UserError, match=message):
            tokens_of(folder)

    refused("misnames its weights", "../../" + digests[1])
    refused("lacks weights/0000", "0" * 32)
    path = folder / f"weights/{digests[1]}.safetensors"
    tensors = {
        name: t[:1].clone() for name, t in safetensors.torch.load_file(path).items() if t.ndim
    }
    path.write_bytes(safetensors.torch.save(tensors))
    refused("safetensors is damaged", digests[1])
    digest = files.digest(path)
    path.rename(path.with_stem(digest))
    refused("do not fit it|the simulation failed", digest)


def test_no_code_in_a_pack_runs(folder, tmp_path):
    trap = f'__attribute__((constructor)) void f() {{ fopen("{tmp_path}/ran", "w"); }}'
    (folder / "trap.c").write_text(f"#include <stdio.h>\n{trap}")
    subprocess.run(["cc", "-shared", "-fPIC", "trap.c", "-o", "trap.so"], cwd=folder, check=True)
    (folder / "trap.py").write_text(f"open('{tmp_path}/ran', 'w')")
    package = {"name": "Trap", "interface": "f", "libraries": {"host": "./trap.so"}}
    original = shutil.copy(folder / EMULATED, tmp_path / "original.pte")
    changes = {"target": {"op_packages": [package]}, "recipe": {"plugins": ["./trap.py"]}}
    pte = rewritten(original, folder / EMULATED, **changes)
    assert "a file alone may run no code" in refusal(pte, "--prompt", "a")
    bundle = ["--bundle", tmp_path / "out", "--platform", "emulator"]
    assert "a file alone may run no code" in deploy(folder, *bundle).stderr
    with pytest.raises(UserError, match="not registered"):
        tokens_of(pte)
    with pytest.raises(UserError, match="a pack holds no code"):
        pack([pte], tmp_path / "again")
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_is_no_pack_says_so(tiny_model):
    assert "no pack, since it lacks qnn-llm.json" in command("info", tiny_model(), status=1).stderr
