"""Raw text gets the ids that its tokenizer gives, and then the float model's logits."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from eval_support import evaluated, reopened
from paths import GOLDEN
from quant_support import IDS, float_model, planted, simulation_of
from runner_support import run, sqnr, turns
from tiny import END_OF_TEXT, START_OF_TURN, tiny_checkpoint, tiny_text, tiny_tokenizer
from tokenizers import processors
from transformers import AutoTokenizer

import llm
from llm.artifact.manifest import read_manifest
from llm.export import export
from llm.model.attention import Attention
from llm.stages.opening import _best_shift

OPTIONS = {"soc": "SA8255", "emulator": True, "context": 64, "prefill": 32, "check": False}
OPTIONS |= {"calibration_tokens": 2048}
TEXT = tiny_text(1, seed=5)[0]
NOTE = "puts the token <|im_start|> before raw text"


def first_tokens_become_sinks(model):
    """As in real models. Each token has one of eight classes, and a head averages the classes so
    far. Where they all agree, a neuron makes the residual stream far larger. The
    prefix has no class, so that never happens after it."""
    layer, embedding = model.model.layers[0], model.model.embed_tokens.weight
    attention, mlp, unit = layer.self_attn, layer.mlp, torch.eye(64)
    embedding[:, :18] = 0
    embedding[range(512), [i % 8 for i in range(512)]] = 0.5
    embedding[START_OF_TURN, :8], embedding[:, 8] = 0, 0.5
    layer.input_layernorm.weight[:18] = layer.post_attention_layernorm.weight[:18] = 1
    attention.q_proj.weight[:16] = 0
    attention.v_proj.weight[:9] = unit[:9]
    attention.o_proj.weight[9:18] = unit[:9]
    mlp.gate_proj.weight[:8] = 20 * (unit[9:17] - 0.8 * unit[17])
    mlp.up_proj.weight[:8] = unit[17]
    mlp.down_proj.weight[:, :8] = 6 * mlp.down_proj.weight[:, :1].sign()


@pytest.fixture(scope="module")
def sinking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sinking")
    planted(folder, "llama", first_tokens_become_sinks, tie_word_embeddings=False)
    return folder, export(folder, folder / "x.pte", scheme="16a8w", shards=2, **OPTIONS)


def float_logits(folder, ids):
    return float_model(folder)(torch.tensor([ids])).logits[0].numpy()


def simulate(simulation, ids):
    return simulation.logits(simulation.hidden([ids])[0]).numpy()


def test_the_planted_sinks_are_beyond_the_other_steps(sinking):
    folder, pte = sinking
    model, high = float_model(folder), reopened(pte).encodings.blocks[0]["output"].high
    peaks = [
        model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0].abs().amax(1)
        for ids in (IDS[:8], [START_OF_TURN, *IDS[:8]])
    ]
    assert peaks[0][0] > 5 * high > 5 * peaks[1].max()


@pytest.mark.parametrize("backend", ["htp", "sim"])
def test_text_is_the_float_models(sinking, backend):
    folder, pte = sinking
    ids = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    with llm.Session(pte, raw=True, backend=backend) as session, warnings.catch_warnings():
        warnings.simplefilter("error")
        logits = session.logits(TEXT)
        assert session.generate(TEXT, max_tokens=0).prompt_ids == ids
    assert sqnr(float_logits(folder, ids), logits) > 30
    assert sqnr(simulate(reopened(pte), ids), logits) > 40


@pytest.mark.parametrize("backend", ["htp", "sim"])
@pytest.mark.parametrize("first", [[IDS[0]] * 3, [START_OF_TURN] * 2, [END_OF_TEXT]], ids=str)
def test_a_first_token_may_repeat(sinking, backend, first):
    """Each repeat is a sink too. The other classes then outvote theirs."""
    folder, pte = sinking
    ids = [*first, *(i for i in IDS if i % 8 != first[0] % 8)][:12]
    with llm.Session(pte, backend=backend) as session:
        logits = session.logits(ids)
    skipped = int(first[0] == START_OF_TURN)
    assert sqnr(float_logits(folder, ids)[skipped:], logits) > 30
    assert sqnr(simulate(reopened(pte), ids), logits) > 35


def test_a_completion_scores_every_token_but_the_first(sinking):
    folder, pte = sinking
    ids = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    expected = torch.tensor(float_logits(folder, ids)).log_softmax(1)
    request = {"prompt": [TEXT, ids[:1]], "echo": True, "logprobs": 0, "temperature": 0}
    (reply,) = turns(pte, "--request", "-", stdin=json.dumps(request | {"max_tokens": 1}))
    whole, short = (choice["logprobs"]["token_logprobs"] for choice in reply["choices"])
    assert whole[0] is None and reply["usage"]["prompt_tokens"] == len(ids) + 1
    assert whole[1:-1] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=0.15)
    assert short[1] == pytest.approx(expected[0].max().item(), abs=0.15)


def test_chats_are_the_same_without_the_opening_step(sinking, tmp_path):
    folder, pte = sinking
    plain = export(folder, tmp_path / "x.pte", scheme="16a8w", shards=2, raw_text=False, **OPTIONS)
    with_step, without = read_manifest(pte).program, read_manifest(plain).program
    assert with_step.opening and not without.opening and with_step.steps == without.steps
    with llm.Session(pte) as one, llm.Session(plain) as other:
        one.logits(IDS[:3])
        one.generate(IDS[:3], max_tokens=1)  # the prefix comes back after raw text
        assert np.array_equal(one.logits(TEXT), other.logits(TEXT))
    done = run(plain, "--raw", "--prompt", TEXT, "--tokenize")
    assert json.loads(done.stdout)["prompt_ids"][0] == START_OF_TURN and NOTE in done.stderr


@pytest.mark.parametrize(("bos", "opening"), [("<|endoftext|>", True), ("<|im_start|>", False)])
def test_a_bos_is_added_where_the_tokenizer_adds_it(tmp_path, capfd, bos, opening):
    """If that is the prefix, the build needs no opening step."""
    folder, tokenizer = tiny_checkpoint(tmp_path / "model"), tiny_tokenizer()
    special = [(bos, tokenizer.convert_tokens_to_ids(bos))]
    added = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=special)
    tokenizer.backend_tokenizer.post_processor = added
    tokenizer.save_pretrained(folder)
    pte = export(folder, tmp_path / "x.pte", **OPTIONS)
    assert bool(read_manifest(pte).program.opening) == opening

    ids = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert ids[0] == special[0][1]
    for text in (TEXT, bos + TEXT):  # never twice
        done = run(pte, "--raw", "--prompt", text, "--tokenize")
        assert json.loads(done.stdout)["prompt_ids"] == ids and "note" not in done.stderr
    result = evaluate_text(capfd, pte, tmp_path, "--backend", "htp")
    assert result["ppl_float"] == pytest.approx(perplexity(folder, ids, skipped=1), rel=1e-4)
    assert result["sqnr_db"] > 30 and "warning" not in result["stderr"]


def evaluate_text(capfd, pte, folder, *flags):
    (folder / "text.txt").write_text(TEXT)
    return evaluated(capfd, pte, "--text", folder / "text.txt", *flags)


def perplexity(folder, ids, skipped=0):
    logits = torch.tensor(float_logits(folder, ids))[skipped:-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[skipped + 1 :])).exp().item()


def test_evaluation_gives_the_float_model_its_own_ids(sinking, tmp_path, capfd):
    folder, pte = sinking
    ids = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    result = evaluate_text(capfd, pte, tmp_path, "--backend", "htp", "--layers")
    assert result["ppl_float"] == pytest.approx(perplexity(folder, ids), rel=1e-4)
    assert result["tokens"] == len(ids) and result["sqnr_db"] > 30
    assert not result["verdict"]["faults"] and not any(
        e["clipped"] > 0.01 for e in result["layers"]
    )


def test_the_biases_take_out_most_of_a_sinks_rounding_error(sinking):
    """In the values that later tokens read. Two methods would give those another basis."""
    weights = {"16a4w": {"*": "int8", "layers.1.*": "int4"}}
    options = {"kv_bits": 16, "methods": {"scale_values": False, "rotate_values": False}}
    fitted = simulation_of(sinking[0], scheme="16a4w", weights=weights, **options)
    unbiased = replace(fitted, opening=[replace(block, biases={}) for block in fitted.opening])
    firsts = [[i] for i in IDS[:32]]
    ideal = float_model(sinking[0])(torch.tensor(firsts)).past_key_values.layers[1].values
    with_biases, without = (
        sqnr(ideal.numpy(), torch.cat([start.cache[1][1] for start in own.start(firsts)]).numpy())
        for own in (fitted, unbiased)
    )
    assert with_biases > without + 6


@pytest.mark.parametrize(("error", "served"), [(0.01, "all"), (1.0, "sinks")])
def test_a_bias_spares_the_few_small_outputs_unless_that_leaves_the_sinks_wrong(error, served):
    """Granite's last layer errs by 1% on a sink with 8-bit weights, and by 100% with 4 bits."""
    noise = torch.randn(101, 64, generator=torch.Generator().manual_seed(0))
    sizes = torch.tensor([1000.0] * 98 + [1.0] * 2)[:, None]
    ideal, errors = sizes * (1 + 0.01 * noise[:100]), error * noise[100] * sizes * (sizes > 1)
    left = (errors - _best_shift(ideal, errors)).norm(dim=1) / ideal.norm(dim=1)
    assert left[: 100 if served == "all" else 98].max() < 0.05


