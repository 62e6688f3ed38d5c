"""From files to a sample of documents, in bounded memory."""

import heapq
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from llm.base.console import warn
from llm.base.files import shipped
from llm.corpus import records, tables
from llm.corpus.csv_header import find_header
from llm.corpus.document import Document, Message, digest, plain
from llm.corpus.json_records import json_records
from llm.corpus.messages import RecordError, show
from llm.corpus.reading import read_text
from llm.errors import UserError

MAX_CHARS = 1_000_000
_PASSAGE_CHARS = 16_000  # a longer text is cut up, so that it can be sampled

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*_JSON_SUFFIXES, *_CSV_SUFFIXES, ".parquet")
_NAMED = 20  # fields in a warning
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")

# A document's rank in the sample, its place in the input, and itself.
_Ranked = tuple[int, tuple[int, int], Document]


def default_files() -> list[Path]:
    """The corpus that ships with the kit."""
    return _shipped("default")


def held_out_files() -> list[Path]:
    """Text that calibration never sees: a file for each kind, which its stem names."""
    return _shipped("held_out")


def _shipped(part: str) -> list[Path]:
    if files := sorted((shipped("calibration") / part).glob("[!.]*")):
        return files
    raise UserError(f"the kit's calibration/{part} folder is missing", "install qnn-llm again")


def read_documents(files: Sequence[Path], max_chars: int = MAX_CHARS) -> list[Document]:
    """The distinct documents of `files`, in order.

    Beyond about `max_chars` they are sampled: evenly along each file, and so that a huge file
    leaves a small one its share. The choice depends on content alone.
    """
    passage_chars = max(1, min(_PASSAGE_CHARS, max_chars // 16))

    def ranked() -> Iterator[_Ranked]:
        for number, path in enumerate(files):
            documents = enumerate(_documents(Path(path), passage_chars))
            sample = _lowest(((digest(plain(d)), (number, i), d) for i, d in documents), max_chars)
            if not sample:
                warn(f"{path} holds no text")
            # Ranking by the characters taken from the same file lets the files take turns.
            taken = 0
            for rank, place, document in sample:
                yield taken << 64 | rank, place, document
                taken += len(plain(document))

    chosen = sorted(_lowest(ranked(), max_chars), key=lambda item: item[1])
    if not chosen:
        raise UserError(
            f"there is no text in {', '.join(map(str, files)) or 'an empty list of files'}",
            "give files with a few thousand words like those that the model will meet",
        )
    return list({plain(document): document for _, _, document in chosen}.values())


def _lowest(items: Iterable[_Ranked], max_chars: int) -> list[_Ranked]:
    """The fewest items of lowest rank that reach `max_chars`, by rank. One item for each rank."""
    kept: dict[int, _Ranked] = {}
    heap: list[tuple[int, int]] = []  # (-rank, characters): the next to go is on top
    total = 0
    for item in items:
        rank, _, document = item
        if rank in kept or (total >= max_chars and rank > -heap[0][0]):
            continue
        kept[rank] = item
        size = len(plain(document))
        heapq.heappush(heap, (-rank, size))
        total += size
        while total - heap[0][1] >= max_chars:
            negated, size = heapq.heappop(heap)
            del kept[-negated]
            total -= size
    return [kept[rank] for rank in sorted(kept)]


def _documents(path: Path, passage_chars: int) -> Iterator[Document]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _from_records(tables.parquet_rows(path), path, "row", passage_chars)
    rest = read_text(path)
    head = next(rest, "")
    pieces = itertools.chain([head], rest)
    if head.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer", "fetch the file itself: git lfs pull")
    if suffix in _JSON_SUFFIXES or records.starts_with_one(head):
        return _from_records(json_records(pieces, path), path, "line", passage_chars)
    if suffix in _CSV_SUFFIXES and head.strip():
        if header := find_header(head):
            if header.titles:
                warn(
                    f"{path}: the columns are named in line {len(header.above) + 1}, so the text "
                    f"above it is left out: {show(header.titles)}"
                )
            rows = tables.csv_rows(pieces, path, header)
            return _from_records(rows, path, "line", passage_chars)
        warn(
            f"{path} is read as one plain text, since it starts with no header that names a "
            f"column such as {records.LAYOUTS}"
        )
    return _passages(pieces, passage_chars)


def _from_records(
    numbered: Iterable[tuple[int, Any]], path: Path, unit: str, passage_chars: int
) -> Iterator[Document]:
    left_out: set[str] = set()
    for number, record in numbered:
        try:
            documents = list(records.documents_in(record, left_out))
        except RecordError as error:
            fix = f"give each record {records.LAYOUTS}; docs/calibration.md has examples"
            raise UserError(f"{path}, {unit} {number}: {error}", fix) from None
        for document in documents:
            if isinstance(document, str):
                yield from _passages([_like_a_file(document)], passage_chars)
            elif chat := tuple(
                Message(role=turn["role"], content=content)
                for turn in document
                if (content := _tidy(_like_a_file(turn["content"])))
            ):
                yield chat
    if left_out:
        more = f" and {len(left_out) - _NAMED:,} more" if len(left_out) > _NAMED else ""
        warn(
            f"{path}: the text in {', '.join(sorted(left_out)[:_NAMED])}{more} is left out; "
            "docs/calibration.md lists the fields that are read"
        )


def _passages(pieces: Iterable[str], limit: int) -> Iterator[str]:
    """Cuts a text after paragraphs, else lines, else words, however it was split into pieces."""
    text = ""
    started = False
    for piece in pieces:
        text += piece
        if not started:
            text = _LEADING_BLANK_LINES.sub("", text)
            started = bool(text.strip())
        at, size = 0, len(text.rstrip())
        while size - at > limit:
            breaks = (text.rfind(mark, at + limit // 2, at + limit) for mark in ("\n\n", "\n", " "))
            end = next((found + 1 for found in breaks if found >= 0), at + limit)
            if passage := _tidy(text[at:end]):
                yield passage
            at = end
        text = text[at : size + limit]  # endless white space must not pile up
    if passage := _tidy(text):
        yield passage


def _like_a_file(text: str) -> str:
    """A JSON string as `read_text` would give it."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", _LEADING_BLANK_LINES.sub("", text.rstrip()))
