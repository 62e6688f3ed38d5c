"""Fine-tunes' tokens, and the families beyond Llama and Qwen, from a folder to the runner."""

import numpy as np
import pytest
import torch
from checkpoint_files import edit_json
from plan_support import planned
from quant_support import float_logits, simulated_logits, simulation_of
from runner_support import ids_file, rewritten, run, sqnr, turns
from text_support import Driver
from tiny import (
    CHATML,
    END_OF_TEXT,
    END_OF_TURN,
    FAMILIES,
    START_OF_TURN,
    TOKENS,
    YARN,
    tiny_checkpoint,
    tiny_tokenizer,
)
from tiny import tiny_model as random_model
from transformers import AutoModelForCausalLM, Mistral3Config, Mistral3ForConditionalGeneration

from llm.checkpoint import families, open_checkpoint
from llm.errors import UserError
from llm.export import export
from llm.quality.measure.reference import Reference
from llm.simulation.model import Model
from llm.stages.assemble import text_parts

LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "overrides", "shards"),
    [
        ("smollm3", {"rope_parameters": YARN}, 2),  # the second shard reads no RoPE rows
        ("granitemoehybrid", {}, 1),
        ("mistral", {"rope_parameters": LINEAR, "sliding_window": 64, "num_hidden_layers": 1}, 1),
    ],
)
def test_on_the_emulator(tmp_path, family, overrides, shards):
    folder = tiny_checkpoint(tmp_path / "model", family, **overrides)
    sizes = {"context": 64, "prefill": 32, "calibration_tokens": 512, "shards": shards}
    target = {"soc": "SA8255", "emulator": True, "scheme": "16a16w", "check": False}
    pte = export(folder, tmp_path / "x.pte", **sizes, **target)
    ids = [START_OF_TURN, *np.random.default_rng(0).integers(0, 500, 34).tolist()]
    dump = tmp_path / "logits.npy"
    run(pte, "--ids-file", ids_file(tmp_path, ids), "--max-tokens", 0, "--dump-logits", dump)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0]
    assert sqnr(expected[1:].numpy(), np.load(dump)) > 30


@pytest.mark.parametrize("family", ["granite", "granitemoehybrid"])
def test_granites_multipliers_reach_the_reference_and_a_rescored_head(tiny_model, family):
    """Its head is tied, so the exact logits come from the rows of the scaled embedding."""
    wide = {"16a4w": {"layers.*": "int8"}}
    simulation = simulation_of(tiny_model(family), scheme="16a4w", kv_bits=16, weights=wide)
    reference = Reference(simulation.quantized.model)
    expected = float_logits(tiny_model(family), START_OF_TURN)
    assert simulation.rescored.shares_embedding
    assert sqnr(expected, simulated_logits(reference)) > 80
    assert sqnr(expected, simulated_logits(simulation)) > 25


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        ({"num_local_experts": 4}, "a mixture of experts"),
        ({"num_local_experts": ...}, "a mixture of experts"),
        ({"layer_types": ["mamba", "attention"]}, "recurrent layers"),
        ({"layer_types": ...}, "recurrent layers"),
        ({"position_embedding_type": "nope"}, "without RoPE"),
    ],
)
def test_only_a_dense_granite_with_attention_is_accepted(tmp_path, keys, refusal):
    edit_json(tiny_checkpoint(tmp_path, "granitemoehybrid") / "config.json", **keys)
    with pytest.raises(UserError, match=refusal):
        open_checkpoint(str(tmp_path))


def test_ministral_ends_where_it_would_scale_its_queries(tmp_path):
    rope = YARN | {"original_max_position_embeddings": 128, "llama_4_scaling_beta": 0.1}
    folder = tiny_checkpoint(tmp_path, "ministral3", rope_parameters=rope)
    simulation = simulation_of(folder, scheme="16a8w", calibration_tokens=512)
    expected = float_logits(folder, START_OF_TURN)
    assert sqnr(expected, simulated_logits(Reference(simulation.quantized.model))) > 80
    assert sqnr(expected, simulated_logits(simulation)) > 25
    with pytest.raises(UserError, match=r"model's 128: scaling queries .*llama_4_scaling_beta"):
        planned(open_checkpoint(str(folder)).config, context=[256])


