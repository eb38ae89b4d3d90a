"""The model and its adapters as clients know them: their names, tokens, templates and defaults."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from loguru import logger
from pydantic import BaseModel, Field, ValidationError

from launcher.adapters.store import Version
from launcher.chat.model import ChatModel
from launcher.chat.templates import ChatTemplates
from launcher.front.core.errors import ApiError, invalid
from launcher.front.core.model_names import ModelNames
from launcher.http_config import HttpConfig
from shard.system.files import read_optional_json
from shard.text import Vocabulary
from shard.types import AdapterFiles, SetupError, ShardStats

ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"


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


@dataclass(eq=False)
class Adapter:
    version: Version
    texts: Texts
    users: int = 0  # the requests that began with it


@dataclass
class _View:
    """A request's adapters. A name keeps the meaning that it had when the request first used it."""

    header: str  # the adapter that SageMaker's header names
    adapters: dict[str, Adapter] = field(default_factory=dict)
    is_open: bool = True


_view: ContextVar[_View | None] = ContextVar("adapters", default=None)


class ServedModel:
    """Its `adapters` may change, so ask about a request's only on the event loop, within `for_request`."""

    def __init__(self, config: HttpConfig, stats: ShardStats) -> None:
        self._config, self._base_names = config, ModelNames(config)
        self.names, self.means_base = self._base_names.names, self._base_names.knows
        self.has_prompt_logprobs = stats.prompt_logprobs
        self._base = self._texts_in(config.tokenizer_dir, [])
        self._paused: dict[str, asyncio.Event] = {}
        self.adapters: dict[str, Adapter] = {}
        folders = dict(config.adapter_tokenizers)
        for name in () if config.adapter_store else stats.adapters:  # or else the store has them
            self.adapters[name] = self.open(Version(name, AdapterFiles(name, "", folders.get(name, ""))))

    @property
    def takes_adapters(self) -> bool:
        """If not, any name means the model."""
        return bool(self.adapters or self._config.adapter_store)

    def open(self, version: Version) -> Adapter:
        """It reads files, and serves nothing yet."""
        folder, others = version.files.tokenizer_dir, [each.texts for each in self.adapters.values()]
        return Adapter(version, self._texts_in(folder, [self._base, *others]) if folder else self._base)

    @contextmanager
    def for_request(self, header: str) -> Iterator[None]:
        token = _view.set(view := _View(header))
        try:
            yield
        finally:
            _view.reset(token)
            view.is_open = False  # for its tasks, which may take a moment longer to be cancelled
            for adapter in view.adapters.values():
                adapter.users -= 1

    @contextmanager
    def pausing(self, name: str) -> Iterator[None]:
        """Requests that are new to the name wait in `begin` until the block ends."""
        self._paused[name] = asyncio.Event()
        try:
            yield
        finally:
            self._paused.pop(name).set()

    async def begin(self, body: object) -> None:
        """Gives the request the adapters that its body or its header names, as they are now."""
        if not (view := _view.get()):
            return
        fields = body if isinstance(body, dict) else {}
        parameters = fields.get("parameters")
        adapter_id = parameters.get("adapter_id") if isinstance(parameters, dict) else None
        for name in (view.header, fields.get("model"), adapter_id):
            if isinstance(name, str):
                while name in self._paused and name not in view.adapters:
                    await self._paused[name].wait()
                self._find(name)
        self.adapter(None)  # refuses a header before any stream has begun

    def texts(self, adapter: str | None = None) -> Texts:
        found = self._find(adapter)
        return found.texts if found else self._base

    def shards_name(self, adapter: str | None) -> str | None:
        """The `adapter_id` of the version that the request began with."""
        found = self._find(adapter)
        return found.version.files.name if found else None

    def answering(self, asked: str | None) -> str:
        asked = _header() or asked
        return asked if asked and self._find(asked) else self._base_names.answering(asked)

    def knows(self, name: str) -> bool:
        return self.means_base(name) or self._find(name) is not None

    def adapter(self, name: str | None) -> str | None:
        """The adapter that a name picks, or else the header, which is all that SageMaker's users send."""
        if header := _header():
            if name != header and self._find(name):
                raise invalid(f"{ADAPTER_HEADER} names `{header}`, and the body `{name}`: give only one")
            name = header
        if self._find(name):
            return name
        if name and (header or self.takes_adapters) and not self.means_base(name):
            raise self.not_served(name)
        return None

    def not_served(self, name: str) -> ApiError:
        choices = ", ".join(f"`{each}`" for each in [*self.names, *self.adapters])
        return invalid(f"the model or adapter `{name}` is not served: choose one of {choices}")

    def _find(self, name: str | None) -> Adapter | None:
        if not name or not (view := _view.get()):
            return self.adapters.get(name or "")
        if view.is_open and name not in view.adapters and (adapter := self.adapters.get(name)):
            view.adapters[name] = adapter
            adapter.users += 1
        return view.adapters.get(name)

    def _texts_in(self, folder: str, others: list[Texts]) -> Texts:
        config, vocabulary = self._config, Vocabulary.load(folder, [each.vocabulary for each in others])
        templates = ChatTemplates.load(Path(folder))
        return Texts(
            vocabulary,
            ChatModel(templates, vocabulary, config.tool_call_format, config.reasoning),
            _read_defaults(Path(folder) / "generation_config.json") if config.generation_defaults else {},
        )


def _header() -> str:
    return view.header if (view := _view.get()) else ""
