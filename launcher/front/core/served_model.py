"""The model and its adapters as clients know them: their names, tokens, templates and defaults."""

from pathlib import Path
from typing import NamedTuple

from loguru import logger
from pydantic import BaseModel, Field, ValidationError

from launcher.chat.model import ChatModel
from launcher.chat.templates import ChatTemplates
from launcher.front.core.errors import invalid
from launcher.http_config import HttpConfig
from shard.system.files import read_optional_json
from shard.text import Vocabulary
from shard.types import PLACEHOLDER_MODELS, SetupError, ShardStats

_BASE = ""  # no adapter has this name


class _GenerationConfig(BaseModel):
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0, allow_inf_nan=False)


def _read_defaults(path: Path) -> dict[str, float]:
    try:
        defaults = _GenerationConfig.model_validate(read_optional_json(path)).model_dump(exclude_none=True)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"`{fault['loc'][0]}` in the model's {path.name} cannot be used: {fault['msg']}"
        raise SetupError(cause, "correct it, or leave out --generation-defaults.") from None
    if not defaults.pop("do_sample", True):
        defaults["temperature"] = 0
    if not defaults:
        logger.warning(
            f"--generation-defaults changes nothing: the model has no sampling settings in {path.name}"
        )
    return defaults


class Texts(NamedTuple):
    """How the model, or an adapter that was saved with files of its own, reads and writes."""

    vocabulary: Vocabulary
    chat: ChatModel
    defaults: dict[str, float]


class ServedModel:
    def __init__(self, config: HttpConfig, stats: ShardStats) -> None:
        self.names = list(dict.fromkeys(config.served_model_name)) or [config.model_id]
        self.adapters = stats.adapters
        self.has_prompt_logprobs = stats.prompt_logprobs
        self._own_names = {*self.names, config.model_id}
        folders = {_BASE: config.tokenizer_dir, **dict(config.adapter_tokenizers)}
        self._texts = {
            name: Texts(
                vocabulary,
                ChatModel(
                    ChatTemplates.load(Path(folders[name])),
                    vocabulary,
                    config.tool_call_format,
                    config.reasoning,
                ),
                _read_defaults(Path(folders[name]) / "generation_config.json")
                if config.generation_defaults
                else {},
            )
            for name, vocabulary in Vocabulary.load_each(folders.items()).items()
        }

    def texts(self, adapter: str | None = None) -> Texts:
        return self._texts.get(adapter or _BASE, self._texts[_BASE])

    def answering(self, asked: str | None) -> str:
        """The name for a reply: the one that was asked for, but only if that is who answers."""
        return asked if asked and (asked in self._own_names or asked in self.adapters) else self.names[0]

    def knows(self, name: str) -> bool:
        return name in self._own_names or name in PLACEHOLDER_MODELS or name in self.adapters

    def adapter(self, name: str | None) -> str | None:
        """The adapter that a name picks. While there are none, any name means the model."""
        if name in self.adapters:
            return name
        if name and self.adapters and not self.knows(name):
            choices = ", ".join(f"`{each}`" for each in [*self.names, *self.adapters])
            raise invalid(f"the model or adapter `{name}` is not served: choose one of {choices}")
        return None
