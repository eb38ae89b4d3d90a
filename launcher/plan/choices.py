"""Settings while they are being decided, each with where its value is from."""

from dataclasses import replace
from typing import Any

from shard.config import ShardConfig

LIMITS = ("max_batch_size", "max_input_tokens", "max_total_tokens")
POOL = "max_batch_total_tokens"


class Choices:
    """The first value offered for a field stands."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}

    def offer(self, name: str, value: object, origin: str) -> None:
        if value is not None and name not in self.values:
            self.overrule(name, value, origin)

    def overrule(self, name: str, value: object, origin: str) -> None:
        self.values[name], self.origins[name] = value, origin

    def withdraw(self, name: str) -> None:
        self.values.pop(name, None)
        self.origins.pop(name, None)

    def quote(self, name: str) -> str:
        return f"{name} is {self.values[name]} (from {self.origins[name]})"

    def applied_to(self, config: ShardConfig) -> ShardConfig:
        return replace(config, **self.values)
