"""The runner as part of someone else's build or process."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import executorch
import numpy as np
import pytest
from devices import require
from paths import ROOT
from releases import use_release
from runner_support import ids_file, refusal, run, turns
from tiny import START_OF_TURN
from variant_support import exported

from llm.runtime.native import library_path

pytestmark = pytest.mark.slow

TOOLS = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
EXECUTORCH = next(path for path in map(Path, executorch.__path__) if (path / "lib").is_dir())


def call(*arguments, status=0, **environment):
    done = subprocess.run(arguments, capture_output=True, text=True, env=TOOLS | environment)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def configure(source, build, *arguments, **options):
    return call("cmake", "-G", "Ninja", "-S", source, "-B", build, *arguments, **options)


def test_the_c_example_builds_against_the_installed_package(tiny_pte, tmp_path):
    # The layout of a wheel's site-packages, so that only relative paths can work.
    prefix, build = tmp_path / "llm/_native", tmp_path / "build"
    call("cmake", "--install", ROOT / "build", "--prefix", prefix)
    (tmp_path / "executorch").symlink_to(EXECUTORCH)
    configure(ROOT / "examples/c_api", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", build)
    (turn,) = turns(tiny_pte(), "--prompt", "hello", "--max-tokens", 16)
    printed = subprocess.check_output([build / "chat", tiny_pte(), "hello"]).decode()
    assert printed == f"{turn['text']} [{turn['stop_reason']}]\n"


def test_we_configure_beside_a_target_named_custom_ops(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.28)
        project(app CXX)
        add_library(custom_ops STATIC IMPORTED GLOBAL)
        add_subdirectory({ROOT}/runner_cpp runner)
        get_target_property(sources qnn_llama_custom_ops SOURCES)
        message(STATUS "ours: ${{sources}}")
    """)
    done = configure(tmp_path, tmp_path / "build", f"-DEXECUTORCH_ROOT={EXECUTORCH}")
    assert "ours: embedding.cpp" in done.stdout


def source_install(folder, targets):
    """As ExecuTorch installs a source build: its names for targets, and only some headers."""
    headers = folder / "include/executorch"
    for part in ("runtime", "extension/kernel_util"):
        shutil.copytree(EXECUTORCH / "include/executorch" / part, headers / part)
    package = folder / "lib/cmake/ExecuTorch/executorch-config.cmake"
    package.parent.mkdir(parents=True)
    package.write_text(
        "".join(
            f"""add_library({target} INTERFACE IMPORTED)
            target_compile_definitions({target} INTERFACE C10_USING_CUSTOM_GENERATED_MACROS)
            target_include_directories({target} INTERFACE
                {headers.parent} {headers}/runtime/core/portable_type/c10)\n"""
            for target in targets.split()
        )
    )
    return ["-DCMAKE_SYSTEM_NAME=Linux", f"-DEXECUTORCH_ROOT={folder}"]


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        (None, "ExecuTorch was not found in EXECUTORCH_ROOT"),
        ("executorch quantized_ops_lib", "lacks CPU kernels"),
        ("executorch portable_ops_lib", "lacks the quantized kernels"),
    ],
)
def test_a_device_build_names_what_its_executorch_lacks(tmp_path, targets, words):
    cross = source_install(tmp_path, targets or "")
    if not targets:
        shutil.rmtree(tmp_path / "lib")
    done = configure(ROOT / "runner_cpp", tmp_path / "build", *cross, status=1)
    assert words in " ".join(done.stderr.split())


def test_we_compile_against_the_headers_of_a_source_install(tmp_path):
    cross = source_install(tmp_path, "executorch portable_ops_lib quantized_ops_lib")
    configure(ROOT / "runner_cpp", tmp_path / "build", *cross, "-DCMAKE_BUILD_TYPE=Debug")
    users = call("grep", "-rl", "include <executorch", ROOT / "runner_cpp").stdout.split()
    assert len(users) == 2
    call("ninja", "-C", tmp_path / "build", *(f"{source}^" for source in users))


