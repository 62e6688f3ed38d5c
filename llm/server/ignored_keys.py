"""Tells whoever runs the server which keys of its clients' requests have no effect."""

from typing import Any

from llm.base import console

_LIMIT = 256  # the runner bounds the length of each


class IgnoredKeys:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log(self, reply: dict[str, Any]) -> None:
        """Logs those that no earlier reply listed."""
        for key in reply.get("runner", {}).get("ignored_keys", ()):
            if key in self._logged or len(self._logged) == _LIMIT:
                continue
            self._logged.add(key)
            console.say(f"note: the request key {key!r} has no effect")
            if len(self._logged) == _LIMIT:
                console.say("note: further such keys are listed only in the replies")
