"""Has the float model write more calibration text, as in LLM-QAT (Liu et al., arXiv 2305.17888).

It continues prompts from the calibration text. Tokens are drawn at temperature 1 with no filter,
since small models loop when they are held to their likeliest tokens.
"""

import functools
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from llm.base import console, noise
from llm.base.cache import CacheDir, scratch
from llm.base.sources import kit_code
from llm.planning.effort import plan_effort
from llm.simulation.batch import Batch, Copy
from llm.simulation.model import Model

_CODE = kit_code(__name__)


def write(model: Model) -> list[list[int]]:
    """Equally long sequences, without the prefix. It resumes after each batch."""
    effort = plan_effort(model.config, model.settings)
    if not effort.sequences:
        return []
    prompts, length, batches = (
        model.calibration.prompts(effort.sequences),
        effort.length,
        effort.batches,
    )
    inputs = {
        "checkpoint": model.checkpoint.fingerprint(),
        "code": [_CODE, model.code_key],
        "text": [model.prefix_id, prompts, length, batches],
    }
    cached = CacheDir.of("text", model.name, inputs)
    with cached.locked():
        entries = {i: entry for i in range(batches) if (entry := cached.find(f"{i:03}"))}
        if missing := [i for i in range(batches) if i not in entries]:
            with scratch() as folder, console.bar("write", total=len(missing) * length) as bar:
                weights = Copy(model.checkpoint, folder)
                for i in missing:
                    work = functools.partial(
                        _batch, model, weights, prompts[i::batches], length, i, bar
                    )
                    entries[i] = cached.put(f"{i:03}", work)
        else:
            console.say("write      cached")
    return [ids for i in range(batches) for ids in json.loads(entries[i].path.read_text())]


def _batch(
    model: Model,
    weights: Copy,
    prompts: list[list[int]],
    length: int,
    seed: int,
    bar: console.Bar,
    path: Path,
) -> None:
    """A sequence may use only the control tokens of its prompt. So a chat goes on with further
    turns, and a text never ends: end-of-text has activations far larger than any other token's."""
    added = model.checkpoint.tokenizer().added_tokens_decoder
    controls = {i for i, token in added.items() if token.special} | {model.prefix_id}
    pairs = [(row, i) for row, prompt in enumerate(prompts) for i in controls - set(prompt)]
    banned = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2)
    text = torch.tensor([[model.prefix_id, *ids, *[-1] * length][: length + 1] for ids in prompts])
    batch = Batch(model, weights, len(prompts), length)
    generator = torch.Generator().manual_seed(seed)
    for given, following in zip(text.T, text.T[1:], strict=False):
        with noise.logged():  # vmap complains of each custom op that it has to loop over
            drawn = draw(batch.step(given), banned, generator)
        following[:] = following.where(following >= 0, drawn)
        bar.update()
    path.write_text(json.dumps(text[:, 1:].tolist()))


def draw(logit_parts: Iterable[Tensor], banned: Tensor, generator: torch.Generator) -> Tensor:
    """A token for each row, but for the `banned` pairs of a row and a token. Each part of the
    vocabulary puts a token forward, and one of these is drawn by its part's probability."""
    start, tokens, masses = 0, [], []
    for logits in logit_parts:
        rows, ids = banned[(banned[:, 1] >= start) & (banned[:, 1] < start + logits.shape[1])].T
        logits[rows, ids - start] = torch.finfo(logits.dtype).min
        tokens.append(start + _pick(logits, generator))
        masses.append(logits.logsumexp(1))
        start += logits.shape[1]
    return torch.cat(tokens, 1).gather(1, _pick(torch.stack(masses, 1), generator))[:, 0]


def _pick(logits: Tensor, generator: torch.Generator) -> Tensor:
    """`torch.multinomial` takes a random number for every logit, and this one for every row."""
    sums = logits.softmax(1).cumsum(1)
    shares = 1 - torch.rand(len(logits), 1, generator=generator)
    return torch.searchsorted(sums, shares * sums[:, -1:])
