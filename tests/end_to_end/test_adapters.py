"""Adapters that are switched at run time, against peft running them unmerged."""

import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from adapter_support import ADAPTERS, SIZES, peft_logits, write_adapter
from command_support import llm as command
from eval_support import evaluated
from runner_support import refusal, rewritten, sqnr, turns
from tiny import START_OF_TURN, tiny_text, tiny_tokenizer

import llm
from llm.adapt import adapt
from llm.artifact.container import read_trailer
from llm.checkpoint import open_checkpoint
from llm.errors import UserError
from llm.export import export
from llm.info import info
from llm.pack import pack
from llm.planning.adapters import open_adapters

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXT = [7, 45, 300, 12, 12, 89, 401, 77, 5, 260, 333, 18]
CHAT = [START_OF_TURN, *TEXT]
GREEDY = {"temperature": 0, "max_tokens": 8, "repetition_penalty": 1.5}
MESSAGES = [{"role": "system", "content": tiny_text(1)[0]}, {"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def base(tiny_model):
    return tiny_model("qwen3")


@pytest.fixture
def pte(adapters_pte):
    return adapters_pte


@pytest.fixture
def folder(pte):
    return pte.parent


def agreement(session, base, adapter, ids):
    logits = session.logits(ids)
    return sqnr(peft_logits(base, adapter, ids)[-len(logits) :], logits)


def reply(session, **request):
    done = session.chat(MESSAGES, **GREEDY | request)
    return done["runner"]["output_ids"], done["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("backend", ["htp", "sim"])
@pytest.mark.parametrize("name", [None, *ADAPTERS])
def test_each_adapter_and_the_base_give_pefts_logits(folder, pte, base, name, backend):
    with llm.Session(pte, adapter=name, backend=backend) as session:
        for ids in (CHAT, TEXT):  # after the prefix, and after the opening step
            assert agreement(session, base, name and folder / name, ids) > 30
            assert agreement(session, base, None if name else folder / "wide", ids) < 15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "least"),
    [
        ("qwen2", {"scheme": "16a4w", "kv_bits": 16}, 12),  # biases, and a rotated MLP
        ("granitemoehybrid", {"soc": "SM8450"}, 25),  # a fused MLP, multipliers, and HTP V69
        ("qwen3_5_text", {"check": True}, 25),  # queries fused with their gates, and a state
        ("llama", {"scheme": "8a8w"}, 15),
    ],
)
def test_factors_follow_their_layers_through_every_transform(
    tiny_model, tmp_path, family, options, least
):
    base = tiny_model(family)
    lora = write_adapter(base, tmp_path / "lora", size=0.1, rank_pattern={"o_proj": 2})
    options = SIZES | {"emulator": True, "check": False, "adapters": {"a": lora}} | options
    with llm.Session(export(base, tmp_path / "x.pte", **options), adapter="a") as session:
        for ids in (CHAT, TEXT):
            assert agreement(session, base, lora, ids) > least > agreement(session, base, None, ids)


def test_the_check_and_the_self_test_cover_the_adapters(pte, tmp_path):
    found = info(pte)
    assert found["adapters"] == list(ADAPTERS) == list(found["accuracy"]["adapters"])
    assert all(0 < own["kl"] < 0.01 for own in found["accuracy"]["adapters"].values())
    assert set(found["adapter_ranks"].values()) == {8} and len(found["adapter_ranks"]) == 14
    assert sum(found["parts"].values()) == found["file_bytes"]
    assert {line["verdict"] for line in turns(pte, "--self-test")} == {"ok"}
    size = read_trailer(pte)["sections"]["adapters/wide/factors"]["size"]
    broken = rewritten(pte, tmp_path / "x.pte", {"adapters/wide/factors": b"\x80" * size})
    assert "fail" in {line["verdict"] for line in turns(broken, "--self-test", status=1)}


def test_a_build_without_adapters_has_no_input_for_them(tiny_pte):
    manifest = read_trailer(tiny_pte("qwen3"))
    assert "lora" not in json.dumps(manifest) and not manifest["program"]["factors"]


def test_a_request_chooses_by_its_model_and_never_meets_anothers_cache(pte):
    names, alone = [info(pte)["model"], *ADAPTERS], {}
    for name in names:
        with llm.Session(pte, backend="sim") as session:
            alone[name], _ = reply(session, model=name)
    assert len({tuple(ids) for ids in alone.values()}) == 3
    with llm.Session(pte, backend="sim") as session:
        for name in names:  # they have the same system prompt, which clients otherwise share
            assert reply(session, model=name) == (alone[name], 1)
        for name in names:
            ids, cached = reply(session, model=name)
            assert ids == alone[name] and cached > 10
        assert reply(session)[0] == alone[names[0]]
        with pytest.raises(UserError, match=r"(?s)'model' is 'wid'.*use wide, narrow, or"):
            reply(session, model="wid")
    with llm.Session(pte, backend="sim", adapter="narrow") as session:
        assert reply(session)[0] == reply(session, model="gpt-4o")[0] == alone["narrow"]
        assert reply(session, model=names[0])[0] == alone[names[0]]
        for request in ({"messages": MESSAGES}, {"prompt": "a"}, {"input": "a"}):
            assert session.request(request | {"max_tokens": 1})["model"] == "narrow"
        done = session.respond(MESSAGES, model="wide", **GREEDY)
        assert done["runner"]["output_ids"] == alone["wide"]


def test_turns_keep_their_adapter_between_requests_and_in_a_save(pte, tmp_path):
    def two_turns(between, **options):
        with llm.Session(pte, backend="sim", adapter="wide") as session:
            session.generate("hello", **GREEDY)
            between(session)
            session.save(tmp_path / "chat")
        with llm.Session(pte, backend="sim", **options) as session:
            session.restore(tmp_path / "chat")
            return session.generate("again", **GREEDY)

    plain = two_turns(lambda _: None)
    assert plain.cached_tokens > 5
    assert two_turns(lambda session: session.logits(TEXT)).output_ids == plain.output_ids
    interrupted = two_turns(lambda session: reply(session, model="narrow"))
    assert (interrupted.output_ids, interrupted.cached_tokens) == (plain.output_ids, 1)
    other = two_turns(lambda _: None, adapter="narrow")
    assert other.cached_tokens == 1 and other.output_ids != plain.output_ids


def test_the_runner_names_the_adapters_that_a_file_has(pte, tiny_pte):
    assert "use wide, narrow, or" in refusal(pte, "--adapter", "other", "--prompt", "a")
    assert "export the model with --adapter" in refusal(
        tiny_pte(), "--adapter", "a", "--prompt", "a"
    )


def test_eval_compares_an_adapter_with_its_float_model(folder, pte, capfd):
    flags = ["--tokens", 30, "--backend", "htp", "--decode-tokens", 2]
    result = evaluated(capfd, pte, "--adapter", "narrow", *flags)
    assert result["sqnr_db"] > 30 and not result["verdict"]["faults"]
    wrong = command("eval", pte, "--adapter", f"narrow={folder / 'wide'}", status=1)
    assert "is not the adapter that the file holds as narrow" in wrong.stderr


def test_a_pack_needs_nothing_else_to_simulate_an_adapter(pte, tmp_path, monkeypatch):
    with llm.Session(pte, backend="sim") as session:
        expected = reply(session, model="narrow")
    pack([pte], tmp_path / "pack")
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "empty"))
    flags = ["--backend", "sim", "--request", tmp_path / "request.json", "--json"]
    flags[3].write_text(json.dumps({"model": "narrow", "messages": MESSAGES, **GREEDY}))
    done = json.loads(command("run", tmp_path / "pack", *flags).stdout)
    assert done["runner"]["output_ids"] == expected[0]


