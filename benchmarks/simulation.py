"""Times greedy decoding in the simulation, and in transformers in float32, in turns.

    python benchmarks/simulation.py x.pte

Both get the same prompt and torch's threads. Reading the prompt is not counted.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import llm
from llm.artifact.manifest import read_manifest
from llm.base import console

PROMPT = "Why do some birds migrate while others stay? Answer at length."
TOKENS, ROUNDS = 48, 3


@torch.inference_mode()
def float_speed(model: torch.nn.Module, prompt: list[int]) -> float:
    """A bare loop, which is faster than `generate`."""
    result = model(torch.tensor([prompt]))
    start = time.perf_counter()
    for _ in range(TOKENS - 1):
        result = model(result.logits[:, -1:].argmax(-1), past_key_values=result.past_key_values)
    return (TOKENS - 1) / (time.perf_counter() - start)


def simulated_speed(session: llm.Session) -> float:
    session.reset()
    reply = session.generate(PROMPT, max_tokens=TOKENS, temperature=0, repetition_penalty=1)
    return (len(reply.output_ids) - 1) / reply.decode_ms * 1000


def main(path: Path) -> None:
    source = read_manifest(path).model.source
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with (
        llm.Session(path, backend="sim") as guessing,
        llm.Session(path, backend="sim", guess=False) as plain,
    ):
        prompt = plain.generate(PROMPT, max_tokens=0).prompt_ids
        rounds = [
            (float_speed(model, prompt), simulated_speed(guessing), simulated_speed(plain))
            for _ in range(ROUNDS)
        ]
    speeds = [statistics.median(column) for column in zip(*rounds, strict=True)]
    names = "transformers, float32", "simulation", "simulation, no guesses"
    rows = [(n, f"{s:.1f}", f"{s / speeds[0]:.2f}") for n, s in zip(names, speeds, strict=True)]
    print(console.table((f"{torch.get_num_threads()} thread(s)", "tokens/s", "of float"), *rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
