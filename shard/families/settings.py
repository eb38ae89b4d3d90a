"""Typed reading of a text model's config, with its family's defaults filled in."""

import json
import math
from collections.abc import Mapping
from typing import Any

from shard.types import SetupError

Config = dict[str, Any]
SAVED_CONFIG = "use the config.json that was saved with these weights."


class Settings:
    """A malformed value raises at once. A sound one that we do not implement is noted in `unimplemented`."""

    def __init__(self, config: Config, defaults: Mapping[str, object]) -> None:
        self._values = {**defaults, **config}
        self._defaults = defaults
        self.unimplemented: list[str] = []

    def get(self, key: str) -> Any:
        """The value as it was written. Null stays None, since for some keys it means "off"."""
        return self._values.get(key)

    def count(self, key: str, otherwise: int | None = None, most: int = 2**31) -> int:
        value = self.get(key)
        if value is None:
            value = otherwise or self._defaults.get(key)
        if type(value) is not int or not 0 < value <= most:
            raise self.malformed(key, f"a whole number from 1 to {most}")
        return value

    def optional_count(self, key: str) -> int | None:
        return None if self.get(key) is None else self.count(key)

    def number(self, key: str) -> float:
        value = self._defaults.get(key) if self.get(key) is None else self.get(key)
        if not is_positive(value):
            raise self.malformed(key, "a number above 0")
        return float(value)  # type: ignore[arg-type]

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def switch(self, key: str) -> bool:
        if self.get(key) not in (None, True, False):
            raise self.malformed(key, "true or false")
        return bool(self.get(key))

    def section(self, key: str) -> Config:
        if not isinstance(self.get(key) or {}, dict):
            raise self.malformed(key, "an object")
        return dict(self.get(key) or {})

    @property
    def num_layers(self) -> int:
        return self.count("num_hidden_layers", most=1024)

    def by_layer(self, key: str) -> list[Any] | None:
        values = self.get(key)
        if values is not None and not (isinstance(values, list) and len(values) >= self.num_layers):
            raise self.malformed(key, f"a list with an entry for each of the {self.num_layers} layers")
        return values and values[: self.num_layers]

    def refuse(self, key: str, value: object) -> None:
        self.unimplemented.append(f"{key} = {_shown(value)}")

    def malformed(self, key: str, expected: str) -> SetupError:
        return SetupError(
            f"In config.json, {key} is {_shown(self.get(key))}, and must be {expected}",
            f"correct it, or {SAVED_CONFIG}",
        )


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _shown(value: object) -> str:
    return json.dumps(value, default=str)[:80]
