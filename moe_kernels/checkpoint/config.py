"""Typed access to a JSON configuration, with errors that name the file and the key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .files import CheckpointError, read_json, warn

MAX_BYTES = 16 << 20
_REQUIRED: Any = object()
_KINDS = {int: "an integer", float: "a number", bool: "true or false", str: "a string", list: "a list"}


@dataclass(frozen=True)
class Config:
    path: Path
    values: dict[str, Any]
    asked: set[str] = field(default_factory=set)  # the keys that were read
    defaults: Mapping[str, Any] = field(default_factory=dict)  # which come before a caller's own

    @classmethod
    def read(cls, path: Path) -> "Config":
        return cls(path, read_json(path, MAX_BYTES))

    def error(self, cause: object) -> CheckpointError:
        return CheckpointError(f"{self.path}: {cause}")

    def warn(self, cause: object) -> None:
        warn(f"{self.path}: {cause}")

    def __contains__(self, key: str) -> bool:
        """A null counts as absent."""
        return self.values.get(key) is not None

    def spelling(self, keys: Sequence[str]) -> str:
        """Of keys that mean the same, the first that is set, or else has a default."""
        known = [key for key in keys if key in self] or [key for key in keys if key in self.defaults]
        return known[0] if known else " or ".join(keys)

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        self.asked.add(key)
        if key not in self:
            if (default := self.defaults.get(key, default)) is _REQUIRED:
                raise self.error(f"{key} is missing")
            return default
        value: Any = self.values[key]
        if kind in (int, float) and type(value) in (int, float) and abs(value) < 2**53:
            value = kind(value) if kind is float or value == math.floor(value) else value
        if (kind is float and isinstance(value, float) and not math.isfinite(value)) or type(
            value
        ) is not kind:
            raise self.error(f"{key}: expected {_KINDS.get(kind, 'an object')}, got {value!r:.80}")
        return value

    def count(self, key: str, default: int = _REQUIRED, *, least: int = 1, most: int = 1 << 20) -> int:
        if not least <= (value := self.get(key, int, default)) <= most:
            raise self.error(f"{key}: expected an integer from {least} to {most}, got {value}")
        return value

    def names(self, key: str) -> list[str]:
        """A list of strings, or a single one. Empty if absent."""
        value = self.values.get(key) or []
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise self.error(f"{key}: expected a list of names, got {value!r:.80}")
        return names

    def section(self, key: str) -> "Config":
        """Empty if absent."""
        return Config(self.path, self.get(key, dict, {}))
