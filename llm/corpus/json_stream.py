"""The values of a JSON or JSON Lines file, one at a time and each with its line."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llm.errors import UserError

MAX_RECORD_CHARS = 1 << 24
_GROUP = 1000  # elements
_NOT_SPACE = re.compile(r"\S")


def json_values(
    pieces: Iterator[str], path: Path, grouped: Callable[[Any], bool]
) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value with the line that it starts on.

    An array yields its elements instead, singly or, if `grouped` holds for the first, in lists.
    """
    stream = _Stream(pieces, path)
    while stream.peek():
        if not stream.take("["):
            yield stream.line, stream.value()
            continue
        elements = stream.elements()
        for first_line, first in elements:
            if grouped(first):
                more = itertools.islice(elements, _GROUP - 1)
                yield first_line, [first, *(value for _, value in more)]
            else:
                yield first_line, first
                yield from elements


class _Stream:
    """A window on the text, from which the standard library parses one value after another."""

    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self.line = 1
        self._pieces = pieces
        self._path = path
        self._text = ""
        self._at = 0
        self._parse = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._grow():
                return ""
        self._advance(found.start())
        return found.group()

    def take(self, char: str) -> bool:
        found = self.peek() == char
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._parse(self._text, self._at)
            except RecursionError:
                raise self._error("the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                # The window may have cut a sound record short; only more text can tell.
                line = self.line + self._text.count("\n", self._at, error.pos)
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                if line != self.line:
                    cause += f" on line {line}"
                if len(self._text) - self._at > MAX_RECORD_CHARS:
                    if "Unterminated" in cause or len(self._text) - error.pos < 16:
                        raise self._error(
                            f"the record has over {MAX_RECORD_CHARS:,} characters",
                            "save it as plain text, JSON Lines, or one array of shorter records",
                        ) from None
                elif self._grow():
                    continue
                raise self._error(f"the record is not valid JSON ({cause})") from None
            except ValueError as error:  # an integer of thousands of digits
                raise self._error(str(error)) from None
            self._advance(end)
            return value

    def elements(self) -> Iterator[tuple[int, Any]]:
        """The rest of an array whose bracket was taken."""
        opened = self.line
        while not self.take("]"):
            if not self.peek():
                raise self._error(f"the file ends inside the array that starts on line {opened}")
            yield self.line, self.value()
            if not self.take(",") and self.peek() not in ("]", ""):
                raise self._error("a ',' or ']' is missing before this")

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _grow(self) -> bool:
        """Drops what was parsed and doubles the rest, so that a long record takes linear time."""
        parts = [self._text[self._at :]]
        wanted = len(parts[0])
        for piece in self._pieces:
            parts.append(piece)
            wanted -= len(piece)
            if wanted < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _error(self, cause: str, fix: str = "correct or remove that record") -> UserError:
        return UserError(f"{self._path}, line {self.line}: {cause}", fix)
