"""What an app needs of the C library: sized structs, models inside files, forks, no leaks."""

import ctypes
import subprocess

import pytest
from paths import GOLDEN
from runner_support import build_app
from variant_support import cpu_op_pte

from llm.runtime.native import library_path

PTE = GOLDEN / "format1.pte"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    program = build_app(tmp_path_factory.mktemp("app"), library_path().parent)
    # Freed memory is spoilt, and counts as free at once.
    strict = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"}

    def run(*commands):
        printed = subprocess.check_output([program, *commands], text=True, env=strict, timeout=120)
        return [line for line in printed.splitlines() if not line.startswith("allocations")]

    return run


def test_a_program_of_a_later_release_is_told_what_this_library_lacks():
    library, session, size = ctypes.CDLL(library_path()), ctypes.c_void_p(), ctypes.c_size_t
    library.qnn_llama_last_error.restype = ctypes.c_char_p

    def opened(options):
        arguments = size(len(options)), bytes(PTE), options, ctypes.byref(session)
        return library.qnn_llama_open_sized(*arguments), library.qnn_llama_last_error()

    assert b"newer than this library" in opened(bytes(999) + b"\1")[1]
    assert b"smaller than in any release" in opened(bytes(8))[1]
    assert opened(bytes(1000))[0] == 0
    info = ctypes.create_string_buffer(b"\xff" * 1000, 1000)
    assert library.qnn_llama_get_info_sized(size(1000), session, info) == 0
    assert info.raw[:4] == (128).to_bytes(4, "little") and not any(info.raw[500:])
    library.qnn_llama_close(session)


@pytest.mark.parametrize("offset", [0, 4096, 5004, 7])
@pytest.mark.parametrize("cpu_op", [False, True])
def test_a_model_opens_inside_another_file(app, tiny_pte, tmp_path, offset, cpu_op):
    model = cpu_op_pte(tiny_pte) if cpu_op else PTE
    data = model.read_bytes()
    (tmp_path / "apk").write_bytes(b"x" * offset + data + b"y" * 100)
    (alone,) = app(f"open:0:{model}", "say:0")
    assert alone.startswith("ids ")
    assert app(f"open_fd:0:{offset}:{len(data)}:{tmp_path}/apk", "say:0", "close:0") == [alone]


def test_a_descriptor_is_checked(app):
    size = PTE.stat().st_size
    assert app(f"open_fd:0:0:-1:{PTE}", "say:0")[0].startswith("ids ")
    for place, words in {
        f"1:{size}:{PTE}": "lie outside",
        f"-1:10:{PTE}": "lie outside",
        f"{2**62}:{2**62}:{PTE}": "lie outside",
        f"0:{size - 1}:{PTE}": "truncated",
        f"0:0:{PTE}": "not a .pte",
        "0:-1:/absent": "Bad file descriptor",
        "0:-1:/": "not a regular file",
    }.items():
        assert words in app(f"open_fd:0:{place}")[0]


def test_a_fork_is_refused_while_a_session_is_open_and_only_then(app):
    use = [f"open:1:{PTE}", "say:0", "close:0", "exit"]
    ids, *refusals, status, after = app(f"open:0:{PTE}", "say:0", "fork", *use, "say:0")
    assert ["was forked" in line for line in refusals] == [True, False] * 2  # each has a fix
    assert (status, after) == ("child 0", ids)
    use = [f"open:0:{PTE}", "say:0", "close:0"]
    assert app(*use, "fork", *use, "exit") == [ids, ids, "child 0"]


@pytest.mark.parametrize("cpu_op", [False, True])
def test_opening_and_closing_leaks_nothing(app, tiny_pte, cpu_op):
    cycle = [f"open:0:{cpu_op_pte(tiny_pte) if cpu_op else PTE}", "close:0"]
    before, after = (line.split() for line in app(*cycle * 5, "heap", *cycle * 40, "heap"))
    # malloc rounds blocks by where they fall, so the sum wavers. Any leak takes 32 bytes a time.
    assert int(after[1]) - int(before[1]) < 40 * 32 and after[2] == before[2]
