"""Recipes, defaults and the plan: all that happens before a weight is read."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from plan_support import QWEN, QWEN_4B, SMOL, planned

from llm.errors import UserError
from llm.export import export
from llm.planning.lookup import find_recipe
from llm.planning.plan import make_plan
from llm.planning.recipe import shipped
from llm.spec.socs import Target, find_soc


@pytest.mark.parametrize("spelling", ["qwen3-1.7b", "Qwen3-1.7B", "qwen3-1_7b", "Qwen/Qwen3-1.7B"])
def test_spellings(spelling):
    assert find_recipe(spelling).name == "qwen3-1.7b"


def test_a_folder_that_a_recipe_hides_is_pointed_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("Qwen3-1.7B").mkdir()
    assert find_recipe("Qwen3-1.7B").source == "Qwen/Qwen3-1.7B"
    assert "./Qwen3-1.7B" in capsys.readouterr().err
    assert find_recipe("./Qwen3-1.7B").source == "./Qwen3-1.7B"


def test_a_typo_gets_a_suggestion():
    with pytest.raises(UserError, match=r"did you mean llama3\.2-1b"):
        find_recipe("lama3.2-1b")


@pytest.mark.parametrize("soc", ["SM8650", "SA8295"])
@pytest.mark.parametrize("name", shipped())
def test_every_recipe_adapts_to_the_soc_and_the_checkpoint(name, soc):
    recipe = find_recipe(name)
    large = bool(re.search(r"\db\b", name))  # billions
    assert (recipe.scheme == "16a4w") == (large and not recipe.task)  # which only a writer needs
    settings, _ = planned(replace(SMOL, layers=2), soc, recipe=recipe, scheme="16a4w")
    assert soc == "SM8650" or not any("lpbq" in format for format in settings.weights.values())
    assert len(settings.open_layers) == 14


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("shceme = '16a8w'", "unknown key 'shceme'.*did you mean scheme"),
        ("where = 'here'", "unknown key 'where'"),
        ("[inputs.16a4w]\n'*.up_proj' = 8.0", "unknown width"),
        ("scheme = '4a4w'", "unknown scheme"),
        ("context = [1024, '2048']", "context must be"),
        ("cycle_budget = 0.9", "cycle_budget must be a number from 1 to 2"),
        ("kv_bits = true", "kv_bits must be 8 or 16"),
        ("[methods]\ngtpq = true", "did you mean gptq"),
        ("[methods]\nfold_norms = false", "rotate_residual needs fold_norms"),
        ("[weights]\n'*' = 'int8'", r"tables like \[weights.16a4w\]"),
        ("[weights.16a4w]\n'*' = 'int3'", "int3"),
        ("[weights.16a4w]\n'*.dwon_proj' = 'int8'", "matches no layer"),
        ("context = ", "line 2"),
    ],
)
def test_a_recipes_mistake_is_named(tmp_path, line, words):
    (tmp_path / "x.toml").write_text(f"source = 'a/b'\n{line}\n")
    with pytest.raises(UserError, match=f"(?s){words}"):
        planned(QWEN, recipe=find_recipe(str(tmp_path / "x.toml")))


def test_later_patterns_win_within_their_own_scheme():
    weights = {"16a4w": {"*.down_proj": "lpbq16", "layers.{2,11}.mlp.*": "int8"}}
    chosen = planned(QWEN, weights=weights)[0].weights
    formats = [chosen[f"layers.{i}.mlp.down_proj"] for i in (1, 2, 11, 21)]
    assert formats == ["lpbq16", "int8", "int8", "lpbq16"]
    assert set(planned(SMOL, scheme="16a16w", weights=weights)[0].weights.values()) == {"int16"}


def test_16_bit_weights_widen_their_input():
    weights = {"8a8w": {"layers.1.self_attn.o_proj": "int16"}}
    inputs = planned(SMOL, scheme="8a8w", weights=weights)[0].inputs
    assert [inputs[f"layers.{i}.self_attn.o_proj"] for i in (0, 1)] == [8, 16]


def test_defaults_follow_the_config_and_the_build():
    large, small = planned(QWEN)[0], planned(SMOL, emulator=True)[0]
    assert (large.scheme, large.kv_bits) == ("16a4w", 8)
    assert large.context == (512, 1024, 2048, 4096, 8192)
    assert planned(SMOL, prefill=512)[0].context[0] == 1024
    assert (small.scheme, small.kv_bits, small.context) == ("16a8w", 16, (1024,))
    assert (large.step_tokens(1024), small.step_tokens(1024)) == ([32, 128], [1, 128])
    assert (large.head_tokens, small.head_tokens) == ([1, 32], [1, 128])
    assert planned(QWEN, verify=0)[0].step_tokens(1024) == [1, 128]
    assert planned(QWEN, prefill=16)[0].step_tokens(1024) == [8, 16]
    assert planned(replace(QWEN, qkv_bias=True))[0].kv_bits == 16
    assert planned(replace(SMOL, max_positions=512))[0].context == (512,)
    assert planned(SMOL, "SA8295")[0].kv_bits == 8


def test_a_very_long_context_takes_smaller_chunks():
    both, alone = (planned(QWEN, context=own)[0] for own in ((8192, 16384), 16384))
    assert both.steps == [(32, 8192), (128, 8192), (32, 16384), (64, 16384)]
    assert (alone.prefill, alone.steps) == (64, both.steps[2:])


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (SMOL, {"soc": "SA8295", "kv_bits": 16}, "--kv-bits 8"),
        (SMOL, {"soc": "SA8295", "scheme": "16a16w"}, "--scheme 16a8w"),
        (QWEN, {"soc": "SA8295", "weights": {"16a4w": {"*.up_proj": "lpbq16"}}}, "no LPBQ"),
        (SMOL, {"scheme": "8a8w", "inputs": {"8a8w": {"*": 8}}}, '"lm_head" = 16'),
        (SMOL, {"scheme": "16a16w", "inputs": {"16a16w": {"*.o_proj": 8}}}, 'o_proj" = 16'),
        (SMOL, {"context": 50000}, "--context 40960"),
        (SMOL, {"context": 128, "prefill": 128}, "--prefill 64"),
        (SMOL, {"shards": 31}, "from 1 to 30"),
        (QWEN_4B, {"shards": 1}, "from 2 to 36"),
        (QWEN, {"soc": "SM8450", "scheme": "16a8w"}, "--scheme 16a4w"),
        (QWEN, {"soc": "SM8450", "context": (1024, 4096)}, "about 3.75 GB\n.*shorter --context"),
        (QWEN, {"context": 20480, "kv_bits": 16}, "--context lengths, or --kv-bits 8"),
        (QWEN, {"verify": 33}, "from 2 to 32"),
        (replace(QWEN, hidden=64, mlp=64), {"context": 40000}, "must be under 2.15 GB"),
        (SMOL, {"context": tuple(range(256, 289))}, "67 graphs.*\n.*at most 31 lengths"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(config, options, words):
    with pytest.raises(UserError, match=words):
        planned(config, **options)


@pytest.mark.parametrize("config", [QWEN, QWEN_4B])
def test_shards_cover_the_layers(config):
    _, plan = planned(config)
    assert [layer for shard in plan.shards for layer in shard] == list(range(config.layers))


def test_a_shard_of_wide_layers_has_fewer_of_them():
    """Four mostly in `int8` took the compiler 7.0 GiB, and four mostly in `int4` took 4.6."""
    weights = {"16a4w": {"layers.*": "int4", "layers.[0-3].*": "int8"}}
    _, plan = planned(QWEN, weights=weights, shards=7)
    assert [len(shard) for shard in plan.shards] == [3, 4, 4, 4, 4, 4, 5]


def test_the_default_qwen_build_suits_a_phone_and_a_laptop():
    _, plan = planned(QWEN, "SM8750")
    assert len(plan.shards) == 7 and plan.device.qnn < 1.1e9 and plan.host_bytes < 8 * 2**30


# What real exports came to: the file and QnnSystem's sum for SM8650, and `llm.bench`'s peak memory
# for SA8255. None had an opening step. The device builds had steps of 1, 8 and 128 tokens at
# three contexts, and QnnSystem's sum includes the copies that memory handles spare.
@pytest.mark.parametrize(
    ("config", "options", "file_bytes", "device_bytes", "host_bytes"),
    [
        (SMOL, {}, 212.8e6, 567.7e6, 5.6 * 2**30),
        (SMOL, {"emulator": True}, 337.2e6, 340.6e6, 2.22 * 2**30),
        (
            replace(QWEN, layers=3),
            {"scheme": "16a4w", "methods": {"rescore_head": False}},
            722.6e6,
            575.0e6,
            None,
        ),
    ],
)
def test_the_plan_foretells_measured_builds(config, options, file_bytes, device_bytes, host_bytes):
    settings, plan = planned(config, raw_text=False, **options)
    if "emulator" not in options:
        built = replace(settings, context=(512, 1024, 4096), verify=8, verify_decodes=False)
        plan = make_plan(config, built, Target(find_soc("SM8650"), emulator=False))
    assert plan.file_bytes == pytest.approx(file_bytes, rel=0.1)
    assert plan.device.qnn + plan.device.spared == pytest.approx(device_bytes, rel=0.05)
    assert not host_bytes or 0.9 * host_bytes < plan.host_bytes < 8 * 2**30


def test_defaults_give_way_until_the_build_fits(capsys):
    assert planned(QWEN_4B)[0].context == (1024, 4096, 8192) and not capsys.readouterr().err
    assert planned(QWEN_4B, kv_bits=16)[0].context == (1024, 4096, 8192)
    assert planned(replace(QWEN_4B, layers=40), kv_bits=16)[0].context == (1024, 4096)
    assert planned(replace(QWEN_4B, layers=48), kv_bits=16)[0].context == (1024, 2048)
    assert "of the NPU's 3.75 GB, so the build gets context" in capsys.readouterr().err


def test_a_soc_that_may_take_several_sessions_gets_a_warning_and_no_refusal(capsys):
    assert planned(QWEN_4B, "SM8750", scheme="16a8w")[0].context == (1024, 4096)
    said = capsys.readouterr().err
    assert "needs 4.78 GB on SM8750" in said and "does not load, use --scheme 16a4w" in said


def test_the_plan_says_what_rests_on_documents_alone(capsys):
    planned(QWEN)[1].show()
    assert "GB more if QNN copies the inputs and outputs" in capsys.readouterr().err
    planned(QWEN, emulator=True)[1].show()
    assert "more if" not in capsys.readouterr().err


def test_the_file_size_counts_every_copy():
    def size(**options):
        return planned(SMOL, context=1024, verify=0, **options)[1].file_bytes

    chats = size(emulator=True, raw_text=False)
    assert chats - size() == pytest.approx(134.5e6, rel=0.01)
    assert size(emulator=True) - chats == pytest.approx(96.2e6, rel=0.01)  # blocks without q_proj


def test_too_little_disk_and_bad_outputs_stop_before_any_work(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    mistakes = {".": "is a folder", "notes.txt": "is no .pte", "notes.txt/x.pte": "cannot write to"}
    for name, words in mistakes.items():
        with pytest.raises(UserError, match=words):
            export(tiny_model(), tmp_path / name, soc="SA8255")
    usage = shutil.disk_usage(Path.cwd())._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match=r"has 1\.0 kB free"):
        export(tiny_model(), tmp_path / "x.pte", soc="SA8255")
