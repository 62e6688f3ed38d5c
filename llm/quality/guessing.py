"""What speculative decoding gains, by kind of prompt: tokens a step, and cycles a token."""

import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from llm.artifact.costs import Row, millions
from llm.base import console

TOKENS = 96  # of a reply, at most

# From a prompt and a seed to the reply's tokens, its steps, and those steps that verified guesses.
Answer = Callable[[str, int], tuple[int, int, int]]


def measure(answer: Answer, steps: list[Row], count: int) -> list[Row]:
    """On the first `count` prompts of each kind. Cycles are those of the shortest context."""
    by_kind = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    prompts = [(kind, text) for kind, texts in by_kind.items() for text in texts[:count]]
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in by_kind}
    for seed in console.progress(range(len(prompts)), "guessing"):
        kind, text = prompts[seed]
        tokens, total, verify = answer(text, seed)
        # The first token comes from the prompt's last step.
        counts[kind].update(prompts=1, tokens=tokens - 1, decode=total - verify, verify=verify)
    cycles = {s["kind"]: s["est_cycles"] for s in sorted(steps, key=lambda s: -s["context"])}
    rows = []
    for kind, n in counts.items():
        total = n["decode"] + n["verify"]
        spent = sum(n[step] * (cycles.get(step) or 0) for step in ("decode", "verify"))
        rows.append(
            {"kind": kind, "prompts": n["prompts"], "tokens": n["tokens"], "steps": total}
            | {"tokens_per_step": n["tokens"] / total if total else None}
            | {"est_cycles_per_token": spent / n["tokens"] if spent else None}
        )
    return rows


def describe(rows: list[Row]) -> str:
    return console.table(
        ("kind", "prompts", "tokens", "steps", "tokens a step", "est. cycles a token"),
        *(
            (
                *(str(row[key]) for key in ("kind", "prompts", "tokens", "steps")),
                f"{row['tokens_per_step']:.2f}" if row["steps"] else "-",
                millions(row["est_cycles_per_token"]),
            )
            for row in rows
        ),
    )
