"""Bundles. The emulator's is run. Those of devices are only packed, from files made up here."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import msgspec
import pytest
from devices import SETTINGS, deploy
from runner_support import golden_manifest

from llm.artifact.container import write_container
from llm.base.elf import read_elf
from llm.device.build.bundle import bundle_files
from llm.device.build.bundle_folder import write_bundle
from llm.device.build.qnn_files import qnn_files
from llm.device.platforms import ANDROID, LINUX
from llm.errors import UserError
from llm.qnn import sdk
from llm.runtime import native
from llm.spec.socs import SOCS

COMPILER = sdk.version()


def manifest(**target):
    return golden_manifest(target={"emulator": False, **target})


MANIFEST = manifest()
TARGET = MANIFEST.target
QNN = {"libQnnHtp.so", "libQnnSystem.so", "libQnnHtpV75Stub.so", "libQnnHtpV75Skel.so"}
OURS = {"qnn_llama_runner", "libqnn_llama.so", "libqnn_executorch_backend.so", "run.sh", "x.pte"}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name in (*SETTINGS, "QNN_SDK_ROOT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def android_build(tmp_path_factory):
    """Laid out as the preset's, with no run paths. Compiled here, then labelled as aarch64."""
    root = tmp_path_factory.mktemp("android")
    (root / "main.c").write_text("int main() { return 0; }")
    chain = ["executorch/lib/backends/libqnn_executorch_backend.so", "build/lib/libqnn_llama.so"]
    paths = [root / name for name in (*chain, "build/bin/qnn_llama_runner")]
    needs = []
    for path in paths:
        path.parent.mkdir(parents=True)
        program = f"-Wl,-I/system/bin/linker64,-rpath-link,{paths[0].parent}"
        kind = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}"] if path.suffix else [program]
        command = ["cc", root / "main.c", *kind, "-Wl,--no-as-needed", *needs, "-o", path]
        subprocess.run(command, check=True)
        needs = [path]
    for path in paths:
        with path.open("r+b") as file:
            file.seek(18)  # e_machine
            file.write((183).to_bytes(2, "little"))
    (root / "build/CMakeCache.txt").write_text(f"EXECUTORCH_ROOT:PATH={root}/executorch\n")
    return root / "build"


def libraries(version, folder, skels):
    names = [f"{folder}/libQnn{name}.so" for name in ("Htp", "System", "HtpPrepare")]
    for htp in (73, 75):
        names += [f"{folder}/libQnnHtpV{htp}Stub.so", f"{skels(htp)}/libQnnHtpV{htp}Skel.so"]
    return {name: f"{name}\0v{version}.260810104044\0" for name in names}


@pytest.fixture
def use_sdk(tmp_path, monkeypatch):
    def use(version, folder="aarch64-android"):
        for name, text in libraries(version, folder, "hexagon-v{}/unsigned".format).items():
            (tmp_path / version / "lib" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / version / "lib" / name).write_text(text)
        monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path / version))

    return use


@pytest.fixture
def pte(tmp_path):
    path = tmp_path / "x.pte"
    write_container(
        path, lambda file: file.write(b"\0\0\0\0ET12"), {}, msgspec.to_builtins(MANIFEST)
    )
    return path


def test_a_bundle_runs_from_its_own_files_alone(tiny_pte, tmp_path):
    done = deploy(tiny_pte(), "--bundle", tmp_path / "out", "--platform", "emulator")
    assert done.returncode == 0, done.stderr
    moved = (tmp_path / "out").rename(tmp_path / "copied by hand")
    (moved / "qnn_llama_runner").chmod(0o644)
    flags = ["--prompt", "it's $(here)", "--temperature", "0", "--max-tokens", "2", "--json"]
    environment = {"PATH": os.defpath, "LD_DEBUG": "libs", "QNN_SDK_ROOT": "/nowhere"}
    options = {"capture_output": True, "text": True, "check": True}
    there = subprocess.run(["sh", moved / "run.sh", *flags], env=environment, **options)
    here = subprocess.run([native.runner_path(), "--model", tiny_pte(), *flags], **options)
    for key in ("prompt_ids", "output_ids"):
        assert json.loads(there.stdout)[key] == json.loads(here.stdout)[key]
    loaded = re.findall(r"calling (?:init|fini): (/.*?)(?: \[\d+\])?$", there.stderr, re.MULTILINE)
    own = {Path(path) for path in loaded if not re.match(r"/(usr/)?lib(64)?/[^p]", path)}
    assert own == set(moved.glob("lib*"))


