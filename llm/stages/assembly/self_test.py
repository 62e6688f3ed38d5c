"""Simulates a short prompt, so that a device can check each graph against its likeliest logits.

No emulator loads a device build, so its graphs first run on the user's device. The prompt is the
same for every model, and nothing of the user's gets into the file.
"""

import itertools
import json
from typing import Any

from torch import Tensor

from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model

# It is repeated as needed. A model then copies from far back, which shows any fault in the cache.
_TEXT = (
    "The lighthouse keeper climbed the stairs every evening at six. She lit the lamp, wrote the "
    "weather in her book, and counted the boats as they came home: first the red one, then the "
    "blue one, and last of all the old ferry. "
)
FOLLOWING = 8  # tokens that read what a full step, or the opening step, has put in the cache
_TOP = 8  # logits of a row
_HEAD_ROWS = 5  # which fill a head in turn; an odd number, so that no tile can stand for another
# Two sound computations round differently, and differ by about what the rounding itself costs.
# runner_cpp/src/self_test/README.md has the distances that were measured.
_LEAST_LIMIT, _LIMIT_OVER_ROUNDING = 0.25, 4


def expected_logits(simulation: Simulation) -> dict[str, bytes]:
    """The sections `self_test` and `self_test_hidden`."""
    simulation = simulation.with_adapter(simulation.quantized.tested_adapter)
    model = simulation.quantized.model
    words = fixed_words(model)
    prompt = list(itertools.islice(itertools.cycle(words), model.settings.prefill + FOLLOWING))
    first = next(i for i in (*words, 0, 1, 2) if i not in (prompt[1], model.prefix_id))
    opened = [[first, *prompt[1 : 1 + FOLLOWING]]] if simulation.opening else []

    hidden, *opened_hidden = simulation.hidden([[model.prefix_id, *prompt], *opened])
    top, top_ids = _logits(simulation, hidden).topk(_TOP)
    (exact,) = simulation.unrounded().hidden([[model.prefix_id, *prompt]])
    unrounded = _logits(simulation, exact).gather(1, top_ids)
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


def fixed_words(model: Model) -> list[int]:
    """A first token's repeats would go through the opening step, and the prefix through none. The
    lowest ids serve where a tokenizer has no English."""
    text = model.checkpoint.tokenizer().encode(_TEXT, add_special_tokens=False, verbose=False)
    return [i for i in text if i != model.prefix_id] or [
        i for i in range(3) if i != model.prefix_id
    ]


def _logits(simulation: Simulation, hidden: Tensor) -> Tensor:
    return simulation.logits(hidden)[:, : simulation.quantized.model.vocab_size]


def _rows(ids: list[int], top: Tensor, top_ids: Tensor) -> list[dict[str, Any]]:
    return [
        {"id": token, "top_ids": likeliest, "top_logits": [round(x, 3) for x in logits]}
        for token, likeliest, logits in zip(ids, top_ids.tolist(), top.tolist(), strict=True)
    ]
