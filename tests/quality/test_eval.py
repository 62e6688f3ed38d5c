"""The figures of `llm.eval`, its text, its inputs and its thresholds."""

import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from eval_support import command, evaluated, reopened
from quant_support import float_model
from tiny import START_OF_TURN, tiny_checkpoint, tiny_text, tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.nn import functional
from torchao.quantization.utils import compute_error
from transformers import PreTrainedTokenizerFast

from llm.artifact.container import read_trailer
from llm.artifact.manifest import read_manifest
from llm.checkpoint import open_checkpoint
from llm.corpus.files import held_out_files
from llm.errors import UserError
from llm.export import export
from llm.model import variants
from llm.model.block import Block
from llm.quality.measure import compare
from llm.quality.measure.generation import divergence, repetition
from llm.quality.measure.reference import Reference
from llm.quality.measure.text import encode_stream, read_windows
from llm.simulation.model import Model


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" \n " + "\n".join(tiny_text(30, seed=7)))
    return tmp_path / "text.txt"


def model_of(folder, pte, **changes):
    settings = replace(read_manifest(pte).recipe, **changes)
    return Model("tiny", open_checkpoint(str(folder)), settings, ())


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_reference_is_the_transformers_model(family, tiny_model, tiny_pte):
    reference = Reference(model_of(tiny_model(family), tiny_pte()))
    ids = random.Random(0).choices(range(500), k=90)
    expected = float_model(tiny_model(family))(torch.tensor([ids])).logits[0]

    whole, short = reference.hidden([ids, ids[:3]])
    cache = []
    steps = [reference.hidden([part], [cache])[0] for part in (ids[:80], ids[80:81], ids[81:])]

    for hidden in (whole, short, torch.cat(steps)):
        torch.testing.assert_close(
            reference.logits(hidden), expected[: len(hidden)], atol=1e-4, rtol=0
        )


def test_the_reference_has_no_dropout(tiny_model, tiny_pte, monkeypatch):
    """Some config classes of transformers switch it on by default."""
    model, ids = model_of(tiny_model(), tiny_pte()), list(range(40))
    keys = {"attention_dropout": 0.5}
    monkeypatch.setattr(type(model.checkpoint.family), "transformers_keys", lambda *_: keys)
    reference = Reference(model)
    expected = float_model(tiny_model())(torch.tensor([ids])).logits[0]
    [hidden] = reference.hidden([ids])
    torch.testing.assert_close(reference.logits(hidden), expected, atol=1e-4, rtol=0)


def test_a_variant_is_its_own_reference(tiny_model, tiny_pte, monkeypatch):
    class Doubled(Block):
        def __init__(self, config):
            super().__init__(config)
            plain = self.mlp.forward
            self.mlp.forward = lambda x: plain(x) * 2

    monkeypatch.setitem(variants.BLOCKS, "doubled", Doubled)
    reference = Reference(model_of(tiny_model(), tiny_pte(), block="doubled"))
    expected = float_model(tiny_model())
    for layer in expected.model.layers:
        layer.mlp.down_proj.weight *= 2

    ids = list(range(40))
    torch.testing.assert_close(
        reference.logits(reference.hidden([ids])[0]),
        expected(torch.tensor([ids])).logits[0],
        atol=1e-4,
        rtol=0,
    )


def test_the_figures_follow_their_definitions(tiny_model, tiny_pte, text, capfd, monkeypatch):
    monkeypatch.setattr(compare, "_ROWS", 24)  # several pieces and batches
    monkeypatch.setattr(compare, "_BATCH", 128)
    result = evaluated(capfd, tiny_pte(), "--text", text, "--tokens", 150, "--window", 64)

    ids = tiny_tokenizer().encode(text.read_text())
    windows = [ids[:64], ids[64:128], ids[128:150]]
    model, simulation = float_model(tiny_model()), reopened(tiny_pte())
    ideal = [model(torch.tensor([w])).logits[0].double() for w in windows]
    real = [simulation.logits(simulation.hidden([w])[0]).double() for w in windows]

    def perplexity(logits):
        targets = torch.tensor([token for window in windows for token in window[1:]])
        return functional.cross_entropy(torch.cat([x[:-1] for x in logits]), targets).exp()

    a, b = torch.cat(ideal), torch.cat(real)
    expected = {
        "tokens": 150,
        "sqnr_db": compute_error(a, b),
        "kl": functional.kl_div(b.log_softmax(1), a.softmax(1), reduction="batchmean"),
        "top1": (a.argmax(1) == b.argmax(1)).double().mean(),
        "ppl": perplexity(real),
        "ppl_float": perplexity(ideal),
    }
    for key, value in expected.items():
        assert result[key] == pytest.approx(float(value), rel=1e-3), key
    assert result["verdict"]["faults"] == []
    assert [part["tokens"] for part in result["positions"]] == [6] * 11 + [4] * 21


