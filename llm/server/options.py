"""Where the server listens, whom it lets in, and its limits."""

import re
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
    origins: Sequence[str] = ()  # of the web pages that may call it
    buffer_bytes: int = 128 << 20  # of unfinished uploads and unread replies, for all clients
    idle_connections: int = 512  # half of the usual limit on open files
    heartbeat_ms: int = 1000  # of the runner

    def __post_init__(self) -> None:
        # An unset variable in a script would otherwise open the server to all.
        if self.key is not None and not self.key.strip():
            raise UserError("the API key is empty", f"set --api-key or {KEY_VARIABLE}, or neither")
        if not self.host:
            raise UserError("--host is empty", "give an address, such as 127.0.0.1")
        # Neither "*" nor "null" passes, since each would let any page in.
        for origin in self.origins:
            if not re.fullmatch(r"[a-z][a-z\d+.-]*://[^\s/*?#]+", origin):
                raise UserError(
                    f"--allow-origin {origin} is not an origin",
                    "give a scheme, a host and any port, such as http://localhost:5173",
                )
