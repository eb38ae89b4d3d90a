"""The manifest of an artifact. It is a stored format: docs/export.md has the rules for changing it."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar

from annotated_types import Interval

from shard import __version__
from shard.artifact.stored import Content, Migrations, migrated
from shard.config import GRAPH_SETTINGS, DType, NeuronEngine, ShardConfig
from shard.system.files import is_inside, read_json, sha256, write_json
from shard.types import SetupError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MANIFEST = "neuron-shard.json"
FORMAT = "neuron-shard-artifact"
VERSION = 2  # the newest that this release reads

_SINCE_VERSION_2: Content = {"neuron_engine": "library", "settings": {}, "parameters": {}}
_RESTORE = "restore the manifest that export wrote, or export again."

Count = Annotated[int, Interval(gt=0, lt=2**31)]
T = TypeVar("T")


def _from_version_1(content: Content) -> Content:
    graphs = content.get("graphs")
    return content | {"graphs": graphs | _SINCE_VERSION_2} if isinstance(graphs, dict) else content


_MIGRATIONS: Migrations = {1: _from_version_1}


@dataclass(frozen=True)
class Graphs:
    """Everything besides config.json that decides which NEFFs a model needs."""

    max_batch_size: Count
    max_input_tokens: Count
    max_total_tokens: Count
    prompt_buckets: list[Count]
    decode_buckets: list[Count]
    dtype: DType
    num_cores: Count
    quantize: Literal["int8"] | None
    enable_prefill_logprobs: bool
    emulated: bool
    compiler_flags: str
    packages: dict[str, str]
    neuron_engine: NeuronEngine = "library"
    # The graph settings that have no field above. Defaults are left out, so a new one changes no artifact.
    settings: dict[str, int | bool] = field(default_factory=dict)
    parameters: dict[str, int] = field(default_factory=dict)  # the engine's own

    @classmethod
    def of(cls, config: ShardConfig, **rest: Any) -> "Graphs":
        values = {name: getattr(config, name) for name in GRAPH_SETTINGS}
        own = {each.name: values.pop(each.name) for each in fields(cls) if each.name in values}
        settings = {
            name: value
            for name, value in values.items()
            if config.engine in GRAPH_SETTINGS[name].engines and value != GRAPH_SETTINGS[name].default
        }
        return cls(**own, emulated=config.emulate, settings=settings, **rest)

    def setting(self, name: str) -> Any:
        """The value that a graph setting was exported with, or None where none is recorded."""
        return getattr(self, name, self.settings.get(name))

    @property
    def version(self) -> int:
        """The oldest that can hold these, so that as many releases as possible open the artifact."""
        return 1 if self.neuron_engine == "library" and not self.settings and not self.parameters else 2

    def stored(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if self.version > 1 or k not in _SINCE_VERSION_2}


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        return cls(path.stat().st_size, sha256(path))


@dataclass(frozen=True)
class _Heading:
    format: Literal["neuron-shard-artifact"]
    version: Count
    created_by: str


@dataclass(frozen=True)
class Manifest:
    model_id: str
    model_sha: str | None
    graphs: Graphs
    files: dict[str, FileRecord]
    created_by: str = __version__
    merged_into: str | None = None  # the base model, where `model_id` is an adapter

    def write(self, path: Path) -> None:
        heading = {"format": FORMAT, "version": self.graphs.version}
        content = {**heading, **asdict(self), "graphs": self.graphs.stored()}
        if self.merged_into is None:
            del content["merged_into"]
        write_json(path, content)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        content = read_json(path)
        heading = _validated(_Heading, content, path)
        if heading.version > VERSION:
            raise SetupError(
                f"{path} has version {heading.version}, written by neuron-shard {heading.created_by}, "
                f"and neuron-shard {__version__} reads up to version {VERSION}",
                "upgrade neuron-shard, or export the model again with this release.",
            )
        content = migrated(content, heading.version, VERSION, _MIGRATIONS)
        if isinstance(graphs := content.get("graphs"), dict):
            for name in _SINCE_VERSION_2:
                if name not in graphs:
                    raise SetupError(
                        f"In {path}, graphs.{name} is missing, which version 2 must have", _RESTORE
                    )
        manifest = _validated(cls, content, path)
        if outside := [name for name in manifest.files if not is_inside(name)]:
            raise SetupError(
                f"In {path}, the file {outside[0]!r} is not a path inside the artifact", _RESTORE
            )
        return manifest


@functools.cache
def _adapter(record: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # it is slow to import, and most models have no manifest

    return TypeAdapter(record)


def _validated(record: Callable[..., T], content: dict[str, Any], path: Path) -> T:
    from pydantic import ValidationError

    try:
        return _adapter(record).validate_json(json.dumps(content), strict=True)
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply", _RESTORE) from None
    except ValidationError as error:
        fault = error.errors()[0]
    if fault["type"] == "json_invalid":
        raise SetupError(f"{path} is not a manifest: {fault['msg']}", _RESTORE)
    names, value = [], content
    for name in fault["loc"]:  # down to the field, and not into a list or the members of a union
        if isinstance(value, dict) and isinstance(name, str):
            names.append(name)
            value = value.get(name, {})
    if fault["type"] == "missing":
        raise SetupError(f"In {path}, {'.'.join(names)} is missing", _RESTORE)
    wanted = fault["msg"].replace("Input should", "it must")
    raise SetupError(f"In {path}, {'.'.join(names)} is {json.dumps(value)[:80]}; {wanted}", _RESTORE)


class Difference(NamedTuple):
    field: str
    left: object
    right: object

    def describe(self, left_is: str, right_is: str) -> str:
        return f"{self.field} is {_show(self.left)} {left_is} and {_show(self.right)} {right_is}"


def differences(left: Graphs | Manifest, right: Graphs | Manifest) -> list[Difference]:
    return list(_compare(asdict(left), asdict(right), ""))


def _compare(left: Mapping[str, object], right: Mapping[str, object], prefix: str) -> Iterator[Difference]:
    for key in {**left, **right}:
        ours, theirs = left.get(key), right.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _compare(ours, theirs, f"{prefix}{key}.")
        elif ours != theirs:
            yield Difference(prefix + key, ours, theirs)


def _show(value: object) -> str:
    if value is None or value == "":
        return "unset"
    if isinstance(value, dict):
        return "listed"
    return value if isinstance(value, str) else json.dumps(value)
