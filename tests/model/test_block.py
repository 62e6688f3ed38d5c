"""The static block in float, against transformers."""

import math

import pytest
import torch
from runner_support import sqnr
from tiny import YARN, tiny_checkpoint
from transformers import AutoModelForCausalLM

from llm.checkpoint import open_checkpoint
from llm.model.block import load_block
from llm.model.graphs import Graphs
from llm.model.positions import rope_rows
from llm.model.walk import Walk, empty_cache
from llm.spec.layers import layer_kinds

CONTEXT = 64
# Tokens, rows and arrangement of each step, and how many of its tokens are real.
STEPS = [
    (16, 8, "by_head", 11),
    (16, 8, "by_group", 7),
    (16, 1, "stacked", 9),
    (6, 1, "stacked", 3),
    (1, 1, "stacked", 1),
    (1, 1, "stacked", 1),
]
CASES = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ("llama", {"num_key_value_heads": 4}),
    ("qwen2", {"num_key_value_heads": 1}),
    ("qwen3", {}),
    ("qwen3", {"rope_parameters": YARN}),
    (
        "qwen2",
        {"rope_parameters": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 2.0}},
    ),
    ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("mistral", {"sliding_window": 32, "head_dim": 32}),  # as long as the text
    ("granite", {"attention_bias": True, "mlp_bias": True}),
    ("granitemoehybrid", {}),
    ("smollm3", {}),
    ("smollm3", {"rope_parameters": YARN, "no_rope_layers": [0, 1]}),
]


def static_logits(checkpoint, graphs, ids, start):
    """Does as the runner does: fixed shapes, a padded chunk, a cache with stale slots."""
    config, rows, past = checkpoint.config, [], 0
    caches = [
        [torch.randn_like(x) for x in empty_cache(kind, CONTEXT)] for kind in layer_kinds(config)
    ]
    for tokens, height, arrangement, count in STEPS:
        x = checkpoint.embedding(slice(None))[ids[past : past + count] + [0] * (tokens - count)]
        mask = torch.full((tokens, CONTEXT + tokens), -math.inf).triu(CONTEXT + 1)
        mask[:, past:CONTEXT] = -math.inf
        inputs = (x, *rope_rows(config, start + past, tokens), mask)
        x, *positions = (t.reshape(1, height, tokens // height, -1) for t in inputs)
        for layer, (keys, values) in enumerate(caches):
            weights = load_block(checkpoint.layer(layer), layer_kinds(config)[layer])
            x, k, v = Walk(
                graphs.block(layer, arrangement), weights, [x, *positions, keys, values]
            ).run()
            keys[..., past : past + count] = k[..., :count]
            values[:, :, past : past + count] = v[:, :, :count]
        head = {
            "norm.weight": checkpoint.final_norm(),
            "lm_head.weight": checkpoint.head(slice(None)),
        }
        rows.append(Walk(graphs.head, head, [x]).run()[0].flatten(0, -2)[:count])
        past += count
    return torch.cat(rows)


@pytest.mark.parametrize(("family", "overrides"), CASES)
def test_prefill_and_then_decode_match_transformers(tmp_path, family, overrides):
    folder = tiny_checkpoint(tmp_path, family, **overrides)
    count = sum(step[-1] for step in STEPS)
    ids = torch.randint(500, (count,), generator=torch.Generator().manual_seed(0))
    model, checkpoint = AutoModelForCausalLM.from_pretrained(folder), open_checkpoint(str(folder))
    graphs = Graphs(checkpoint.config, "standard")
    for start in (0, 4000):
        with torch.no_grad():
            expected = model(ids[None], position_ids=start + torch.arange(count)[None]).logits[0]
        logits = static_logits(checkpoint, graphs, ids.tolist(), start)
        assert sqnr(expected.numpy(), logits.numpy()) > 80
