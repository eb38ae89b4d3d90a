"""Typed reading of a text model's config, with its family's defaults filled in."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shard.types import SetupError

Config = dict[str, Any]
T = TypeVar("T")
SAVED_CONFIG = "use the config.json that was saved with these weights."
_LEAST, _MOST = 1e-30, 1e30  # of a number, so that nothing that is computed from a few overflows


class Settings:
    """A malformed value raises at once. A sound one that we do not implement is noted in `unimplemented`."""

    def __init__(self, config: Config, defaults: Mapping[str, object]) -> None:
        self._values = {**defaults, **config}
        self._given, self._defaults = config, defaults
        self.unimplemented: list[str] = []

    def get(self, key: str) -> Any:
        """The value as it was written. Null stays None, since for some keys it means "off"."""
        return self._values.get(key)

    def first_given(self, *keys: str) -> str:
        """Of several keys for one setting. The last has the default."""
        return next((key for key in keys if self._given.get(key) is not None), keys[-1])

    def count(self, key: str, otherwise: int | None = None, most: int = 2**31) -> int:
        value = self.get(key)
        if value is None:
            value = otherwise or self._defaults.get(key)
        if type(value) is not int or not 0 < value <= most:
            raise self.malformed(key, f"a whole number from 1 to {most}")
        return value

    def optional_count(self, key: str) -> int | None:
        return None if self.get(key) is None else self.count(key)

    def optional_size(self, key: str, most: int = 2**31) -> int:
        """Null and 0 both mean none."""
        return 0 if self.get(key) in (None, 0) else self.count(key, most=most)

    def divisor(self, key: str, whole: int) -> int:
        """A count that must divide another."""
        if whole % (value := self.count(key)):
            raise self.malformed(key, f"a divisor of {whole}")
        return value

    def number(self, key: str) -> float:
        value = self._defaults.get(key) if self.get(key) is None else self.get(key)
        if not is_positive(value):
            raise self.malformed(key, f"a number above 0, from {_LEAST} to {_MOST}")
        return float(value)  # type: ignore[arg-type]

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def number_or_zero(self, key: str) -> float:
        value = self._defaults.get(key) if self.get(key) is None else self.get(key)
        return 0.0 if value in (None, 0) else self.number(key)

    def limits(self, key: str) -> tuple[float | None, float | None]:
        """Of a number that is never negative. None is no limit."""
        pair = self.get(key) or [0, math.inf]
        if isinstance(pair, list | tuple) and len(pair) == 2:
            least, most = pair
            is_open = most in (math.inf, {"__float__": "Infinity"})  # as transformers 4 and 5 write it
            if (least == 0 or is_positive(least)) and (is_open or (is_positive(most) and most >= least)):
                return float(least) or None, None if is_open else float(most)
        raise self.malformed(key, "a least and a greatest number")

    def switch(self, key: str) -> bool:
        if self.get(key) not in (None, True, False):
            raise self.malformed(key, "true or false")
        return bool(self.get(key))

    def section(self, key: str) -> Config:
        value = self._defaults.get(key) if self.get(key) is None else self.get(key)
        if not isinstance(value := value or {}, dict):
            raise self.malformed(key, "an object")
        return dict(value)

    @property
    def num_layers(self) -> int:
        return self.count("num_hidden_layers", most=1024)

    def by_layer(self, key: str) -> list[Any] | None:
        values = self.get(key)
        if values is not None and not (isinstance(values, list) and len(values) >= self.num_layers):
            raise self.malformed(key, f"a list with an entry for each of the {self.num_layers} layers")
        return values and values[: self.num_layers]

    def switches(self, key: str) -> list[bool] | None:
        """For each layer. An empty list counts as none."""
        values = self.by_layer(key) if self.get(key) != [] else None
        if values and any(value not in (0, 1) for value in values):
            raise self.malformed(key, "a list of 0 and 1")
        return values and [bool(value) for value in values]

    def chosen(self, key: str, choices: Mapping[str, T], otherwise: Callable[[int], T]) -> list[T]:
        """For each layer, by a list of their kinds. Where the config lacks it, by the layer's number."""
        if (kinds := self.by_layer(key)) is None:
            return list(map(otherwise, range(self.num_layers)))
        if unknown := [kind for kind in kinds if str(kind) not in choices]:
            self.refuse(key, unknown[0])
        return [choices.get(str(kind), next(iter(choices.values()))) for kind in kinds]

    def layer_numbers(self, key: str) -> frozenset[int] | None:
        if (numbers := self.get(key)) is None:
            return None
        if not isinstance(numbers, list) or any(type(number) is not int for number in numbers):
            raise self.malformed(key, "a list of layers' numbers")
        return frozenset(numbers)

    def require(self, key: str, *served: object) -> None:
        """If the key is given at all."""
        if self.get(key) not in (None, *served):
            self.refuse(key, self.get(key))

    def refuse(self, key: str, value: object) -> None:
        self.unimplemented.append(f"{key} = {_shown(value)}")

    def malformed(self, key: str, expected: str) -> SetupError:
        return SetupError(
            f"In config.json, {key} is {_shown(self.get(key))}, and must be {expected}",
            f"correct it, or {SAVED_CONFIG}",
        )


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and _LEAST <= value <= _MOST


def _shown(value: object) -> str:
    return json.dumps(value, default=str)[:80]
