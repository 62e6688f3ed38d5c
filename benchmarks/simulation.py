"""Times greedy decoding in the simulation, and in transformers in float32, in turns.

    python benchmarks/simulation.py x.pte

Both get the same prompt, which is model-written, and torch's threads. Reading the prompt is not
counted. On a busy computer, set OMP_NUM_THREADS=1 and go by the CPU's time.
"""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import llm
from llm.artifact.manifest import read_manifest
from llm.base import console

PROMPT = "Why do some birds migrate while others stay? Answer at length."
TOKENS, ROUNDS = 48, 3


def speeds(decode: Callable[[], int]) -> list[float]:
    """Tokens a second, by the clock and by the CPU's time."""
    wall, cpu = time.perf_counter(), time.process_time()
    tokens = decode()
    return [tokens / (time.perf_counter() - wall), tokens / (time.process_time() - cpu)]


@torch.inference_mode()
def in_float(model: torch.nn.Module, prompt: list[int]) -> list[float]:
    cache = DynamicCache(config=model.config)
    model(torch.tensor([prompt[:-1]]), cache=cache)

    def decode() -> int:  # a bare loop, without the overhead of `generate`
        token = torch.tensor([prompt[-1:]])
        for _ in range(TOKENS):
            token = model(token, cache=cache).logits.argmax(-1)
        return cache.get_seq_length() - len(prompt[:-1])

    return speeds(decode)


def simulated(session: llm.Session, prompt: list[int]) -> list[float]:
    generate = functools.partial(session.generate, prompt, temperature=0, repetition_penalty=1)
    session.reset()  # or the guesser would know the reply
    generate(max_tokens=0)
    return speeds(lambda: len(generate(max_tokens=TOKENS).output_ids))


def main(path: Path) -> None:
    manifest = read_manifest(path)
    if not manifest.recipe.verify:
        sys.exit(f"{path} has no verify step, and so never guesses: use a device build")
    source = manifest.model.source
    with (
        llm.Session(path, backend="sim") as guessing,
        llm.Session(path, backend="sim", guess=False) as plain,
    ):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        prompt = plain.generate(PROMPT, max_tokens=0).prompt_ids
        rounds = [
            (in_float(model, prompt), simulated(guessing, prompt), simulated(plain, prompt))
            for _ in range(ROUNDS)
        ]
    medians = np.median(rounds, axis=0)
    names = "transformers, float32", "simulation", "simulation, no guesses"
    rows = [
        (name, *(f"{x:.1f} ({ratio:.2f})" for x, ratio in zip(own, own / medians[0], strict=True)))
        for name, own in zip(names, medians, strict=True)
    ]
    header = f"{torch.get_num_threads()} thread(s)", "tokens/s (of float's)", "by the CPU's time"
    print(console.table(header, *rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
