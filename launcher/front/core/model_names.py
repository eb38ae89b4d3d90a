"""The names by which clients know the model."""

from collections.abc import Collection

from launcher.http_config import HttpConfig
from shard.types import PLACEHOLDER_MODELS


class ModelNames:
    adapters: Collection[str] = ()

    def __init__(self, config: HttpConfig) -> None:
        self.names = list(dict.fromkeys(config.served_model_name)) or [config.model_id]
        self._own_names = {*self.names, config.model_id}

    def answering(self, asked: str | None) -> str:
        """The name for a reply: the one that was asked for, but only if that is who answers."""
        return asked if asked and (asked in self._own_names or asked in self.adapters) else self.names[0]

    def knows(self, name: str) -> bool:
        return name in self._own_names or name in PLACEHOLDER_MODELS or name in self.adapters
