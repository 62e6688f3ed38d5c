"""How a build that writes no text frames its input, and turns the hidden states into a result.

An embedder pools them into a vector. A reranker is asked whether a document answers a query, in the
words that Qwen3-Reranker was trained on, and its score is the chance of yes against no.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llm.artifact.manifest import PromptRecord, ReadoutRecord
from llm.checkpoint import Checkpoint
from llm.checkpoint.sentence_modules import SentenceModules
from llm.errors import UserError
from llm.text.chat_template import Chat, Template, conversation

_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QUESTION = "<Instruct>: {}\n<Query>: {}\n<Document>: {}"  # as in the runner
_MARK = "Xq7mark"  # stands for a text in a template's output
_PASSAGES = (12, 96, 24, 120, 48)  # their lengths in tokens, in turn
_QUERY_WORDS = 8


@dataclass(frozen=True)
class Readout:
    checkpoint: Checkpoint
    modules: SentenceModules
    record: ReadoutRecord

    @classmethod
    def of(cls, checkpoint: Checkpoint, task: str) -> "Readout":
        modules = checkpoint.sentence_modules()
        if not modules or modules.task != task:
            modules = SentenceModules(task)
        frame = _reranker_frame if task == "rerank" else _embedder_frame
        start_ids, end_ids, prompts = frame(checkpoint.tokenizer(), modules)
        kept = modules.pooling, modules.tanh, modules.normalize, modules.max_tokens
        return cls(checkpoint, modules, ReadoutRecord(task, *kept, start_ids, end_ids, prompts))

    def ids(self, text: str, prompt: str = "", query: str = "") -> list[int]:
        """The runner's sequence for a text, or for a reranker's document."""
        record, before = self.record, self.record.prompts[prompt].text
        whole = _QUESTION.format(before, query, text) if record.task == "rerank" else before + text
        return [*record.start_ids, *_encode(self.checkpoint.tokenizer(), whole), *record.end_ids]

    def passages(self, sequences: Iterable[Sequence[int]]) -> list[str]:
        """The same text, in pieces such as people search."""
        tokenizer = self.checkpoint.tokenizer()
        pieces = (tokenizer.decode(ids, skip_special_tokens=True) for ids in _cut(sequences))
        return [piece for piece in map(str.strip, map(str, pieces)) if piece]

    def examples(self, passages: Sequence[str]) -> list[list[int]]:
        """A sequence for each, with each prompt in turn. Every other query is on its document."""
        prompts = itertools.cycle(self.record.prompts)
        return [
            self.ids(text, next(prompts), query_of(passages[i - i % 2]))
            for i, text in enumerate(passages)
        ]

    def projection(self) -> tuple[Tensor, Tensor]:
        """The matrix and bias that follow pooling. As the head does, they read the final norm."""
        checkpoint, config = self.checkpoint, self.checkpoint.config
        if self.record.task == "rerank":
            ids = self.modules.answers or _answers(checkpoint.tokenizer())
            if len({i for i in ids if 0 <= i < config.vocab}) < 2:
                raise UserError(f"{checkpoint.source} lacks two tokens for yes and for no")
            yes, no = (checkpoint.head(slice(i, i + 1)) for i in ids)
            return yes - no, torch.zeros(1)
        matrix = torch.eye(config.hidden) / config.multipliers.logits
        bias = torch.zeros(config.hidden)
        for layer in self.modules.dense:
            weight = layer["linear.weight"]() if "linear.weight" in layer else torch.empty(0)
            if weight.shape[1:] != bias.shape:
                raise UserError(f"a dense layer of {checkpoint.source} does not fit its input")
            added = layer["linear.bias"]() if "linear.bias" in layer else 0
            matrix, bias = weight @ matrix, weight @ bias + added
        return matrix[: self.modules.size], bias[: self.modules.size]

    def pool(self, normed: Tensor, prompt: str = "") -> Tensor:
        """Of one text's states, `[tokens, hidden]`."""
        if self.record.pooling == "last":
            return normed[-1]
        positions = torch.arange(1.0, len(normed) + 1)
        weights = positions if self.record.pooling == "weighted_mean" else torch.ones(len(normed))
        weights[: self.record.prompts[prompt].skipped] = 0
        return weights @ normed / weights.sum().clamp(min=1)

    def finish(self, projected: Tensor) -> Tensor:
        """The vectors or the scores, each in a row."""
        if self.record.task == "rerank":
            return projected.sigmoid()
        vectors = projected.tanh() if self.record.tanh else projected
        return torch.nn.functional.normalize(vectors, dim=1) if self.record.normalize else vectors


def query_of(passage: str) -> str:
    return " ".join(passage[:100].split()[:_QUERY_WORDS])


def _cut(sequences: Iterable[Sequence[int]]) -> Iterator[list[int]]:
    lengths = itertools.cycle(_PASSAGES)
    for ids in map(iter, sequences):
        for first in ids:
            yield [first, *itertools.islice(ids, next(lengths) - 1)]


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


_Frame = tuple[list[int], list[int], dict[str, PromptRecord]]  # the prompt "" is the default one


def _embedder_frame(tokenizer: Any, modules: SentenceModules) -> _Frame:
    texts = {"": modules.default_prompt, **modules.prompts}
    if modules.template_options is not None:
        parts = {n: _in_template(tokenizer, modules.template_options, t) for n, t in texts.items()}
        prompts = {name: PromptRecord(before) for name, (before, _) in parts.items()}
        return [], _encode(tokenizer, parts[""][1]), prompts
    bare, whole = _encode(tokenizer, "a"), tokenizer.encode("a")
    start = next(i for i in range(len(whole)) if whole[i : i + len(bare)] == bare)

    def skipped(prompt: str) -> int:
        return start + len(_encode(tokenizer, prompt)) if prompt and not modules.pools_prompt else 0

    prompts = {name: PromptRecord(text, skipped(text)) for name, text in texts.items()}
    return whole[:start], whole[start + len(bare) :], prompts


def _in_template(tokenizer: Any, options: dict[str, Any], prompt: str) -> tuple[str, str]:
    """What comes before a text and after it, as a user's message with this system prompt."""
    messages = conversation("su", [prompt, _MARK]) if prompt else conversation("u", [_MARK])
    reply, thinking = bool(options.get("add_generation_prompt")), options.get("enable_thinking")
    rendered = Template(tokenizer).try_render(Chat(messages, prompt=reply, thinking=thinking))
    before, mark, after = rendered.partition(_MARK)
    if not mark:
        raise UserError("the embedder's chat template does not take a text as a user's message")
    return before, after


def _reranker_frame(tokenizer: Any, modules: SentenceModules) -> _Frame:
    """A template that sentence-transformers has saved writes the question itself."""
    question = _QUESTION.format(*[_MARK] * 3)
    pair = [{"role": role, "content": _MARK} for role in ("system", "query", "document")]
    for messages in (conversation("su", [_JUDGE, question]), pair):
        chat = Chat(messages, thinking=False)
        rendered = Template(tokenizer).try_render(chat) if tokenizer.chat_template else ""
        before, found, after = rendered.partition(question)
        if found:
            prompts = {"": PromptRecord(modules.default_prompt or _INSTRUCTION)}
            return _encode(tokenizer, before), _encode(tokenizer, after), prompts
    raise UserError(
        "--task rerank needs a chat template that takes a system prompt and a user's message",
        "use Qwen3-Reranker, or a chat model",
    )


def _answers(tokenizer: Any) -> tuple[int, int]:
    """The first tokens of "yes" and of "no"."""
    return _encode(tokenizer, "yes")[0], _encode(tokenizer, "no")[0]
