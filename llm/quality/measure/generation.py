"""Free-running greedy generation, where small errors feed on each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from llm.artifact.manifest import TextRecord
from llm.base import console
from llm.errors import UserError
from llm.quality.measure.compare import Build
from llm.quality.measure.reference import Reference
from llm.simulation.layerwise import Simulation
from llm.simulation.model import Model
from llm.text.chat_template import Chat, Template, conversation

# The first asks for a short answer, to see whether the model stops.
_QUESTIONS = (
    "What is the capital of Portugal?",
    "Why do leaves change colour in autumn?",
    "Write a Python function that reverses a string.",
)
_OPENINGS = ("Once upon a time", "The history of the bicycle begins", "One day, a little girl")
_PHRASE = 4  # tokens that count as a repetition when they come again


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]  # the whole sequence
    tokens: int  # that the reply may have


def make_prompts(
    model: Model, chat: bool, texts: Sequence[str], tokens: int, system: str | None = None
) -> list[Prompt]:
    """With no `texts` or `system`, those of our own prompts that fit the context."""
    tokenizer, context = model.checkpoint.tokenizer(), max(model.settings.context)
    prompts = []
    for text in texts or (_QUESTIONS if chat else _OPENINGS):
        rendered = text
        if chat:
            turns = (
                conversation("u", [text]) if system is None else conversation("su", [system, text])
            )
            rendered = Template(tokenizer).render(Chat(turns, thinking=False))
        ids = tokenizer.encode(rendered, add_special_tokens=False)
        start = () if chat and model.settings.opening else model.text_start
        if tuple(ids[:1]) != start:
            ids = [*start, *ids]
        room = context - len(ids)
        if ids and ids != [model.prefix_id] and room > 0:
            prompts.append(Prompt(text, ids, min(tokens, room)))
        elif texts or system:
            flags = "--system and --prompt together" if system else "--prompt"
            raise UserError(
                f"a prompt has {len(ids)} tokens, and the context holds {context}",
                f"give {flags} from 1 to {context - 2} tokens, the chat format included",
            )
    return prompts


def generate(
    ideal: list[list[int]], model: Model, build: Build, prompts: Sequence[Prompt], text: TextRecord
) -> list[dict[str, Any]]:
    """Each prompt with each backend's reply. `ideal` has the float model's."""
    simulation, htp = build.simulation, build.htp
    outputs = {"float": ideal}
    if simulation:
        outputs["sim"] = greedy(simulation, prompts, text, "sim text")
    if htp:
        turns = console.progress(prompts, "HTP text")
        outputs["htp"] = [htp.generate(prompt.ids, prompt.tokens) for prompt in turns]
    tokenizer = model.checkpoint.tokenizer()

    def describe(backend: str, index: int) -> dict[str, Any]:
        ids = outputs[backend][index]
        stopped = ids[-1] in text.stop_ids
        before = list(outputs)[: list(outputs).index(backend)]
        return {
            "text": tokenizer.decode(ids[:-1] if stopped else ids),
            "ids": ids,
            "stopped": stopped,
            "repetition": repetition(ids),
            "diverges": {other: divergence(ids, outputs[other][index]) for other in before},
        }

    return [
        {"prompt": prompt.text, "replies": {backend: describe(backend, i) for backend in outputs}}
        for i, prompt in enumerate(prompts)
    ]


def divergence(a: Sequence[object], b: Sequence[object]) -> int | None:
    """How many tokens two replies share before they part; None if they never do."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)


def repetition(ids: Sequence[int]) -> float:
    """The share of a reply's phrases that came before in it: near 1 in a loop."""
    phrases = [tuple(ids[i : i + _PHRASE]) for i in range(len(ids) - _PHRASE + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


def greedy(
    model: Reference | Simulation, prompts: Sequence[Prompt], text: TextRecord, stage: str
) -> list[list[int]]:
    """All replies grow in step, since reading the weights is most of a step's time."""
    caches: list[list[Any]] = [[] for _ in prompts]
    replies: list[list[int]] = [[] for _ in prompts]
    running = list(range(len(prompts)))
    for step in console.progress(range(1, max(p.tokens for p in prompts) + 1), stage):
        if not running:
            continue
        fed = [replies[i][-1:] or prompts[i].ids for i in running]
        hidden = model.hidden(fed, [caches[i] for i in running])
        logits = model.logits(torch.stack([x[-1] for x in hidden]))[:, : text.vocab_size]
        for i, token in zip(running, logits.argmax(1).tolist(), strict=True):
            replies[i].append(token)
        running = [
            i for i in running if step < prompts[i].tokens and replies[i][-1] not in text.stop_ids
        ]
    return replies
