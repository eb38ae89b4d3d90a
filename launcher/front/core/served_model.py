"""The names by which clients know the model and its adapters."""

from launcher.front.core.errors import invalid
from launcher.http_config import HttpConfig
from shard.types import ShardStats


class ServedModel:
    def __init__(self, config: HttpConfig, stats: ShardStats) -> None:
        self.names = list(dict.fromkeys(config.served_model_name)) or [config.model_id]
        self.adapters = stats.adapters
        self.has_prompt_logprobs = stats.prompt_logprobs
        self._base_names = {*self.names, config.model_id, "tgi"}

    def knows(self, name: str) -> bool:
        return name in self._base_names or name in self.adapters

    def adapter(self, name: str | None) -> str | None:
        """The adapter that a name picks. While there are none, any name means the model."""
        if name in self.adapters:
            return name
        if name and self.adapters and name not in self._base_names:
            choices = ", ".join(f"`{each}`" for each in [*self.names, *self.adapters])
            raise invalid(f"the model or adapter `{name}` is not served: choose one of {choices}")
        return None