def test_a_further_adapter_is_added_without_compiling(pte, base, folder, tmp_path, monkeypatch):
    where = {"target_modules": ["k_proj", "o_proj", "down_proj"], "layers_to_transform": [0]}
    later = write_adapter(base, tmp_path / "later", seed=2, r=5, **where)
    path = shutil.copy(pte, tmp_path / "x.pte")
    with llm.Session(path, adapter="narrow") as session:
        before = session.logits(TEXT)
        session.generate("hello", **GREEDY)
        session.save(tmp_path / "chat")
    for stage in ("qnn.compiling.compiler.compile_binary", "stages.reopen.quantize"):
        monkeypatch.setattr(f"llm.{stage}", None)
    adapt(path, {"later": later}, checkpoint=base)
    assert (
        info(path)["adapters"] == [*ADAPTERS, "later"] == list(info(path)["accuracy"]["adapters"])
    )
    with llm.Session(path, adapter="later") as session:
        assert agreement(session, base, later, CHAT) > 30 > agreement(session, base, None, CHAT)
    with llm.Session(path, adapter="narrow") as session:
        assert (session.logits(TEXT) == before).all()
        session.restore(tmp_path / "chat")

    command("adapt", path, "--adapter", f"wide={later}", "--checkpoint", base)
    assert {line["verdict"] for line in turns(path, "--self-test")} == {"ok"}
    with llm.Session(path, adapter="wide") as session:
        assert agreement(session, base, later, CHAT) > 30
        with pytest.raises(UserError, match="saved from another model or export"):
            session.restore(tmp_path / "chat")


