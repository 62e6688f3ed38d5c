"""The device's path, run here: the code that ships, on the board of board.py."""

import functools
import itertools
import json
import re
import shutil

import numpy as np
import pytest
from board import Board
from devices import sshd
from runner_support import build_app, ids_file, rewritten, run, turns
from variant_support import cpu_op_pte

from llm.base.elf import read_elf

pytestmark = pytest.mark.slow

GREEDY = ["--raw", "--prompt", "hello", "--temperature", "0", "--max-tokens", "2", "--json"]
SEVERAL = {"shards": 2, "context": (64, 128), "verify": 4}
# Prompt chunks this long overflow the small VTCM of QCM6490, so the graphs spill.
SPILLING = {"soc": "QCM6490", "shards": 2, "context": 2048, "prefill": 512}
BURST, POWER_SAVER = 160, 64  # their voltage corners


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    return Board(tmp_path_factory.mktemp("board"))


@pytest.fixture(scope="module")
def app(board, tiny_pte, tmp_path_factory):
    """Runs app.c on the library and QNN of a bundle."""

    @functools.cache
    def program(pte):
        return build_app(tmp_path_factory.mktemp("app"), board.bundle(pte), "aarch64-linux-gnu-gcc")

    def start(*commands, like=None, errors=0, **environment):
        environment["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0"
        done = board.shell([program(like or tiny_pte()), *commands], **environment)
        failed = len(re.findall("^error", done.stdout, re.MULTILINE))
        assert done.status == 0 and failed == errors, done.stdout + done.stderr
        return done

    return start


def output_ids(stdout):
    return json.loads(stdout)["output_ids"]


def test_a_boards_bundle_needs_nothing_but_pip_and_is_built_once(board, tiny_pte, tmp_path):
    flags = [tiny_pte(), "--bundle", tmp_path, "--platform", "aarch64-linux"]
    board.deploy(*flags, stand_in=False)
    assert not re.search("download|build", board.deploy(*flags, stand_in=False).stderr)
    qnn = {f"libQnn{name}.so" for name in ("Htp", "System", "HtpV73Stub", "HtpV73Skel")}
    ours = {"qnn_llama_runner", "libqnn_llama.so"}
    assert {path.name for path in tmp_path.iterdir()} == qnn | ours | {"run.sh", tiny_pte().name}
    for name in ours:
        needed = set(read_elf(tmp_path / name).needed) - ours
        assert needed <= {
            "libc.so.6",
            "libm.so.6",
            "libdl.so.2",
            "libpthread.so.0",
            "ld-linux-aarch64.so.1",
        }
    # Qualcomm's own libQnnHtp.so takes our calls, up to where it looks for a Snapdragon.
    done = board.run(tmp_path, *GREEDY)
    assert done.status == 1 and re.search(r"error: cannot .* \(QNN error \d+\)\n", done.stderr)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "cpu op"])
def test_the_arm_runners_logits_equal_the_hosts(board, tiny_pte, tmp_path, kind):
    pte = cpu_op_pte(tiny_pte) if kind == "cpu op" else tiny_pte(kind, **SEVERAL)
    flags = ["--ids-file", ids_file(tmp_path, [*range(20, 50)] * 3), "--temperature", 0]
    flags += ["--max-tokens", 6, "--json"]
    there = board.run(board.bundle(pte), *flags, "--dump-logits", tmp_path / "arm.npy")
    here = run(pte, *flags, "--dump-logits", tmp_path / "x86.npy")
    assert there.status == 0 and "note:" not in there.stderr, there.stderr
    assert output_ids(there.stdout) == output_ids(here.stdout)
    np.testing.assert_array_equal(np.load(tmp_path / "arm.npy"), np.load(tmp_path / "x86.npy"))
    assert set(there.numbers("tensors_copied")) == {(0,)}
    assert set(there.numbers("in_force")) == {(BURST, 0)}
    assert there.numbers("rpcmem_alloc") == [(25, 1)]


