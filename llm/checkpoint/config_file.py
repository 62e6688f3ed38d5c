"""Reading a configuration file so that no key in it goes unnoticed."""

import json
from collections.abc import Mapping
from typing import Any

from llm.base.console import warn
from llm.errors import UserError

UNSUPPORTED = "docs/models.md lists what is supported"
PREQUANTIZED = "use the model's float weights (fp32, fp16 or bf16): export does its own quantizing"


class ConfigFile:
    """Checked access to a JSON object, which remembers what was asked for. A null is absent."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, Mapping):
            raise UserError(f"{where} is not a JSON object", "correct the file")
        self.where = where
        self._values = {key: value for key, value in values.items() if value is not None}
        self._keys = frozenset(values)
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        """True for a null too, for the few keys whose null differs from their default."""
        return key in self._keys

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 2**53:
            raise self.invalid(key, "a positive whole number below 2^53")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.invalid(key, "a positive number below 1e30")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        """A list, for which a single value may stand."""
        value = self.get(key, [])
        return list(value) if isinstance(value, list) else [value]

    def rope(self, default: Mapping[str, Any] | None = None) -> "ConfigFile":
        """The object of Hugging Face's config.json that describes RoPE."""
        old, new = self.get("rope_scaling"), self.get("rope_parameters")
        key = "rope_scaling" if old else "rope_parameters"  # transformers prefers the old key too
        return ConfigFile(old or new or default or {}, f"{key} in {self.where}")

    def only(self, key: str, allowed: tuple[Any, ...], what: str, fix: str = UNSUPPORTED) -> None:
        """Refuses `what`, unless the key is absent or has an allowed value."""
        value = self.get(key)
        if value is not None and value not in allowed:
            raise self.refusal(key, what, fix)

    def refusal(self, key: str, what: str, fix: str = UNSUPPORTED) -> UserError:
        return UserError(f"{what} is not supported: {self.where} has {self._show(key)}", fix)

    def unread(self, harmless: frozenset[str] = frozenset()) -> list[str]:
        return sorted(self._values.keys() - self._read - harmless)

    def warn_of_unread(self, harmless: frozenset[str]) -> None:
        if unknown := self.unread(harmless):
            warn(f"{self.where} has unknown keys, which have no effect here: {', '.join(unknown)}")

    def refuse_unread(self, harmless: frozenset[str] = frozenset(), fix: str = UNSUPPORTED) -> None:
        """Refuses any further setting that is switched on."""
        for key in self.unread(harmless):
            if self._values[key]:
                raise self.refusal(key, f"the setting {key}", fix)

    def invalid(self, key: str, expected: str) -> UserError:
        return UserError(f"{self.where} has {self._show(key)}", f"set {key} to {expected}")

    def _show(self, key: str) -> str:
        if key not in self._values:
            return f"no {key}"
        text = json.dumps(self._values[key], default=str)
        return f"{key} = {text if len(text) <= 120 else text[:120] + '…'}"
