"""What an export says of its NEFFs: all that loading needs, so that no graph is written again. No torch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from shard.artifact.stored import Migrations, is_intact, migrated, sealed
from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.native.bindings import Setting, bindings, implied
from shard.backends.neuron.native.layout import (
    ENCODER_REVISION,
    ENCODER_REVISION_KEY,
    OLDEST_LOADED,
    REVISION,
    Layout,
    Port,
)
from shard.backends.neuron.native.shapes import Shape
from shard.system.files import read_text, sha256

RECORD_FILE = "graphs.json"

R = TypeVar("R", bound=BaseModel)

_EXPORT_AGAIN = "run `neuron-shard export` again."


class RecordFormat(NamedTuple):
    """A file that lists NEFFs. Two swapped inputs of one size would compute nonsense, so it has a checksum.

    A field that is added to its record needs a default, which is the value from before it existed.
    """

    file: str
    revision_key: str  # in the file, and among a manifest's parameters
    oldest: int  # the first revision whose NEFFs this release can feed
    newest: int
    migrations: Migrations
    nested: bool = False  # whether the fields lie under "record"

    def write(self, record: BaseModel, folder: Path) -> None:
        partial = folder / f"{self.file}.partial"
        partial.write_text(sealed(record.model_dump_json(exclude_none=True), self.nested), encoding="utf-8")
        partial.replace(folder / self.file)

    def read(self, kind: type[R], folder: Path) -> R:
        path = folder / self.file
        if not path.exists():
            raise NeffMismatch(
                f"There is no {self.file} in {folder}, so it holds no finished export of the native engine",
                _EXPORT_AGAIN,
            )
        text = read_text(path)
        try:
            content = json.loads(text)["record"] if self.nested else json.loads(text)
            # The revision comes first, since another one may have other fields.
            revision = content.get(self.revision_key, 1)
            self._check_revision(revision, path)
            record = kind.model_validate(migrated(content, revision, self.newest, self.migrations))
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, (*["record"] * self.nested, *fault["loc"])))
            raise NeffMismatch(f"{path} is damaged at {where}: {fault['msg']}", _EXPORT_AGAIN) from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise NeffMismatch(f"{path} is damaged: {error!r}", _EXPORT_AGAIN) from error
        # The first encoder.json has neither a revision nor a checksum, and only its manifest vouches for it.
        if self.revision_key in content and not is_intact(text):
            raise NeffMismatch(f"{path} is damaged: its content does not match its checksum", _EXPORT_AGAIN)
        return record

    def _check_revision(self, revision: int, path: Path) -> None:
        if not self.oldest <= revision <= self.newest:
            loaded = f"{self.oldest} to " * (self.oldest < self.newest) + str(self.newest)
            raise NeffMismatch(
                f"{path} has weight layout revision {revision}, and this release loads revision {loaded}",
                f"serve it with the release that exported it, or {_EXPORT_AGAIN}",
            )


GRAPHS_FORMAT = RecordFormat(RECORD_FILE, "layout_revision", OLDEST_LOADED, REVISION, {}, nested=True)
ENCODER_FORMAT = RecordFormat("encoder.json", ENCODER_REVISION_KEY, 1, ENCODER_REVISION, {})


class CompiledGraph(BaseModel, frozen=True):
    shape: Shape
    sha256: str  # of the NEFF
    inputs: list[Port]  # in the order of the graph's parameters
    outputs: list[Port]

    @property
    def file(self) -> str:
        return neff_file(self.shape)

    @property
    def fed(self) -> list[Port]:
        return [port for port in self.inputs if port.role == "host"]


class GraphRecord(BaseModel, frozen=True):
    layout_revision: int
    settings: dict[str, Setting]
    pool_tokens: int
    drafts: int  # the most drafted tokens that a step verifies
    listed: int  # the length of a shortlist
    graphs: list[CompiledGraph]
    shortlist_failure: str | None = None  # why the compiler gave no shortlist head

    def write(self, folder: Path) -> None:
        GRAPHS_FORMAT.write(self, folder)

    @classmethod
    def read(cls, folder: Path) -> "GraphRecord":
        return GRAPHS_FORMAT.read(cls, folder)

    def check_suits(self, layout: Layout) -> None:
        """Refuse a model or settings that the graphs were not compiled for."""
        compiled_for = implied(layout) | self.settings
        differences = [
            f"{name} {compiled_for[name]}, not {wanted}"
            for name, wanted in bindings(layout).items()
            if compiled_for.get(name, wanted) != wanted
        ]
        if layout.config.speculate > self.drafts:
            differences.append(f"--speculate up to {self.drafts}, not {layout.config.speculate}")
        if layout.pool.tokens > self.pool_tokens:
            differences.append(f"--max-batch-total-tokens up to {self.pool_tokens}, not {layout.pool.tokens}")
        if differences:
            raise NeffMismatch(
                f"The graphs were compiled for {'; '.join(differences)}",
                f"serve the model and settings of the export, or {_EXPORT_AGAIN}",
            )
        weights, states = (
            layout.weights,
            {name: spec for name, (_, spec) in layout.caches.items()} | layout.recurrent,
        )
        for graph in self.graphs:
            for name, role, spec in graph.inputs:
                # A window's blocks and the recurrent states follow from rules that the record does not hold.
                is_short = name in states and spec.sizes < states[name].sizes
                if is_short or (role == "weight" and weights.get(name) != spec):
                    raise NeffMismatch(
                        f"{graph.file} takes {name} as {spec.dtype}{list(spec.sizes)}, "
                        "which is not how this release lays it out",
                        _EXPORT_AGAIN,
                    )


class EncoderRecord(BaseModel, frozen=True):
    """The ordered inputs and outputs of each NEFF."""

    encoder_revision: int = 1
    graphs: list[CompiledGraph]

    def write(self, folder: Path) -> None:
        ENCODER_FORMAT.write(self, folder)

    @classmethod
    def read(cls, folder: Path) -> "EncoderRecord":
        return ENCODER_FORMAT.read(cls, folder)

    def check_suits(self, layout: Layout) -> None:
        """Embeddings of another type would be fed as wrong numbers, and no call would fail."""
        config = layout.config
        widest = max(self.graphs, key=lambda graph: graph.shape.width)
        dtype, width = widest.inputs[0].spec.dtype, widest.shape.width
        if dtype != layout.dtype or width < config.max_input_tokens:
            raise NeffMismatch(
                f"The graphs were compiled for windows of up to {width} tokens in {dtype}, "
                f"not {config.max_input_tokens} in {layout.dtype}",
                f"serve the settings of the export, or {_EXPORT_AGAIN}",
            )


def check_neffs(graphs: Iterable[CompiledGraph], folder: Path) -> None:
    for graph in graphs:
        path = folder / graph.file
        if not path.is_file() or sha256(path) != graph.sha256:
            fault = "is damaged, or comes from another export" if path.is_file() else "is missing"
            raise NeffMismatch(f"{path} {fault}", f"copy the folder again, or {_EXPORT_AGAIN}")


def neff_file(shape: Shape) -> str:
    return f"{shape.name}.neff"