def test_a_runner_without_executorch_refuses_cpu_ops(board, tiny_pte):
    done = board.run(board.bundle(tiny_pte()), *GREEDY, "--model", cpu_op_pte(tiny_pte))
    assert done.status == 1 and "built without ExecuTorch\n  fix: let `python -m llm" in done.stderr


def test_a_device_build_loads_and_runs(board, tiny_pte):
    done = board.run(board.bundle(tiny_pte(emulator=False, shards=2)), *GREEDY)
    assert done.status == 0 and done.counts["contextCreateFromBinary"] == 3, done.stderr
    assert set(done.numbers("tensors_copied")) == {(0,)}


def test_a_board_answers_over_ssh(board, tiny_pte, tmp_path, monkeypatch):
    with sshd(tmp_path, monkeypatch, **board.environment) as url:
        done = board.deploy(tiny_pte(), "--device", url, *GREEDY)
    assert "aarch64 Linux" in done.stderr and "emulator" not in done.stderr
    assert output_ids(done.stdout) == output_ids(run(tiny_pte(), *GREEDY).stdout)


# As in ExecuTorch's HtpDevice.cpp: the sleep latency, the voltage corner and the polling time.
@pytest.mark.parametrize(
    ("mode", "values"),
    [
        (None, (40, 160, 9999)),
        ("burst", (40, 160, 9999)),
        ("sustained-high-performance", (100, 128, 9999)),
        ("high-performance", (100, 128, 9999)),
        ("balanced", (1000, 112, 0)),
        ("low-balanced", (1000, 96, 0)),
        ("high-power-saver", (1000, 80, 0)),
        ("power-saver", (1000, 64, 0)),
        ("low-power-saver", (1000, 48, 0)),
        ("default", None),
    ],
)
def test_performance_modes_vote_and_withdraw(board, tiny_pte, mode, values):
    flags = ["--performance-mode", mode] if mode else []
    done = board.run(board.bundle(tiny_pte()), "--chat", *flags)
    assert done.status == 0
    if not values:
        assert "createPowerConfigId" not in done.counts
        return
    votes = done.numbers("clocks")
    assert votes and votes == [(0, 16, *values[:2]), (1, 4, 2000, 48)] * (len(votes) // 2)
    assert {*done.numbers("rpc_latency")} == {(100,)} and {*done.numbers("rpc_polling")} == {
        values[2:]
    }
    first_uses = list(done.counts)
    order = ["logCreate", "backendCreate", "deviceCreate", "clocks", "contextCreateFromBinary"]
    assert sorted(order, key=first_uses.index) == order


def voltages(done):
    """Those at which graphs ran, with each run of equal ones as one."""
    return [voltage for (voltage, _), _ in itertools.groupby(done.numbers("in_force"))]


def test_an_idle_npu_relaxes_and_each_request_votes_again(app, tiny_pte):
    slow, free = (
        ["mode:power-saver", f"open:1:{tiny_pte()}"],
        ["mode:default", f"open:2:{tiny_pte()}"],
    )
    says = ["idle", "say:0", "idle", "say:2", "say:1", "say:0", "close:0", "idle", "say:1"]
    done = app(f"open:0:{tiny_pte()}", *slow, *free, *says, "close:1", "close:2")
    assert voltages(done) == [BURST, 0, POWER_SAVER, BURST, POWER_SAVER]


def test_a_vote_that_another_models_load_drops_is_cast_again(app, tiny_pte):
    other = ["mode:default", f"open:1:{tiny_pte(**SEVERAL)}"]
    done = app(f"open:0:{tiny_pte()}", *other, "say:0", "close:0", "close:1")
    assert voltages(done) == [BURST]


def test_only_burst_on_v81_speeds_up_the_ddr(app, tiny_pte, tmp_path):
    pte = rewritten(tiny_pte(), tmp_path / "x.pte", target={"htp": 81})
    slower = ["mode:high-performance", f"open:1:{pte}", "idle", "say:1"]
    done = app(f"open:0:{pte}", "say:0", *slower, "close:0", "close:1")
    assert set(done.numbers("in_force")) == {(BURST, 1), (128, 0)}
    done = app(f"open:0:{pte}", "say:0", "close:0", STAND_IN_FAIL="fast_ddr:3")
    assert voltages(done) == [BURST]


def test_only_the_qnn_that_compiled_a_file_accelerates_its_load(board, tiny_pte):
    own = re.search(rb"v\d+\.\d+\.\d+\.\d{12}\w*", tiny_pte().read_bytes())[0].decode()
    for build, accelerates in ((own, 1), (own + "_1", 0)):
        done = board.run(board.bundle(tiny_pte()), "--chat", STAND_IN_BUILD_ID=build)
        assert done.status == 0 and done.numbers("load_switches") == [(1, accelerates)] * 2


def test_a_binary_loads_without_the_switches_that_are_refused(board, tiny_pte):
    bundle = board.bundle(tiny_pte(**SPILLING))
    done = board.run(bundle, "--chat", STAND_IN_FAIL="load_switches:2")
    assert done.status == 0 and "note:" not in done.stderr, done.stderr
    assert [joins for joins, _ in done.numbers("contextCreateFromBinary")] == [0, 1, 1, 1]


@pytest.mark.parametrize("variable", ["DSP_LIBRARY_PATH", "ADSP_LIBRARY_PATH"])
def test_our_skel_is_found_first_and_the_boards_folders_stay(board, tiny_pte, tmp_path, variable):
    bundle, theirs = board.bundle(tiny_pte()), {variable: f"/none;{board.wheel}"}
    assert f"skel {bundle}" in board.run(bundle, "--chat", **theirs).calls
    # As in an app that has its skel among its assets.
    ignore = shutil.ignore_patterns("*Skel.so")
    bare = shutil.copytree(bundle, tmp_path / "bare", ignore=ignore)
    done = board.run(bare, "--chat", **theirs)
    assert f"skel {board.wheel}" in done.calls
    lists = [call.split()[1].split(";") for call in done.calls if call.startswith("dsp_path")]
    assert len(lists) == 2 and lists[0] == lists[1] and "/vendor/lib/rfsa/adsp" in lists[0]
    assert lists[0][:3] == [str(bare), "/none", str(board.wheel)]


def test_a_second_session_does_not_lengthen_the_dsps_path(app, tiny_pte):
    done = app(*[f"open:0:{tiny_pte()}", "close:0"] * 2)
    paths = [call for call in done.calls if call.startswith("dsp_path")]
    assert len(paths) == 4 and len(set(paths)) == 1


def test_a_reply_goes_on_when_the_npu_restarts(board, tiny_pte, tmp_path):
    flags = ["--ids-file", ids_file(tmp_path, [*range(20, 50)] * 2), "--temperature", 0]
    flags += ["--max-tokens", 4, "--dump-logits", tmp_path / "logits.npy"]

    def outcome(**crash):
        done = board.run(board.bundle(tiny_pte(**SEVERAL)), *flags, **crash)
        assert done.status == 0 and "note:" not in done.stderr, (crash, done.stderr)
        assert set(done.numbers("tensors_copied")) == {(0,)} and voltages(done) == [BURST], crash
        return done, (done.stdout, (tmp_path / "logits.npy").read_bytes())

    sound, expected = outcome()
    last = sound.counts["graphExecute"]
    # A repeated call counts too, so every other one is every graph of a step.
    every = ",".join(map(str, [1, 3, 5, *range(last - 1, last + 7, 2)]))
    for place in (
        f"graphExecute:{every}",
        "contextCreateFromBinary:2",
        "memRegister:9",
        "setPowerConfig:7",
    ):
        done, result = outcome(STAND_IN_CRASH=place)
        assert result == expected and done.counts["crash"] == place.count(",") + 1, place


def test_all_sessions_outlive_a_restart(app, tiny_pte):
    one, other = tiny_pte(), tiny_pte(**SEVERAL)
    opens = [f"open:0:{one}", f"open:1:{one}", f"open:2:{other}", "close:0"]
    # The last session opens on a model that does not know of the restart yet.
    commands = [
        *opens,
        "say:1",
        f"open:3:{other}",
        "say:2",
        "say:3",
        "close:1",
        "close:2",
        "close:3",
    ]
    sound, done = app(*commands), app(*commands, STAND_IN_CRASH="graphExecute:4")
    assert re.findall("ids.*", done.stdout) == re.findall("ids.*", sound.stdout)
    assert done.counts["contextCreateFromBinary"] == 2 * sound.counts["contextCreateFromBinary"]
    assert set(done.numbers("tensors_copied")) == {(0,)} and voltages(done) == [BURST]


def test_a_crash_that_lasts_is_named(app, tiny_pte):
    commands = [f"open:0:{tiny_pte()}", "say:0", "say:0", "close:0"]
    sound = app(*commands)

    def at_the_reload(name):
        return {"STAND_IN_FAIL": f"{name}:{sound.counts[name] + 1}"}

    for environment, errors, message in [
        ({"STAND_IN_CRASH": "graphExecute:4,5"}, 1, "crashed and restarted (QNN error 1007)"),
        (at_the_reload("graphRetrieve"), 1, "after the NPU crashed (QNN error 1002)"),
        (at_the_reload("contextCreateFromBinary"), 2, "after the NPU crashed"),
        ({"STAND_IN_CRASH_IS_FATAL": "1"}, 2, "and QNN cannot reach it again"),
    ]:
        done = app(*commands, errors=errors, **{"STAND_IN_CRASH": "graphExecute:4"} | environment)
        assert done.stdout.count(message) == errors and "chip" not in done.stdout, done.stdout
        # Where it can, the next request loads the graphs again.
        assert re.findall("ids.*", done.stdout) == re.findall("ids.*", sound.stdout)[errors:]


def test_each_model_has_a_spill_fill_group_of_its_own_size(app, tiny_pte):
    small, large = tiny_pte(**SPILLING), tiny_pte(**SPILLING | {"context": 4096})
    first, second = f"open:0:{small}", f"open:1:{large}"
    done = app(first, "close:0", first, second, "close:0", first, "close:1", "say:0", "close:0")
    loads = done.numbers("contextCreateFromBinary")
    (_, less), (_, more) = loads[0], loads[6]
    assert 0 < less < more
    assert loads == [(joins, size) for size in (less, less, more, less) for joins in (0, 1, 1)]


def test_sessions_share_graphs_and_free_their_own_memory(app, tiny_pte):
    opens = [f"open:{i}:{tiny_pte()}" for i in range(3)]
    done = app(*opens[:2], "say:0", "close:0", opens[2], "say:1", "say:2", "close:2", "close:1")
    assert len(set(re.findall("ids.*", done.stdout))) == 1
    assert done.counts["contextCreateFromBinary"] == 2
    memory = [call.split()[0] for call in done.calls if re.match("rpcmem_(alloc|free)", call)]
    assert memory[:4] == ["rpcmem_alloc", "rpcmem_alloc", "rpcmem_free", "rpcmem_alloc"]


@pytest.mark.parametrize("cpu_op", [False, True])
def test_nothing_is_allocated_for_a_token(app, tiny_pte, cpu_op):
    pte = cpu_op_pte(tiny_pte) if cpu_op else tiny_pte()
    done = app(f"open:0:{pte}", "say:0", "close:0", like=pte)
    assert re.search(r"^allocations 0 in [3-6] pieces$", done.stdout, re.MULTILINE), done.stdout


def test_opening_and_closing_leaks_nothing(app, tiny_pte):
    cycle = [f"open:0:{tiny_pte()}", "close:0"]
    before, after = map(str.split, app(*cycle * 3, "heap", *cycle * 20, "heap").stdout.splitlines())
    assert int(after[1]) - int(before[1]) < 20 * 32 and after[2] == before[2]


def test_op_packages_are_registered_once_by_their_bare_names(board, app, tiny_pte, tmp_path):
    libraries = {"host": "/x86/libDemo.so", "cpu": "/arm/libCpu.so", "htp": "libHtp.so"}
    target = {"op_packages": [{"name": "Demo", "interface": "Provider", "libraries": libraries}]}
    pte = rewritten(tiny_pte(), tmp_path / "x.pte", target=target)
    done = app(f"open:0:{pte}", errors=1)
    assert not [call for call in done.calls if call.startswith("op_package")]
    named = {"QNN_LLAMA_OP_PACKAGES": "libCpu.so:/elsewhere/libHtp.so"}
    done = app(f"open:0:{pte}", f"open:1:{pte}", "close:0", "close:1", **named)
    assert [call for call in done.calls if call.startswith("op_package")] == [
        "op_package libCpu.so Provider CPU",
        "op_package libHtp.so Provider HTP",
    ]
    fault = {"STAND_IN_FAIL": "backendRegisterOpPackage:2", **named}
    done = board.run(board.bundle(tiny_pte()), *GREEDY, "--model", pte, **fault)
    assert done.status == 1 and "op package Demo from libHtp.so (QNN error 1002)" in done.stderr


COPIES, SLOWER = "note: no memory is shared with the NPU", "note: the NPU refused the performance"
# For each call that may fail without ending the run, what the user is told.
SURVIVED = {
    **dict.fromkeys(("rpcmem_alloc", "rpcmem_to_fd", "memRegister"), COPIES),
    **dict.fromkeys(("deviceGetInfrastructure", "createPowerConfigId", "setPowerConfig"), SLOWER),
    **dict.fromkeys(("memDeRegister", "rpcmem_free", "contextFree", "systemContextFree"), ""),
    **dict.fromkeys(("destroyPowerConfigId", "deviceFree", "backendFree", "logFree"), ""),
    **dict.fromkeys(("load_switches", "rpc_latency", "rpc_polling"), ""),
}
NO_CALLS = ("clocks", "in_force", "tensors_copied", "skel", "dsp_path")


def test_any_call_may_fail(board, tiny_pte, tmp_path):
    pte = tiny_pte(**SEVERAL)
    bundle = shutil.copytree(board.bundle(pte), tmp_path / "bundle")
    shutil.copy(board.folder / "faulty/libQnnSystem.so", bundle)
    sound = board.run(bundle, *GREEDY)
    (expected,) = turns(pte, *GREEDY)
    assert sound.status == 0 and len(sound.counts) > 30 and set(SURVIVED) < set(sound.counts)
    for name in sound.counts.keys() - NO_CALLS:
        # How often the clocks are voted for depends on time.
        for nth in {1} if SURVIVED.get(name) == SLOWER else {1, sound.counts[name]}:
            done = board.run(bundle, *GREEDY, STAND_IN_FAIL=f"{name}:{nth}")
            said = name, nth, done.stderr
            if name in SURVIVED:
                assert done.status == 0 and output_ids(done.stdout) == expected["output_ids"], said
                note = SURVIVED[name] if nth == 1 or name == "memRegister" else ""
                assert note in done.stderr and ("note:" in done.stderr) == bool(note), said
                assert (set(done.numbers("tensors_copied")) == {(0,)}) == (note != COPIES), said
                continue
            assert done.status == 1 and re.search("error: .*\n  fix: ", done.stderr, re.DOTALL), (
                said
            )
            if name.startswith("version_of_"):
                assert re.search(rf"version 77\S* of {name[11:]}, which the", done.stderr), said
            elif name in ("deviceCreate", "contextCreateFromBinary", "graphExecute"):
                assert f"(QNN error 1002)\n  <E> planted fault in {name}\n" in done.stderr, said


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"LD_LIBRARY_PATH": ""}, "FastRPC cannot be loaded"),
        ({"QNN_LLAMA_PLAIN_BUFFERS": "1"}, "QNN_LLAMA_PLAIN_BUFFERS is 1"),
    ],
)
def test_without_shared_memory_a_run_copies_and_says_why(board, tiny_pte, environment, cause):
    done = board.run(board.bundle(tiny_pte()), *GREEDY, **environment)
    assert f"{COPIES}, since {cause};" in done.stderr
    assert not {"rpcmem_alloc", "memRegister"} & done.counts.keys()
    assert output_ids(done.stdout) == output_ids(run(tiny_pte(), *GREEDY).stdout)