def test_an_android_bundle_has_the_stub_and_skel_of_its_htp(pte, android_build, use_sdk, tmp_path):
    use_sdk("2.100.0")
    done = deploy(pte, "--bundle", tmp_path / "out", "--runner", android_build)
    assert done.returncode == 0, done.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == OURS | QNN
    assert (tmp_path / "out/libQnnHtpV75Skel.so").read_text().startswith("hexagon-v75/unsigned/")


def test_the_runner_must_be_built_for_the_device(pte, android_build, use_sdk, tmp_path):
    use_sdk(COMPILER)
    alone = shutil.copy(android_build / "bin/qnn_llama_runner", tmp_path)
    for platform, runner, message in [
        (ANDROID, native.runner_path(), "built for the emulator on x86-64, not for Android"),
        (LINUX, android_build, "built for Android, not for aarch64 Linux"),
        (ANDROID, Path(alone), "needs libqnn_llama.so"),
        (ANDROID, pte, "no compiled program"),
        (ANDROID, tmp_path / "none", "cannot open"),
    ]:
        with (
            pytest.raises(UserError, match=message),
            bundle_files(pte, MANIFEST, platform, runner),
        ):
            pass


def test_an_sdk_must_be_new_enough(use_sdk):
    use_sdk("2.5.0")
    with pytest.raises(UserError, match=r"compiled by QNN 2\.49\.40, .* older: 2\.5\.0"):
        qnn_files(ANDROID, TARGET)
    use_sdk(COMPILER)
    with pytest.raises(UserError, match=r"libQnnHtpV79Stub\.so is missing"):
        qnn_files(ANDROID, manifest(htp=79).target)


def test_linux_takes_the_aarch64_wheel_unless_there_is_an_sdk(use_sdk, tmp_path, monkeypatch):
    version = importlib.metadata.version("onnxruntime-qnn")
    wheel = tmp_path / f"onnxruntime_qnn-{version}-py3-none-manylinux_2_34_aarch64.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        info = f"onnxruntime_qnn-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: onnxruntime-qnn\nVersion: {version}\n"
        archive.writestr(f"{info}/METADATA", metadata)
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
        for name, text in libraries(
            COMPILER, "onnxruntime_qnn", lambda _: "onnxruntime_qnn"
        ).items():
            archive.writestr(name, text)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    first = qnn_files(LINUX, TARGET)
    wheel.unlink()
    assert set(first) == QNN and qnn_files(LINUX, TARGET) == first

    for folder in ("aarch64-oe-linux-gcc9.3", "aarch64-oe-linux-gcc11.2"):
        use_sdk("2.100.0", folder)
        assert qnn_files(LINUX, TARGET)["libQnnHtp.so"].read_text().startswith(folder)


@pytest.mark.real
def test_the_published_aarch64_wheel_serves_every_htp():
    for htp in {soc.htp for soc in SOCS}:
        files = qnn_files(LINUX, manifest(htp=htp, qnn_version=COMPILER).target)
        machines = [read_elf(path).machine for path in files.values()]
        assert machines == ["aarch64", "aarch64", "aarch64", "hexagon"]


def test_only_the_named_libraries_of_op_packages_travel(
    pte, android_build, use_sdk, tmp_path, monkeypatch
):
    def bundled(*named, **paths):
        monkeypatch.setenv("QNN_LLAMA_OP_PACKAGES", ":".join(str(tmp_path / n) for n in named))
        libraries = {kind: str(tmp_path / path) for kind, path in paths.items()}
        packages = [{"name": "Triple", "interface": "TripleProvider", "libraries": libraries}]
        with bundle_files(pte, manifest(op_packages=packages), ANDROID, android_build) as files:
            added = {name: files[name] for name in files.keys() - OURS - QNN}
            return added, files["run.sh"].read_text()

    use_sdk(COMPILER)
    named = "arm/libOps.so", "libOpsHtp.so", "private/run.sh"
    for name in named:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    files, script = bundled(*named, host="x86/a.so", cpu="arm/libOps.so", htp="moved/libOpsHtp.so")
    assert files.keys() == {"libOps.so", "libOpsHtp.so", "libQnnHtpPrepare.so"}
    assert files["libOpsHtp.so"] == tmp_path / "libOpsHtp.so"
    assert 'export QNN_LLAMA_OP_PACKAGES="$here"/libOps.so:"$here"/libOpsHtp.so\n' in script
    with pytest.raises(UserError, match="a file alone may run no code"):
        bundled("libOpsHtp.so", cpu="arm/libOps.so", htp="libOpsHtp.so")
    with pytest.raises(UserError, match="same name on the device"):
        bundled(*named, htp="run.sh")
    with pytest.raises(UserError, match="missing: the htp library of op package Triple"):
        bundled("libGone.so", htp="libGone.so")