def test_the_default_text_is_held_out_and_shared_evenly(tiny_pte, capfd):
    result = evaluated(capfd, tiny_pte(), "--tokens", 900)
    tokens = {name: figures["tokens"] for name, figures in result["files"].items()}
    assert tokens == {path.stem: 150 for path in held_out_files()}


def test_a_text_of_one_token_has_no_perplexity(tiny_pte, tmp_path, capfd):
    (tmp_path / "a.txt").write_text("a", "utf-16")
    arguments = "--text", tmp_path / "a.txt", "--tokens", 9, "--max-ppl-ratio", 2
    result = evaluated(capfd, tiny_pte(), *arguments, status=3)
    assert (result["tokens"], result["ppl"]) == (1, None)
    assert "only 1 tokens" in result["stderr"] and "too short" in result["stderr"]


def test_no_window_starts_with_a_second_prefix(tiny_model, tiny_pte, tmp_path):
    chat = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "world"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    ids = tiny_tokenizer().apply_chat_template(chat, return_dict=False)
    second = ids.index(START_OF_TURN, 1)
    model = model_of(tiny_model(), tiny_pte())

    windows = read_windows(model, [tmp_path / "chat.jsonl"], second - 1, None)

    assert list(windows[0].ids) == ids[1:second]
    assert [token for window in windows[1:] for token in window.ids] == ids[second + 1 :]