def test_with_an_empty_cache_the_help_and_the_advice_hold(pte, base, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "empty"))
    with pytest.raises(UserError, match="does not fit") as misfit:
        adapt(pte, {"a": write_adapter(base, tmp_path / "a", r=9)}, tmp_path / "y.pte")
    assert "cache" not in str(misfit.value)
    adapt(pte, {"a": pte.parent / "narrow"}, tmp_path / "y.pte")
    assert "quantizing again" in capsys.readouterr().err
    assert "quantizes again" in llm.adapt.__doc__


def test_no_other_build_is_replaced_without_a_word(pte, base, folder, tmp_path, capsys):
    def warnings(name, output):
        adapt(pte, {name: folder / "narrow"}, output)
        return [line for line in capsys.readouterr().err.splitlines() if "warning" in line]

    output = rewritten(pte, tmp_path / "y.pte", target={"soc": "SM8650"}, recipe={"prefill": 64})
    assert "for SM8650, with other settings, which this" in warnings("first", output)[0]
    assert not warnings("first", output)
    assert "for SA8255, with the adapter first, which this" in warnings("second", output)[0]
    output.rename(tmp_path / f"{base.name}.pte")
    with chdir(tmp_path), pytest.raises(UserError, match=r"holds .* the adapters narrow, second"):
        export(base, emulator=True, adapters={"wide": folder / "narrow"}, **SIZES)