def test_a_bundle_overwrites_nothing_of_the_users(pte, android_build, use_sdk, tmp_path):
    use_sdk(COMPILER)
    content = pte.read_bytes()
    with bundle_files(pte, MANIFEST, ANDROID, android_build) as files:
        for _ in range(2):
            write_bundle(files, pte.parent)
        assert pte.read_bytes() == content
        (tmp_path / "run.sh").write_text("mine")
        for folder, message in ((tmp_path, "not from a bundle"), (pte, "not a folder")):
            with pytest.raises(UserError, match=message):
                write_bundle(files, folder)
    assert (tmp_path / "run.sh").read_text() == "mine"


@pytest.fixture
def bundle(android_build, use_sdk, tmp_path):
    """Bundles a new model with this content into `models`, or else the one that is there."""
    use_sdk(COMPILER)

    def bundle(content=None, name="x.pte", mode=0o644):
        source = tmp_path / ("fresh" if content else "models") / name
        if content:
            source.parent.mkdir(exist_ok=True)
            source.write_text(content)
            source.chmod(mode)
        with bundle_files(source, MANIFEST, ANDROID, android_build) as files:
            write_bundle(files, tmp_path / "models")

    (tmp_path / "models").mkdir()
    return bundle


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("name", ["x.pte", "libQnnHtp.so", "qnn_llama_runner", "run.sh"])
@pytest.mark.parametrize("bundled_before", [False, True])
def test_a_file_that_no_bundle_wrote_is_not_replaced(bundle, tmp_path, name, bundled_before):
    if bundled_before:
        bundle("first")
    with (tmp_path / "models" / name).open("a") as file:
        file.write("mine\n")
    before = contents(tmp_path / "models")
    with pytest.raises(UserError, match=f"models/{name} exists, and is not from a bundle"):
        bundle("second")
    assert contents(tmp_path / "models") == before


@pytest.mark.parametrize("content", [None, "mine"])
def test_a_model_that_was_in_the_folder_before_stays_the_users(bundle, tmp_path, content):
    (model := tmp_path / "models/x.pte").write_text("mine")
    bundle(content)
    with pytest.raises(UserError, match="not from a bundle"):
        bundle("second")
    assert model.read_text() == "mine"


def test_a_bundle_is_updated_even_after_an_interruption(bundle, use_sdk, tmp_path, monkeypatch):
    def interrupt_at_the_model(source, target, copy=shutil.copyfile):
        if source.suffix == ".pte":
            raise KeyboardInterrupt
        copy(source, target)

    bundle("first")
    bundle("other", name='é "\n.pte')
    use_sdk("2.100.0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", interrupt_at_the_model)
        bundle("second")
    use_sdk("2.51.0")
    bundle("another", name='é "\n.pte')
    bundle("third")
    found = contents(tmp_path / "models")
    assert (found.pop('é "\n.pte'), found["x.pte"]) == (b"another", b"third")
    assert found.keys() == OURS | QNN and b"2.51.0" in found["libQnnHtp.so"]


def test_a_bundle_with_no_record_is_updated_and_loses_nothing(bundle, use_sdk, tmp_path):
    bundle("first")
    script = tmp_path / "models/run.sh"
    script.write_text(script.read_text().partition("# bundled")[0])
    bundle("second")
    use_sdk("2.100.0")
    bundle("third")
    (kept,) = script.parent.glob("replaced-*")
    assert contents(kept) == {"x.pte": b"first"} and contents(script.parent)["x.pte"] == b"third"


@pytest.mark.parametrize("modes", [[0o600], [0o640], [0o644], [0o644, 0o600], [0o600, 0o644]])
def test_a_private_model_stays_private(bundle, tmp_path, modes):
    for mode in modes:
        bundle(f"build {mode}", mode=mode)
    assert (tmp_path / "models/x.pte").stat().st_mode & 0o777 == min(modes)