def test_the_boards_preset_needs_no_executorch(tmp_path):
    require(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
    done = configure(ROOT / "runner_cpp", tmp_path, "--preset=aarch64-linux", EXECUTORCH_ROOT="")
    assert "Without ExecuTorch" in done.stdout


def test_the_android_preset_asks_for_the_ndk(tmp_path):
    done = configure(
        ROOT / "runner_cpp", tmp_path, "--preset=android", status=1, ANDROID_NDK_ROOT=""
    )
    assert "set ANDROID_NDK_ROOT" in done.stderr


BOTH_SETS_OF_OPS = """
import sys, torch, llm
from executorch.exir import to_edge
from executorch.extension.llm.custom_ops import custom_ops
from executorch.runtime import Runtime

class Attention(torch.nn.Module):
    def forward(self, x):
        return torch.ops.llama.custom_sdpa(x, x, x, 0, None, 0.0, True)

x = torch.ones(1, 4, 2, 8)
program = to_edge(torch.export.export(Attention(), (x,))).to_executorch().buffer
open(sys.argv[2], "wb").write(program)

with llm.Session(sys.argv[1]) as session:
    assert session.generate("hello", max_tokens=2).output_ids
    names = Runtime.get().operator_registry.operator_names
    assert {"qnn_llama::embedding.out", "llama::custom_sdpa.out"} <= names
    (y,) = Runtime.get().load_program(program).load_method("forward").execute([x])
    assert torch.allclose(x, y)

import executorch.kernels.quantized  # registers kernels that the runner has linked too
"""


def test_executorchs_llama_ops_work_beside_ours_and_its_cpu_models_are_refused(tiny_pte, tmp_path):
    call(sys.executable, "-c", BOTH_SETS_OF_OPS, tiny_pte(), tmp_path / "cpu.pte")
    assert "made for the CPU: it asks for llama::custom_sdpa" in refusal(tmp_path / "cpu.pte")


# One token through every method of a step and the head, in ExecuTorch's runtime and QNN delegate.
IN_STOCK_EXECUTORCH = """
import ctypes, pathlib, sys, numpy as np, torch
from executorch.runtime import Runtime
from llm.artifact.container import read_trailer
from llm.artifact.manifest import read_manifest
from llm.qnn import sdk

path, logits, *libraries = map(pathlib.Path, sys.argv[1:])
for library in libraries:
    ctypes.CDLL(library)
for name in (sdk.HTP, sdk.SYSTEM):  # which the delegate opens by bare name
    ctypes.CDLL(sdk.library_folder() / name)
loaded, program = Runtime.get().load_program(path), read_trailer(path)["program"]
step = next(step for step in program["steps"] if step["tokens"] == 1)
mask = np.full(step["slots"] + 1, program["mask"]["hidden"], np.uint16)
mask[[0, -1]] = program["mask"]["visible"]
buffers = {"ids": np.int32([42]), "mask": mask}
sections = read_manifest(path).sections
prefix = np.frombuffer(sections["prefix_cache"].read(path), np.uint16)
for entry in program["cache"]:
    cache = np.full((entry["outer"], step["slots"], entry["inner"]), entry["fill"], np.uint16)
    first, prefix = np.split(prefix, [cache[:, 0].size])
    cache[:, 0] = first.reshape(cache[:, 0].shape)
    buffers[entry["name"]] = cache

def tensor(name, info):
    kind, _, section = name.rpartition(":")
    data = sections[section].read(path) if kind else buffers[name].tobytes()
    data = data[info.nbytes() if kind == "rows" else 0:][:info.nbytes()]
    dtype = {2: torch.int16, 3: torch.int32, 6: torch.float32, 27: torch.uint16}[info.dtype()]
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(info.sizes())

head = {"method": "head_1", "inputs": [step["output"]], "outputs": ["logits"]}
for segment in (*step["segments"], head):
    method = loaded.load_method(segment["method"])
    infos = map(method.metadata.input_tensor_meta, range(len(segment["inputs"])))
    results = method.execute(list(map(tensor, segment["inputs"], infos)))
    buffers |= {name: y.numpy().copy() for name, y in zip(segment["outputs"], results)}
encoding = program["logits"]
np.save(logits, (buffers["logits"].astype("f") - encoding["zero_point"]) * encoding["scale"])
"""


def test_a_file_runs_in_stock_executorch_with_our_op_linked_twice(
    tiny_model, tmp_path, monkeypatch
):
    use_release("2.49.40", tmp_path, monkeypatch)  # the only one that its wheel starts with
    pte = exported(tiny_model(), tmp_path, soc="SA8255", context=128, prefill=32)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.28)
        project(app CXX)
        add_subdirectory({ROOT}/runner_cpp runner EXCLUDE_FROM_ALL)
        add_library(app SHARED)
        target_link_libraries(app PRIVATE qnn_llama_custom_ops)
    """)
    configure(tmp_path, tmp_path / "build", f"-DEXECUTORCH_ROOT={EXECUTORCH}")
    call("cmake", "--build", tmp_path / "build")
    libraries = [tmp_path / "build/libapp.so", library_path()]
    stock = sys.executable, "-c", IN_STOCK_EXECUTORCH, pte, tmp_path / "y.npy", *libraries
    call(*stock, QNN_SDK_ROOT=os.environ["QNN_SDK_ROOT"])
    flags = ["--ids-file", ids_file(tmp_path, [START_OF_TURN, 42]), "--max-tokens", 0]
    run(pte, *flags, "--step-tokens", 1, "--dump-logits", tmp_path / "ours.npy")
    (expected,) = np.load(tmp_path / "ours.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy").ravel(), expected)


def test_of_our_code_the_library_exports_only_its_api():
    symbols = call("nm", "--dynamic", "--defined-only", "--demangle", library_path()).stdout
    assert " T qnn_llama_open" in symbols and " qnn_llama::" not in symbols


def test_only_one_folder_includes_the_systems_headers():
    sources = ROOT / "runner_cpp/src"
    system = re.compile(r"#include <(?!executorch/|arm_neon|\w+intrin)[^>]+\.h>")
    users = {path.parent for path in sources.rglob("*.*") if system.search(path.read_text())}
    assert users == {sources / "base/os/posix", sources / "base/os/windows"}
