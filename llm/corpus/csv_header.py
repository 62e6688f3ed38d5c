"""Finds a CSV file's separator and its header, which may follow titles or Excel's `sep=` line."""

import csv
import re
from dataclasses import dataclass
from typing import Any

from llm.corpus.records import FIELDS

_SEPARATORS = "\x1f\t,;|"  # a single column gets the first, so the others are part of its text
_MAX_TITLES = 30  # lines with text
_SEP_LINE = re.compile(r'\s*"?sep=(\\t|[^"])"?[\s,;|]*', re.IGNORECASE)
_NAME = re.compile(r"[^\W\d][\w .-]*")
_VALUE = re.compile(r"[-+]?\d[\d.,:/ -]*|.*[.?!]")  # a number, a date or a sentence


@dataclass(frozen=True)
class Header:
    separator: str
    above: list[str]  # the lines before the header

    @property
    def titles(self) -> list[str]:
        return [
            line.strip(f"{_SEPARATORS} ")
            for line in self.above
            if any(split(line, self.separator)) and not _SEP_LINE.fullmatch(line)
        ]


def dialect(separator: str) -> dict[str, Any]:
    return {"delimiter": separator, "skipinitialspace": separator in ",;|"}  # as in: 1, "a, b"


def split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], **dialect(separator)))]


def find_header(head: str) -> Header | None:
    """The first line of `head` that names a known field, unless it is a title or a row of data."""
    lines, declared, titles = head.split("\n"), None, 0
    found: Header | None = None
    padded = in_table = False
    for number, line in enumerate(lines):
        if match := _SEP_LINE.fullmatch(line):
            declared = match[1].replace("\\t", "\t")
            continue
        separator = declared or max(_SEPARATORS, key=line.count)
        cells = split(line, separator)
        if not any(cells):
            in_table = False
            continue
        known = sum(cell.lower() in FIELDS for cell in cells)
        # After the first line, a single known name may be a value in a table with other columns.
        is_data = titles and (in_table or any(map(_VALUE.fullmatch, cells)))
        may_replace = not found or (padded and any(cells[1:]))
        if known > 1 or (known and may_replace and not is_data):
            found = Header(separator, lines[:number])
            if any(cells[1:]):
                break
            # A title can be such a name too. A spreadsheet pads it to the width of the table.
            padded = len(cells) > 1
        elif found and not padded:
            break
        else:
            in_table |= len(cells) > 1 and all(map(_NAME.fullmatch, line.split(separator)))
        if (titles := titles + 1) > _MAX_TITLES:
            break
    return found
