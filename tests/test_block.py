"""The static block in float, against transformers."""

import math

import pytest
import torch
from runner_support import sqnr
from transformers import AutoModelForCausalLM

from llm.checkpoint import open_checkpoint
from llm.model.block import Block, Head, load_block
from llm.model.graph import trace
from llm.model.positions import rope_rows
from llm.model.walk import Walk, empty_cache

CONTEXT = 64
# Tokens, rows and arrangement of each step, and how many of its tokens are real.
STEPS = [(16, 8, False, 16), (16, 8, False, 11), (4, 1, True, 3), (1, 1, True, 1), (1, 1, True, 1)]
CASES = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ("llama", {"num_key_value_heads": 4}),
    ("qwen2", {"num_key_value_heads": 1}),
    ("qwen3", {}),
]


def static_logits(checkpoint, ids, start):
    """Does as the runner does: fixed shapes, a padded chunk, a cache with stale slots."""
    config, rows, past = checkpoint.config, [], 0
    caches = [[torch.randn_like(x) for x in empty_cache(config, CONTEXT)] for _ in range(2)]
    for tokens, height, stacked, count in STEPS:
        block = Block(config)
        block.self_attn.stacked = stacked
        graph = trace(block)
        x = checkpoint.embedding(slice(None))[ids[past : past + count] + [0] * (tokens - count)]
        mask = torch.full((tokens, CONTEXT + tokens), -math.inf).triu(CONTEXT + 1)
        mask[:, past:CONTEXT] = -math.inf
        inputs = (x, *rope_rows(config, start + past, tokens), mask)
        x, *positions = (t.reshape(1, height, tokens // height, -1) for t in inputs)
        for layer, (keys, values) in enumerate(caches):
            weights = load_block(checkpoint.layer(layer), config)
            x, k, v = Walk(graph, weights, [x, *positions, keys, values]).run()
            keys[..., past : past + count] = k[..., :count]
            values[:, :, past : past + count] = v[:, :, :count]
        head = {
            "norm.weight": checkpoint.final_norm(),
            "lm_head.weight": checkpoint.head(slice(None)),
        }
        rows.append(Walk(trace(Head(config)), head, [x]).run()[0].flatten(0, -2)[:count])
        past += count
    return torch.cat(rows)


@pytest.mark.parametrize("start", [0, 4000])
@pytest.mark.parametrize(("family", "overrides"), CASES)
def test_prefill_and_then_decode_match_transformers(tiny_model, family, overrides, start):
    folder = tiny_model(family, **overrides)
    count = sum(step[-1] for step in STEPS)
    ids = torch.randint(500, (count,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder)
        expected = model(ids[None], position_ids=start + torch.arange(count)[None]).logits[0]
    logits = static_logits(open_checkpoint(str(folder)), ids.tolist(), start)
    assert sqnr(expected.numpy(), logits.numpy()) > 80
