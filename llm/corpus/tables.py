"""The rows of CSV, TSV and Parquet files as records, each with its number."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm.corpus.csv_header import Header, dialect, split
from llm.corpus.reading import MAX_UNBROKEN
from llm.errors import UserError

_QUOTING = 'put a cell that holds a separator, a quote or a line break in "", and double its quotes'


def csv_rows(pieces: Iterator[str], path: Path, header: Header) -> Iterator[tuple[int, Any]]:
    """An empty cell is `None`."""
    csv.field_size_limit(MAX_UNBROKEN)
    lines = itertools.islice(_lines(pieces), len(header.above), None)
    reader = csv.reader(lines, **dialect(header.separator), strict=True)
    first_line = line = len(header.above) + 1
    preamble = [split(text, header.separator) for text in header.above]
    names: list[str] = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not names:
                names = cells
                if twice := [n for n in names if n and names.count(n) > 1]:
                    raise UserError(f"{path} has two columns named {twice[0]}", "rename one")
            elif cells != names and cells not in preamble:  # files joined with `cat` repeat both
                if any(cells[len(names) :]):
                    raise csv.Error(f"the row has {len(row)} cells, and the header {len(names)}")
                keys = (name or f"column {i}" for i, name in enumerate(names, 1))
                pairs = zip(keys, itertools.chain(row, itertools.repeat("")), strict=False)
                yield line, {key: cell if cell.strip() else None for key, cell in pairs}
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}", _QUOTING) from None


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    started: list[str] = []
    for piece in itertools.chain(pieces, ["\n"]):
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*started, end, "\n"])
            started.clear()
        started.append(rest)


def parquet_rows(path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(
            f"cannot read {path} as Parquet: {error}",
            "check the path, and that the file is whole; in a clone, run git lfs pull",
        ) from None