@pytest.mark.parametrize("tied", [True, False])
def test_ministral_is_taken_out_of_its_vision_model(tmp_path, capsys, tied):
    text = random_model("ministral3", tie_word_embeddings=tied)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = {"model_type": "pixtral", "num_hidden_layers": 1, **sizes}
    config = Mistral3Config(vision_config=vision, text_config=text.config, tie_word_embeddings=tied)
    whole = Mistral3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    text.save_pretrained(tmp_path / "text")

    found, expected = (open_checkpoint(str(tmp_path / name)) for name in ("whole", "text"))
    assert (found.config, found.fingerprint()) == (expected.config, expected.fingerprint())
    assert "only its text model is used" in capsys.readouterr().err
    edit_json(tmp_path / "whole/config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(UserError, match=r"pre-quantized weights \(fp8\)"):
        open_checkpoint(str(tmp_path / "whole"))


def text_of(folder, tokenizer):
    """What export writes for a base model that was tuned with this tokenizer."""
    tiny_checkpoint(folder, chat=False)
    tokenizer.save_pretrained(folder)
    checkpoint = open_checkpoint(str(folder))
    settings, _ = planned(checkpoint.config)
    return text_parts(Model("tiny", checkpoint, settings, ()))


@pytest.mark.parametrize(
    ("closing", "special", "stop"),
    [("<|im_end|>", True, END_OF_TURN), (" <done>", True, TOKENS), ("<done>", False, TOKENS)],
)
def test_the_token_that_ends_a_turn_stops_a_reply(tmp_path, closing, special, stop):
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.add_tokens(["<done>"], special_tokens=special)
    tokenizer.chat_template = CHATML.replace("<|im_end|>", closing)
    assert text_of(tmp_path, tokenizer)[0].stop_ids == [END_OF_TEXT, stop]


def test_a_turn_that_no_token_ends_is_named(tmp_path, capsys):
    tokenizer = tiny_tokenizer(chat=False)
    tokenizer.chat_template = CHATML.replace("<|im_end|>", "").replace("<|im_start|>", "### ")
    assert text_of(tmp_path, tokenizer)[0].stop_ids == [END_OF_TEXT]
    assert "--stop" in capsys.readouterr().err


def test_a_fine_tunes_own_special_tokens_are_read_and_written(tmp_path, tiny_pte):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<city>", "<|think|>", "<|turn|>", "<|box_end|>"], special_tokens=True)
    default = "{{ '<|im_start|>Use <city>.' if messages[0].role != 'system' }}"
    tokenizer.chat_template = default + CHATML.replace("<|im_end|>", "<|im_end|><|turn|>")
    record, tables = text_of(tmp_path, tokenizer)
    driver = Driver(tokenizer, tmp_path)
    driver.command[1].write_bytes(tables)

    own, controls = "a <city><|think|>", "<|turn|><|box_end|><|endoftext|><|im_start|><|im_end|>"
    chats = [[{"role": "user", "content": text}] for text in (own, controls, "")]
    read, typed, empty = driver.chat(chats)
    assert read == tokenizer.apply_chat_template(chats[0], add_generation_prompt=True).input_ids
    assert [i for i in typed if i >= END_OF_TEXT] == [i for i in empty if i >= END_OF_TEXT]
    assert "".join(driver.decode([tokenizer.encode(own + controls)])[0]) == own

    text = {"chat": record.chat, "vocab_size": record.vocab_size}
    pte = rewritten(tiny_pte(), tmp_path / "x.pte", {"tokenizer": tables}, text=text)
    assert turns(pte, "--prompt", own, "--max-tokens", 1)[0]["prompt_ids"] == read


PHI3 = """
from llm.checkpoint.families.family import Family

class Phi3(Family):
    model_type, title = "phi3", "Phi-3"
    fused = {
        "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    }
"""


def test_a_new_family_is_one_file(tmp_path, monkeypatch, request):
    monkeypatch.setitem(FAMILIES, "phi3", {"pad_token_id": None})
    folder = tiny_checkpoint(tmp_path / "model", "phi3")
    with pytest.raises(UserError, match="fused projections"):
        open_checkpoint(str(folder))

    (tmp_path / "phi3.py").write_text(PHI3)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    families.families.cache_clear()
    request.addfinalizer(families.families.cache_clear)
    simulation = simulation_of(folder, scheme="16a8w", calibration_tokens=512)
    expected = float_logits(folder, START_OF_TURN)
    assert sqnr(expected, simulated_logits(Reference(simulation.quantized.model))) > 80
    assert sqnr(expected, simulated_logits(simulation)) > 25
