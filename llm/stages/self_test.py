"""Simulates a short prompt, so that a device can check each graph against its likeliest logits.

No emulator loads a device build, so its graphs first run on the user's device. The prompt is the
same for every model, and nothing of the user's gets into the file.
"""

import functools
import itertools
import json
from typing import Any

from torch import Tensor, tensor

from llm.model.walk import run_block, run_layers
from llm.simulation.layerwise import Simulation

# It is repeated as needed. A model then copies from far back, which shows any fault in the cache.
_TEXT = (
    "The lighthouse keeper climbed the stairs every evening at six. She lit the lamp, wrote the "
    "weather in her book, and counted the boats as they came home: first the red one, then the "
    "blue one, and last of all the old ferry. "
)
_FOLLOWING = 8  # tokens that read what a full step, or the opening step, has put in the cache
_TOP = 8  # logits of a row
_HEAD_ROWS = 5  # which fill a head in turn; an odd number, so that no tile can stand for another
# Two sound computations round differently, and differ by about what the rounding itself costs.
# runner_cpp/src/self_test/README.md has the distances that were measured.
_LEAST_LIMIT, _LIMIT_OVER_ROUNDING = 0.25, 4


def expected_logits(simulation: Simulation) -> dict[str, bytes]:
    """The sections `self_test` and `self_test_hidden`. The first adapter is on, if there is one,
    since the base model's zeros would hide a fault in the factors."""
    simulation = simulation.with_adapter(next(iter(simulation.quantized.adapters), None))
    model = simulation.quantized.model
    text = model.checkpoint.tokenizer().encode(_TEXT, add_special_tokens=False, verbose=False)
    # A first token's repeats would go through the opening step, and the prefix through none. The
    # lowest ids serve where a tokenizer has no English.
    spare = [i for i in range(3) if i != model.prefix_id]
    words = [i for i in text if i != model.prefix_id] or spare
    prompt = list(itertools.islice(itertools.cycle(words), model.settings.prefill + _FOLLOWING))
    first = next(i for i in (*words, *spare) if i != prompt[1])
    opened = [[first, *prompt[1 : 1 + _FOLLOWING]]] if simulation.opening else []

    hidden, *opened_hidden = simulation.hidden([[model.prefix_id, *prompt], *opened])
    top, top_ids = _logits(simulation, hidden).topk(_TOP)
    unrounded = _logits(simulation, _unrounded(simulation, prompt)).gather(1, top_ids)
    rounding = (unrounded - top).square().mean(1).sqrt().max().item()
    expected = {
        "limit": round(_LEAST_LIMIT + _LIMIT_OVER_ROUNDING * rounding, 3),
        "prompt": _rows(prompt, top, top_ids),
        "opening": [
            row
            for ids, x in zip(opened, opened_hidden, strict=True)
            for row in _rows(ids, *_logits(simulation, x).topk(_TOP))
        ],
    }
    return {
        "self_test": json.dumps(expected, separators=(",", ":")).encode(),
        "self_test_hidden": simulation.encodings.head["x"].to_bytes(hidden[:_HEAD_ROWS]),
    }


def _logits(simulation: Simulation, hidden: Tensor) -> Tensor:
    return simulation.logits(hidden)[:, : simulation.quantized.model.vocab_size]


def _unrounded(simulation: Simulation, prompt: list[int]) -> Tensor:
    """The head's input, from the same weights with no activation rounded."""
    quantized, model = simulation.quantized, simulation.quantized.model
    layers = range(model.config.layers)
    blocks = (
        functools.partial(run_block, model.graphs.block(i), quantized.weights(i)) for i in layers
    )
    after_prefix = [quantized.prefix_cache(layer) for layer in layers]
    return run_layers(blocks, [quantized.embed(tensor(prompt))], [after_prefix], keep=False)[0]


def _rows(ids: list[int], top: Tensor, top_ids: Tensor) -> list[dict[str, Any]]:
    return [
        {"id": token, "top_ids": likeliest, "top_logits": [round(x, 3) for x in logits]}
        for token, likeliest, logits in zip(ids, top_ids.tolist(), top.tolist(), strict=True)
    ]
