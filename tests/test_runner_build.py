"""The runner as part of someone else's build or process."""

import os
import subprocess
import sys
from pathlib import Path

import executorch
import pytest
from runner_support import refusal, turns

from llm.native import library_path

ROOT = Path(__file__).parents[1]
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


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        (None, "ExecuTorch was not found"),
        ("executorch portable_ops_lib quantized_ops_lib", "lacks the QNN delegate"),
        ("executorch qnn_executorch_backend portable_ops_lib", "lacks the quantized kernels"),
        ("executorch qnn_executorch_backend portable_ops_lib quantized_ops_lib", ""),
    ],
)
def test_a_device_build_names_what_its_executorch_lacks(tmp_path, targets, words):
    if targets:  # as an installed source build names them
        package = tmp_path / "lib/cmake/ExecuTorch/executorch-config.cmake"
        package.parent.mkdir(parents=True)
        package.write_text(
            "".join(f"add_library({t} INTERFACE IMPORTED)\n" for t in targets.split())
        )
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", f"-DEXECUTORCH_ROOT={tmp_path}"]
    done = configure(ROOT / "runner_cpp", tmp_path / "build", *cross, status=1 if words else 0)
    assert words in " ".join(done.stderr.split())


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


def test_of_our_code_the_library_exports_only_its_api():
    symbols = call("nm", "--dynamic", "--defined-only", "--demangle", library_path()).stdout
    assert " T qnn_llama_open" in symbols and " qnn_llama::" not in symbols