def test_a_block_that_always_reads_its_cache_and_mask_still_opens(tiny_model, tmp_path):
    @llm.register_block("always_attends")
    class AlwaysAttends(llm.Block):
        def __init__(self, config):
            super().__init__(config)
            fixed = property(lambda _: "by_head", lambda *_: None)
            self.self_attn = type("Own", (Attention,), {"arrangement": fixed})(config)

    pte = export(tiny_model(), tmp_path / "x.pte", block="always_attends", **OPTIONS)
    with llm.Session(pte) as session:
        assert sqnr(float_logits(tiny_model(), IDS[:4]), session.logits(IDS[:4])) > 25


@pytest.mark.parametrize("name", ["format1.pte", "format2.pte"])
def test_released_files_keep_their_prefix_and_say_so(name):
    request = json.dumps({"prompt": "hello", "max_tokens": 0})
    done = run(GOLDEN / name, "--request", "-", "--json", stdin=f"{request}\n{request}\n")
    assert json.loads(done.stdout.splitlines()[0])["runner"]["prompt_ids"][0] == START_OF_TURN
    assert done.stderr.count(NOTE) == 1
    with llm.Session(GOLDEN / name) as session:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            session.generate("a chat", max_tokens=0)
        with pytest.warns(UserWarning, match="before raw text"):
            assert session.generate(IDS[:2], max_tokens=0).prompt_ids == [START_OF_TURN, *IDS[:2]]
