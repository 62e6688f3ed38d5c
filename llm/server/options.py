"""Where the server listens, and whom it lets in."""

from collections.abc import Sequence
from dataclasses import dataclass

from llm.errors import UserError

KEY_VARIABLE = "LLM_API_KEY"


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    key: str | None
    names: Sequence[str]  # of this computer, besides localhost and `host`
    queue: int

    def __post_init__(self) -> None:
        # An unset variable in a script would otherwise open the server to all.
        if self.key is not None and not self.key.strip():
            raise UserError("the API key is empty", f"set --api-key or {KEY_VARIABLE}, or neither")
        if not self.host:
            raise UserError("--host is empty", "give an address, such as 127.0.0.1")
