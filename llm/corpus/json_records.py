"""The records of a JSON or JSON Lines file, one at a time and each with its line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import json_stream

from llm.base.limits import TOO_DEEP, too_deep
from llm.corpus.messages import is_message
from llm.corpus.reading import MAX_UNBROKEN
from llm.errors import UserError


def json_records(pieces: Iterator[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value. An array gives its elements, unless they are the messages of a chat."""
    line, start, size = 1, 0, 0  # `start` and `size` are those of the record that is being read
    unread: BaseException | None = None  # the parser would turn it into an OSError, Ctrl-C too

    def lines() -> Iterator[str]:
        nonlocal line, size, unread
        try:
            for text in (text for piece in pieces for text in re.findall(".*\n|.+", piece)):
                if (size := size + len(text)) > MAX_UNBROKEN:
                    raise UserError(
                        f"{path}, line {start or line}: the record has over {MAX_UNBROKEN:,} "
                        "characters",
                        "save it as plain text, as JSON Lines, or as one array of shorter records",
                    )
                yield text
                line += text.endswith("\n")
        except (UserError, KeyboardInterrupt) as error:
            unread = error
            raise

    def whole(value: Any) -> tuple[int, Any]:
        nonlocal start, size
        start = line
        if too_deep(record := json_stream.to_standard_types(value)):
            raise ValueError(TOO_DEEP)
        placed, start, size = (start, record), 0, 0
        return placed

    try:
        for value in json_stream.load_many(lines()):
            is_array = isinstance(value, json_stream.base.StreamingJSONList)
            records = map(whole, value if is_array else [value])
            for at, first in records:
                is_chat = is_array and is_message(first)
                yield at, [first, *(turn for _, turn in records)] if is_chat else first
                yield from records
    except (ValueError, OSError) as error:
        why = f"{error}, on line {line}"
        cause = f"{path}, line {start or line}: the record is not valid JSON ({why})"
        raise unread or UserError(cause, "correct or remove that record") from None
