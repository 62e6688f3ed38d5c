"""Makes the table from which the runner guesses before a conversation has taught it anything.

For each run of up to three tokens in a text, it holds the tokens that the model found likeliest to
follow. The text is always the shipped corpus, so that nothing of the user's gets into the file.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm.base import console
from llm.base.cache import CacheDir
from llm.base.sources import kit_code
from llm.corpus.calibration import CalibrationText
from llm.model import gemm
from llm.model.walk import run_block, run_layers
from llm.simulation.quantized import Quantized

_CODE = kit_code(__name__)
_LONGEST, _FOLLOWERS = 3, 8
ENTRY = np.dtype([("key", "<u4"), ("ids", "<u4", _FOLLOWERS), ("weights", "<f4", _FOLLOWERS)])


def guess_table(quantized: Quantized) -> bytes:
    """The section `guesses`. It is empty for a build with no step to verify guesses."""
    model = quantized.model
    if not (tokens := model.settings.guess_tokens):
        return b""
    sequences = CalibrationText((), model.checkpoint, model.prefix_id, tokens, mix=False).sequences
    weights = [entry.digest for entry in quantized.entries]
    inputs = {"weights": weights, "code": [_CODE, model.code_key], "text": sequences}
    cached = CacheDir.of("guesses", model.name, inputs)
    with cached.locked():
        entry = cached.get(
            "table",
            lambda path: path.write_bytes(tabulate(sequences, *_likeliest(quantized, sequences))),
        )
    return entry.path.read_bytes()


def _likeliest(quantized: Quantized, sequences: list[list[int]]) -> tuple[Tensor, Tensor]:
    """The top ids after each token, and their logits."""
    model = quantized.model
    layers = range(model.config.layers)

    def block(layer: int) -> Callable[..., Any]:
        graph, weights = model.graphs.block(layer), quantized.weights(layer)
        return functools.partial(run_block, graph, weights, product=gemm.Rough())

    streams = [quantized.embed(torch.tensor(ids)) for ids in sequences]
    after_prefix = [[quantized.prefix_cache(layer) for layer in layers]] * len(streams)
    blocks = map(block, console.progress(layers, "guesses"))
    streams = run_layers(blocks, streams, after_prefix, keep=False)
    start, ids, logits = 0, [], []
    for part in quantized.logit_parts(torch.cat(streams), product=gemm.Rough):
        part = part[:, : model.vocab_size - start]  # the rest is padding
        top = part.topk(min(_FOLLOWERS, part.shape[1]))
        ids.append(top.indices + start)
        logits.append(top.values)
        start += part.shape[1]
    top = torch.cat(logits, 1).topk(_FOLLOWERS)
    return torch.cat(ids, 1).gather(1, top.indices), top.values


def tabulate(sequences: Sequence[Sequence[int]], ids: Tensor, logits: Tensor) -> bytes:
    """An n-gram's weights are its mean probabilities, with one empty row among those that it has:
    what was seen once is trusted half as much."""
    rows = defaultdict(list)
    texts = (text[: end + 1][-_LONGEST:] for text in sequences for end in range(len(text)))
    for row, text in enumerate(texts):
        for n in range(len(text) + 1):
            rows[ngram_key(text[len(text) - n :])].append(row)
    followers, chances = ids.numpy(), logits.softmax(1).numpy()
    table = np.zeros(len(rows), ENTRY)
    for i, (key, own) in enumerate(sorted(rows.items())):
        distinct, places = np.unique(followers[own].ravel(), return_inverse=True)
        weights = np.bincount(places, chances[own].ravel()) / (len(own) + 1)
        best = weights.argsort()[::-1][:_FOLLOWERS]
        table[i] = key, distinct[best], weights[best]
    return table.tobytes()


def ngram_key(ids: Sequence[int]) -> int:
    key = 0
    for token in reversed(ids):
        key = (key + token + 1) * 0x9E3779B1 % 2**32
        key ^= key >> 15
    return key