def space_marking_tokenizer():
    """As SentencePiece does, it starts each text with a space, knows no words, and spells bytes."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    spelt = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=spelt, show_progress=False)
    tokenizer.train_from_iterator(["\n".join(tiny_text())], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("make", [tiny_tokenizer, space_marking_tokenizer])
def test_a_streamed_text_has_the_ids_of_the_whole(make):
    rng, tokenizer = random.Random(0), make()
    odd = ["\n", " \n \n", "   ", "中文", "🙂", "<|im_end|>", "e\u0301"]
    text = "".join(line + rng.choice(odd) for line in tiny_text(600))
    cuts = sorted(rng.sample(range(len(text)), 30))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert list(encode_stream(pieces, tokenizer)) == tokenizer.encode(text)


def test_a_long_text_is_read_no_further_than_needed(tiny_pte, text, capfd):
    text.write_bytes(text.read_bytes() * 200 + b"\xff\0 not text")
    assert evaluated(capfd, tiny_pte(), "--text", text, "--tokens", 20)["tokens"] == 20


def test_a_longer_text_holds_no_more_at_once(tiny_pte, text, capfd, monkeypatch):
    text.write_text(text.read_text() * 20)
    sizes, hidden = [], Reference.hidden

    def watched(self, sequences):
        sizes.append(sum(map(len, sequences)))
        return hidden(self, sequences)

    monkeypatch.setattr(Reference, "hidden", watched)
    assert evaluated(capfd, tiny_pte(), "--text", text)["tokens"] == sum(sizes) > 3 * 2048
    assert max(sizes) <= 2048


def test_float_replies_are_those_of_transformers(tiny_model, tiny_pte, capfd):
    prompts = ["hello world", "what is the water"]
    flags = [f"--prompt={prompt}" for prompt in prompts]
    result = evaluated(capfd, tiny_pte(), "--tokens", 8, "--generate", 10, *flags)

    model, tokenizer = float_model(tiny_model()), tiny_tokenizer()
    for prompt, turn in zip(prompts, result["generation"], strict=True):
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        padding = list(range(len(tokenizer), 512))
        reply = model.generate(**ids, max_new_tokens=10, do_sample=False, suppress_tokens=padding)
        assert turn["replies"]["float"]["ids"] == reply[0, ids.input_ids.shape[1] :].tolist()


def test_divergence_and_repetition():
    assert divergence([1, 2, 3], [1, 2, 3]) is None
    assert divergence([1, 2, 3], [1, 2, 4]) == 2
    assert repetition(range(50)) == repetition([1]) == 0
    assert repetition([1, 2, 3] * 11) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("flag", "met", "missed"),
    [
        ("--min-sqnr", 20, 80),
        ("--max-kl", 0.1, 1e-7),
        ("--min-top1", "50%", 1),
        ("--max-ppl-ratio", 1.5, 0.5),
    ],
)
def test_thresholds_set_the_exit_status(tiny_pte, capfd, flag, met, missed):
    arguments = tiny_pte(), "--tokens", 300, "--strict", flag
    assert evaluated(capfd, *arguments, met)["missed"] == []
    (miss,) = evaluated(capfd, *arguments, missed, status=3)["missed"]
    assert miss.startswith(flag)


def test_eval_finds_or_rebuilds_its_inputs(tmp_path, text, capfd, monkeypatch):
    monkeypatch.setenv("LLM_CACHE_DIR", str(tmp_path / "cache"))
    source = tiny_checkpoint(tmp_path / "model", num_hidden_layers=1)
    options = {"soc": "SA8255", "emulator": True, "context": 32, "check": False}
    pte = export(source, tmp_path / "x.pte", calibration=[text], mix_calibration=True, **options)

    def run(*arguments):
        return evaluated(capfd, pte, "--tokens", 60, *arguments)

    first = run()
    assert str(tmp_path).encode() not in pte.read_bytes()
    assert read_trailer(pte)["recipe"]["mix_calibration"]
    assert first["title"].startswith(f"x.pte, from {source},") and "held-out" in first["title"]
    assert run("--text", text)["title"].endswith(f" on {text}")
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"(?s)is gone.*--checkpoint"):
        run()
    other = tiny_checkpoint(tmp_path / "other", seed=1, num_hidden_layers=1)
    with pytest.raises(UserError, match="does not hold the weights"):
        run("--checkpoint", other)

    text = text.rename(tmp_path / "moved.txt")
    assert run("--checkpoint", moved)["kl"] == first["kl"]

    (tmp_path / "cache" / read_trailer(pte)["origin"]["weights_key"] / "001").write_bytes(b"?")
    with pytest.raises(UserError, match="--calibration"):
        run("--checkpoint", moved)
    rebuilt = run("--checkpoint", moved, "--calibration", text)
    assert rebuilt["kl"] == first["kl"] and "differ" not in rebuilt["stderr"]

    shutil.rmtree(tmp_path / "cache")
    text.write_text("\n".join(tiny_text(30, seed=8)))
    inputs = "--checkpoint", moved, "--calibration", text
    with pytest.raises(UserError, match=r"(?s)rebuilt ones differ.*LLM_CACHE_DIR, or export again"):
        run(*inputs)
    assert not [*(tmp_path / "cache").glob("weights*/002")]  # it stopped before the head
    more = "--generate", 2, "--prompt", "a", "--report", tmp_path / "x.html"
    alone = run(*inputs, "--backend", "htp", *more)
    assert "comparing HTP with float alone" in alone["stderr"]
    assert [*alone["graphs"]["prefill"]] == ["float_htp"] and not alone["verdict"]["faults"]
    assert [*alone["generation"][0]["replies"]] == ["float", "htp"]
    assert alone["ppl_float"] == first["ppl_float"]
    assert alone["kl"] == pytest.approx(first["kl"], rel=0.3)
    assert command(pte, "--tokens", 8, *inputs, "--backend", "htp", "--min-agreement", 1) == 3


def test_mistakes_are_named(tiny_pte, tmp_path):
    empty = tmp_path / "empty.txt"
    empty.touch()
    for arguments, message in [
        (["--text", tmp_path / "absent.txt"], "there is no file"),
        (["--text", empty], "holds no text"),
        (["--text", tmp_path], "is a folder"),
        (["--window", 128], "--window 127 or less"),
        (["--prompt", "word " * 200], "the context holds 128"),
        (["--report", tiny_pte()], "is no .html file"),
    ]:
        with pytest.raises(UserError, match=message):
            command(tiny_pte(), *arguments)
    for arguments in (["--min-top1", 95], ["--max-kl", "nan"], ["--min-agreement", 40]):
        with pytest.raises(SystemExit, match="2"):
            command(tiny_pte(), *arguments)


def test_a_damaged_file_is_refused_before_torch_loads(tiny_pte, tmp_path):
    data = bytearray(tiny_pte().read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "x.pte").write_bytes(data)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "llm.eval", tmp_path / "x.pte"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "is damaged" in done.stderr
    assert "Traceback" not in done.stderr and " torch\n" not in done.stderr
