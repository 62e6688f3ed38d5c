"""What is passed on of an op package. A working one needs the Hexagon SDK, so these hold no op."""

import subprocess
from dataclasses import replace

import pytest
import torch
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.exir._serialize._program import deserialize_pte_binary
from runner_support import refusal, rewritten
from variant_support import exported, gated, opened, variant

import llm
from llm import UserError
from llm.artifact.manifest import PackageRecord, StepRecord, read_manifest
from llm.qnn.lowering.builder import RULES
from llm.qnn.packages import PACKAGES
from llm.stages import assemble
from llm.stages import compile as compiling
from llm.stages.reopen import reopen

INTERFACE = "DemoInterfaceProvider"
NO_STEP = StepRecord(1, 2, 1, "", [], ddr_bytes=None, spill_bytes=None, est_cycles=None)
SOURCE = """
#include <stdio.h>
unsigned long DemoInterfaceProvider(void* interface) { return 1; }
int op_pkg_init(void* package) { fclose(fopen(CALLED, "w")); return 1; }
"""


@pytest.fixture
def libraries(tmp_path):
    """One library, marked as built for each of the three processors."""
    paths = {kind: tmp_path / f"libDemo_{kind}.so" for kind in ("host", "cpu", "htp")}
    flags = ["-shared", "-fPIC", f'-DCALLED="{tmp_path}/called"', "-o", paths["host"]]
    subprocess.run(["cc", *flags, "-xc", "-"], input=SOURCE, text=True, check=True)
    built = paths["host"].read_bytes()
    for kind, machine in (("cpu", 183), ("htp", 164)):
        paths[kind].write_bytes(built[:18] + machine.to_bytes(2, "little") + built[20:])
    return paths


@pytest.fixture(autouse=True)
def no_named_libraries(monkeypatch):
    monkeypatch.setenv("QNN_LLAMA_OP_PACKAGES", "")


@pytest.fixture
def block():
    llm.register_rule(torch.sin)(lambda b, x: b.op("Sine", [x], package="Demo"))
    yield variant(gated(torch.sin))
    del RULES["sin"]
    PACKAGES.clear()


def entries(options):
    infos = flatbuffer_to_option(options).op_package_options.op_package_infos
    assert {(i.op_package_name, i.interface_provider) for i in infos} == {("Demo", INTERFACE)}
    return [(i.platform.name, i.target.name, i.op_package_path) for i in infos]


def test_the_compiler_calls_the_host_library(block, libraries, tiny_model, tmp_path):
    llm.register_op_package("Demo", INTERFACE, **libraries)
    with pytest.raises(UserError, match="the HTP compiler"):
        exported(tiny_model(), tmp_path, block=block)
    assert (tmp_path / "called").exists()


def test_libraries_reach_the_options_and_the_manifest(
    block, libraries, tiny_model, tmp_path, monkeypatch
):
    """The package compiles nothing, so the export is watched on either side of the compiler."""
    seen = {}

    def compile_heads(model, options, groups, workers, compile_all=compiling.compile_all):
        seen.update(packages=options.packages, key=options.cache_key(), options=options)
        return compile_all(model, replace(options, packages=()), groups[-1:], workers)

    monkeypatch.setattr(compiling, "compile_all", compile_heads)
    monkeypatch.setattr(assemble, "check_binaries", lambda *_: None)
    monkeypatch.setattr(assemble, "_step_record", lambda *_: NO_STEP)
    llm.register_op_package("Demo", INTERFACE, **libraries)
    llm.register_op_package("Unused", INTERFACE, host=tmp_path / "absent.so")
    path = exported(tiny_model(), tmp_path, block=block, emulator=False, verify=0)

    assert seen["packages"] == [PACKAGES["Demo"]]
    *_, head = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    assert entries(head.delegates[0].compile_specs[0].value) == [
        ("X86_64", "CPU", "libDemo_host.so"),
        ("AARCH64_ANDROID", "CPU", "libDemo_cpu.so"),
        ("AARCH64_ANDROID", "HTP", "libDemo_htp.so"),
        ("UNKNOWN", "CPU", "libDemo_cpu.so"),
        ("UNKNOWN", "HTP", "libDemo_htp.so"),
    ]
    paths = {kind: str(path) for kind, path in libraries.items()}
    assert read_manifest(path).target.op_packages == [PackageRecord("Demo", INTERFACE, paths)]
    assert str(tmp_path).encode() not in path.read_bytes()

    with libraries["host"].open("ab") as file:
        file.write(b"rebuilt")
    assert seen["options"].cache_key() != seen["key"]


def test_a_faulty_package_is_refused_before_any_work(block, libraries, tiny_model, tmp_path):
    def refusal(name="Demo", interface=INTERFACE, **changes):
        llm.register_op_package(name, interface, **libraries | changes)
        with pytest.raises(UserError) as error:
            opened(tiny_model(), tmp_path, block, emulator=False)
        return str(error.value)

    assert "op package 'Demo', which is not registered" in refusal(name="Other")
    assert "gone.so, the htp library of op package Demo, is missing" in refusal(
        htp=tmp_path / "gone.so"
    )
    assert f"does not export Wrong\n  fix: it exports {INTERFACE}" in refusal(interface="Wrong")
    assert "does not export fopen" in refusal(interface="fopen")  # it only imports that
    other = tmp_path / "other.so"
    other.write_bytes(libraries["host"].read_bytes().replace(b"op_pkg_init", b"other_entry"))
    assert "does not export op_pkg_init" in refusal(host=other)
    assert "is for aarch64" in refusal(htp=libraries["cpu"])
    assert "no compiled program or library" in refusal(host=__file__)
    assert "has no htp library" in refusal(htp=None)
    (tmp_path / "dsp").mkdir()
    twin = libraries["htp"].rename(tmp_path / "dsp" / libraries["cpu"].name)
    assert "two libraries of op packages are named libDemo_cpu.so" in refusal(htp=twin)


@pytest.mark.parametrize("recorded", ["{}/libDemo_host.so", "./libDemo_host.so", "libDemo_host.so"])
def test_a_file_loads_only_a_library_that_the_user_names(
    libraries, tiny_pte, tmp_path, monkeypatch, recorded
):
    host = {"host": recorded.format(tmp_path)}
    package = {"name": "Demo", "interface": INTERFACE, "libraries": host}
    path = rewritten(tiny_pte(), tmp_path / "x.pte", target={"op_packages": [package]})
    for named in ("", f":{libraries['cpu']}:{tmp_path}"):
        monkeypatch.setenv("QNN_LLAMA_OP_PACKAGES", named)
        assert "a file alone may run no code" in refusal(path, "--prompt", "hi")
        assert not (tmp_path / "called").exists()

    llm.register_op_package("Demo", INTERFACE, **libraries)
    PACKAGES.clear()
    assert f"op package Demo from {libraries['host']}" in refusal(path, "--prompt", "hi")
    assert (tmp_path / "called").exists()


def test_eval_loads_no_package_on_a_files_word(tiny_pte, tmp_path):
    package = {"name": "Demo", "interface": INTERFACE, "libraries": {"host": "/libDemo.so"}}
    path = rewritten(tiny_pte(), tmp_path / "x.pte", target={"op_packages": [package]})
    with pytest.raises(UserError, match=r"(?s)op package Demo in /libDemo.so.*--plugin"):
        reopen(path, read_manifest(path))
