"""The text to evaluate on, as windows of ids that each are a sequence of their own."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from llm.corpus import rendering
from llm.corpus.document import Document, Message
from llm.corpus.files import RECORD_SUFFIXES, held_out_files, read_documents
from llm.corpus.reading import read_text
from llm.errors import UserError
from llm.simulation.model import Model

_WINDOW = 512
_SHORTEST_SHARE = 128  # of a file: a shorter window costs HTP a whole chunk all the same
_OVERLAP = 2048  # characters; a cut changes no token that is further away than a word is long


@dataclass(frozen=True)
class Window:
    file: str
    ids: Sequence[int]  # the positions that are compared
    start: tuple[int, ...]  # what comes before them: the prefix, a BOS or nothing

    @property
    def sequence(self) -> list[int]:
        return [*self.start, *self.ids]


def window_length(model: Model, wanted: int | None = None) -> int:
    longest = max(model.settings.context) - 1  # the prefix or a BOS takes a position
    if wanted and wanted > longest:
        raise UserError(
            f"a window of {wanted} tokens and the prefix do not fit a context of {longest + 1}",
            f"use --window {longest} or less",
        )
    return wanted or min(_WINDOW, longest)


def read_windows(
    model: Model, files: Sequence[Path], length: int, tokens: int | None, system: str | None = None
) -> list[Window]:
    """From the start of each file, or of the held-out ones: `tokens` in all, else everything."""
    paths = list(dict.fromkeys(files)) or held_out_files()
    windows = []
    for path in paths:
        name = str(path) if files else path.stem
        own = list(_first(_windows(model, path, name, length, system), tokens))
        if not own:
            raise UserError(f"{path} holds no text")
        windows += own
    return share_out(windows, tokens) if tokens else windows


def share_out(windows: Sequence[Window], tokens: int) -> list[Window]:
    """At most `tokens` of the windows, in like shares from the start of each file."""
    files = [list(own) for _, own in itertools.groupby(windows, lambda window: window.file)]
    sizes = [sum(len(window.ids) for window in own) for own in files]
    shares, left = [0] * len(files), min(tokens, sum(sizes))
    turn = max(_SHORTEST_SHARE, -(-tokens // len(files)))
    while left:
        for i, size in enumerate(sizes):
            more = min(turn, size - shares[i], left)
            shares[i] += more
            left -= more
    return [w for own, share in zip(files, shares, strict=True) for w in _first(own, share)]


def _first(windows: Iterable[Window], tokens: int | None) -> Iterator[Window]:
    for window in windows:
        if tokens is not None and tokens <= len(window.ids):
            if tokens:
                yield replace(window, ids=window.ids[:tokens])
            return
        yield window
        tokens = tokens and tokens - len(window.ids)


def _windows(
    model: Model, path: Path, name: str, length: int, system: str | None
) -> Iterator[Window]:
    tokenizer, prefix = model.checkpoint.tokenizer(), model.prefix_id
    documents: Iterable[Iterable[int]]
    if path.suffix.lower() in RECORD_SUFFIXES:
        records = (_with_system(record, system) for record in read_documents([path]))
        documents = (rendering.whole_ids(record, tokenizer) for record in records)
    else:
        documents = [encode_stream(read_text(path), tokenizer)]
    for document in map(iter, documents):
        for first in document:  # of each window
            start = (prefix,) if first == prefix else model.text_start
            tokens = itertools.chain([first], document)
            rest = itertools.dropwhile(start.__contains__, tokens)  # never twice
            if ids := array("i", itertools.islice(rest, length)):
                yield Window(name, ids, start)


def _with_system(document: Document, system: str | None) -> Document:
    """As in the runner, a chat that starts with a system prompt of its own keeps that one."""
    if system is None or isinstance(document, str):
        return document
    at = int(document[0]["role"] == "tools")
    if any(turn["role"] == "system" for turn in document[: at + 1]):
        return document
    return (*document[:at], Message(role="system", content=system), *document[at:])


def encode_stream(pieces: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[int]:
    """The ids of the joined pieces. Each is encoded with some text of both its neighbours."""

    def starting_within(text: str, start: int, stop: int) -> Iterator[int]:
        encoded = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return (token for token, (at, _) in pairs if start <= at < stop)

    text, done = "", 0
    for piece in pieces:
        text += piece
        if len(text) > 3 * _OVERLAP:
            yield from starting_within(text, done, len(text) - _OVERLAP)
            text, done = text[-2 * _OVERLAP :], _OVERLAP
    yield from starting_within(text, done, len(text) + 1)