@pytest.mark.parametrize(
    ("output", "change", "why"),
    [
        ("y.pte", {"target": {"soc": "SM8650"}}, r"y\.pte now holds .* for SM8650"),
        ("x.pte", {"origin": {"kit_version": "0"}}, r"x\.pte was written again while"),
    ],
)
def test_a_file_that_is_written_meanwhile_is_kept(
    pte, base, folder, tmp_path, monkeypatch, output, change, why
):
    path, other = shutil.copy(pte, tmp_path / "x.pte"), rewritten(pte, tmp_path / "z.pte", **change)

    def while_another_command_ends(_):
        shutil.copy(other, tmp_path / output)
        return {}

    monkeypatch.setattr("llm.quality.adapter_fit.require_fit", while_another_command_ends)
    with pytest.raises(UserError, match=why):
        adapt(path, {"a": folder / "narrow"}, tmp_path / output, checkpoint=base)
    assert (tmp_path / output).read_bytes() == other.read_bytes()


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"r": 9}, "it has rank 9 on layers.0.*, and the file has room for 8"),
        ({"size": 1.0}, r"its update of layers\..* is [\d.]+ times what the range holds"),
        ({"size": 0.11, "r": 8, "lora_alpha": 12}, "its KL from float is .* the base model's is"),
        ({"target_modules": ["lm_head"]}, "only LoRA factors of the layers' projections"),
        ({"modules_to_save": ["input_layernorm"]}, "changes model.layers.0.input_layernorm"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(pte, base, tmp_path, settings, why):
    path = shutil.copy(pte, tmp_path / "x.pte")
    with pytest.raises(UserError, match=why):
        adapt(path, {"a": write_adapter(base, tmp_path / "a", **settings)}, checkpoint=base)
    assert path.read_bytes() == pte.read_bytes()


@pytest.mark.parametrize("change", [None, "template", "token", "eos", "only a template"])
def test_an_adapters_own_tokenizer_or_template_gets_a_warning(
    folder, base, tmp_path, capsys, change
):
    own, tokenizer = shutil.copytree(folder / "narrow", tmp_path / "a"), tiny_tokenizer()
    if change == "template":
        tokenizer.chat_template += "!"
    elif change == "token":
        tokenizer.add_tokens(["<sql>"])
    elif change == "eos":
        tokenizer.eos_token = "<|endoftext|>"
    if change == "only a template":
        (own / "chat_template.jinja").write_text("{{ messages[0].content }}")
    else:
        tokenizer.save_pretrained(own)  # as trainers do, whether or not they have changed it
    open_adapters({"a": str(own)}, open_checkpoint(str(base)), base.name)
    assert ("warning: the adapter a has a tokenizer" in capsys.readouterr().err) == bool(change)


def test_a_recipe_names_adapters_and_the_flag_adds_to_them(folder, base, tmp_path, monkeypatch):
    def planned(table, **adapters):
        (recipe := tmp_path / "mine.toml").write_text(f'source = "{base}"\n[adapters]\n{table}')
        with pytest.raises(SystemExit) as stop:
            export(recipe, tmp_path / "x.pte", emulator=True, adapters=adapters, **SIZES)
        job = stop.value.code
        found = {name: Path(own.source).name for name, own in job.adapters.items()}
        return found, max(job.settings.adapter_ranks.values())

    monkeypatch.setattr("llm.stages.order.run_stages", lambda job, *_: sys.exit(job))
    shutil.copytree(folder / "narrow", tmp_path / "beside")
    table, wide = 'a = "beside"\n"v1.5" = "./beside"', folder / "wide"
    assert planned(table) == ({"a": "beside", "v1.5": "beside"}, 3)
    assert planned(table, a=wide, b=wide) == ({"a": "wide", "v1.5": "beside", "b": "wide"}, 8)
    for table, why in [
        ("a = 1", "adapters must be a table of names and folders"),
        ('v1.5 = "beside"', "a name with a dot in quotes"),
        ('a = "./gone"', "is no file or folder"),
    ]:
        with pytest.raises(UserError, match=why):
            planned(table)


def test_bad_adapters_are_refused_before_the_work(folder, base, tiny_model, tiny_pte, tmp_path):
    def refused(why, model=base, **adapters):
        with pytest.raises(UserError, match=why):
            export(model, tmp_path / "x.pte", emulator=True, adapters=adapters, **SIZES)

    refused("cannot be an adapter's name", **{"a/b": folder / "wide"})
    refused("is the base model's name", **{base.name: folder / "wide"})
    refused("adapter_config.json", a=base)
    refused("check that the adapter was trained on", tiny_model("llama"), a=folder / "wide")
    with pytest.raises(UserError, match="take no adapter"):
        adapt(tiny_pte(), {"a": folder / "wide"})
    with pytest.raises(UserError, match=r"no plugin /.*/gone\.py"):  # one path, as for an export
        adapt(folder / "x.pte", {}, tmp_path / "x.pte", plugins=str(tmp_path / "gone.py"))
    for flags in (["--adapter", "a"], ["--adapter", "a=x", "--adapter", "a=y"]):
        assert "is not NAME=PATH" in command("export", base, *flags, status=2).stderr
