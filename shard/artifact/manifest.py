"""The manifest of an artifact. It is a stored format: docs/export.md has the rules for changing it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shard import __version__
from shard.config import DTYPE_BYTES, DType
from shard.files import is_inside, read_json, sha256, write_json
from shard.types import SetupError

MANIFEST = "neuron-shard.json"
FORMAT = "neuron-shard-artifact"
VERSION = 1


@dataclass(frozen=True)
class Graphs:
    """Everything besides config.json that decides which NEFFs a model needs."""

    max_batch_size: int
    max_input_tokens: int
    max_total_tokens: int
    prompt_buckets: list[int]
    decode_buckets: list[int]
    dtype: DType
    num_cores: int
    quantize: Literal["int8"] | None
    enable_prefill_logprobs: bool
    emulated: bool
    compiler_flags: str
    packages: dict[str, str]


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        return cls(path.stat().st_size, sha256(path))


@dataclass(frozen=True)
class Manifest:
    model_id: str
    model_sha: str | None
    graphs: Graphs
    files: dict[str, FileRecord]
    created_by: str = __version__

    def write(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, "version": VERSION, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        content = _Fields(read_json(path), path)
        content.choice("format", FORMAT)
        if (version := content.count("version")) > VERSION:
            raise SetupError(
                f"{path} has version {version}, written by neuron-shard {content.values.get('created_by')}, "
                f"and neuron-shard {__version__} reads up to version {VERSION}",
                "upgrade neuron-shard, or export the model again with this release.",
            )
        files = content.section("files")
        if outside := [name for name in files.values if not is_inside(name)]:
            raise files.refusal(outside[0], "a path inside the artifact")
        records = {name: files.section(name) for name in files.values}
        return cls(
            model_id=content.of_type("model_id", str),
            model_sha=content.of_type("model_sha", str, type(None)),
            graphs=_read_graphs(content.section("graphs")),
            files={
                n: FileRecord(r.of_type("size", int), r.of_type("sha256", str)) for n, r in records.items()
            },
            created_by=content.of_type("created_by", str),
        )


def _read_graphs(graphs: "_Fields") -> Graphs:
    packages = graphs.section("packages")
    return Graphs(
        max_batch_size=graphs.count("max_batch_size"),
        max_input_tokens=graphs.count("max_input_tokens"),
        max_total_tokens=graphs.count("max_total_tokens"),
        prompt_buckets=graphs.counts("prompt_buckets"),
        decode_buckets=graphs.counts("decode_buckets"),
        dtype=graphs.choice("dtype", *DTYPE_BYTES),
        num_cores=graphs.count("num_cores"),
        quantize=graphs.choice("quantize", None, "int8"),
        enable_prefill_logprobs=graphs.of_type("enable_prefill_logprobs", bool),
        emulated=graphs.of_type("emulated", bool),
        compiler_flags=graphs.of_type("compiler_flags", str),
        packages={name: packages.of_type(name, str) for name in packages.values},
    )


@dataclass(frozen=True)
class _Fields:
    """One JSON object of a manifest, which names any field that is missing or of the wrong kind."""

    values: dict[str, Any]
    path: Path
    prefix: str = ""

    def refusal(self, name: str, wanted: str) -> SetupError:
        found = f"is {json.dumps(self.values[name])[:80]}" if name in self.values else "is missing"
        return SetupError(
            f"In {self.path}, {self.prefix}{name} {found}; it must be {wanted}",
            "restore the manifest that export wrote, or export again.",
        )

    def of_type(self, name: str, *kinds: type) -> Any:
        if name not in self.values or type(self.values[name]) not in kinds:
            raise self.refusal(name, f"of type {kinds[0].__name__}")
        return self.values[name]

    def count(self, name: str) -> int:
        if self.of_type(name, int) < 1:
            raise self.refusal(name, "above 0")
        return self.values[name]

    def counts(self, name: str) -> list[int]:
        if any(type(item) is not int for item in self.of_type(name, list)):
            raise self.refusal(name, "a list of whole numbers")
        return self.values[name]

    def choice(self, name: str, *choices: object) -> Any:
        if self.values.get(name, ...) not in choices:
            raise self.refusal(name, " or ".join(map(json.dumps, choices)))
        return self.values[name]

    def section(self, name: str) -> "_Fields":
        return _Fields(self.of_type(name, dict), self.path, f"{self.prefix}{name}.")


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
