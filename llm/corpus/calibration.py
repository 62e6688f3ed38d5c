"""The calibration text of one model, as token ids. Each sequence follows the prefix."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from llm.checkpoint import Checkpoint
from llm.corpus.files import default_files, read_documents
from llm.corpus.prompts import prompts
from llm.corpus.selection import sequences, warn_if_narrow

_SEQUENCE = 513  # with the prefix; the inputs of the layers hardly change at later positions


class CalibrationText:
    def __init__(
        self,
        files: Sequence[Path],
        checkpoint: Checkpoint,
        prefix: int,
        tokens: int,
        mix: bool,
        frame: Callable[[list[list[int]]], list[list[int]]] = list,
    ):
        """With no `files`, it is the shipped corpus. With `mix`, it is half each. `frame` gives
        the sequences the form that a task's inputs have."""
        self._frame = frame
        self._own = read_documents(files) if files else []
        self._shipped = read_documents(default_files()) if mix or not files else []
        self._checkpoint, self._prefix, self._tokens = checkpoint, prefix, tokens

    @functools.cached_property
    def sequences(self) -> list[list[int]]:
        chosen = self.sample(_SEQUENCE, self._tokens)
        if not self._shipped:
            warn_if_narrow(chosen)
        return self._frame(chosen)

    def long_sequence(self, context: int) -> list[int]:
        """Short text is repeated to fill the context, because RoPE gives keys other ranges at
        late positions."""
        ids = itertools.chain(*self.sample(context, 2 * context))
        return list(itertools.islice(itertools.cycle(ids), self._room(context)))

    def prompts(self, count: int) -> list[list[int]]:
        """For the model to continue. With both the user's text and the corpus, half from each."""
        own = count // 2 if self._own and self._shipped else count if self._own else 0
        tokenizer, shares = self._checkpoint.tokenizer(), (own, count - own)
        sources = zip((self._own, self._shipped), shares, strict=True)
        return [ids for text, n in sources for ids in prompts(text, tokenizer, self._prefix, n)]

    def _room(self, context: int) -> int:
        return min(context, self._checkpoint.config.max_positions) - 1

    def sample(self, context: int, budget: int) -> list[list[int]]:
        """At most `budget` tokens of every kind of text, in sequences that fit `context`."""
        tokenizer, room = self._checkpoint.tokenizer(), self._room(context)
        chosen: list[list[int]] = []
        if self._own:
            share = (budget + 1) // 2 if self._shipped else budget
            chosen = sequences(self._own, tokenizer, self._prefix, room, share)
        if self._shipped and (left := budget - sum(map(len, chosen))):
            chosen += sequences(self._shipped, tokenizer, self._prefix, room, left)
        return chosen
