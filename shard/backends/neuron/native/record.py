"""What an export says of its NEFFs: all that loading needs, so that no graph is written again. No torch."""

import hashlib
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from shard.backends.neuron.failures import NeffMismatch
from shard.backends.neuron.native.layout import REVISION, Layout, Setting, TensorSpec
from shard.backends.neuron.native.shapes import Shape
from shard.files import read_bytes, sha256

RECORD_FILE = "graphs.json"

Role = Literal["host", "weight", "state"]

_EXPORT_AGAIN = "run `neuron-shard export` again."


class Port(NamedTuple):
    """An input or output of a NEFF.

    A `host` port is fed or read at each call. A `weight` is loaded from the checkpoint. A `state` starts as
    zeros and stays on the device; graphs that name it share it, each from its first row on.
    """

    name: str
    role: Role
    spec: TensorSpec


class CompiledGraph(BaseModel, frozen=True):
    shape: Shape
    sha256: str  # of the NEFF
    inputs: list[Port]  # in the order of the graph's parameters
    outputs: list[Port]

    @property
    def file(self) -> str:
        return neff_file(self.shape)


class GraphRecord(BaseModel, frozen=True):
    layout_revision: int
    settings: dict[str, Setting]
    chunk: int  # the most tokens of a prompt that one call takes
    drafts: int  # the most drafted tokens that a step verifies
    listed: int  # the length of a shortlist
    graphs: list[CompiledGraph]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def write(self, folder: Path) -> None:
        partial = folder / f"{RECORD_FILE}.partial"
        partial.write_text(_Sealed(sha256=self.digest, record=self).model_dump_json(), encoding="utf-8")
        partial.replace(folder / RECORD_FILE)

    @classmethod
    def read(cls, folder: Path) -> "GraphRecord":
        path = folder / RECORD_FILE
        if not path.exists():
            raise NeffMismatch(
                f"There is no {RECORD_FILE} in {folder}, so it holds no finished export of the native engine",
                _EXPORT_AGAIN,
            )
        content = read_bytes(path)
        try:
            # The revision comes first, since another one may have other fields.
            _check_revision(_AnyRevision.model_validate_json(content).record.layout_revision, path)
            sealed = _Sealed.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "its text"
            raise NeffMismatch(f"{path} is damaged at {where}: {fault['msg']}", _EXPORT_AGAIN) from error
        if sealed.sha256 != sealed.record.digest:
            raise NeffMismatch(f"{path} is damaged: its content does not match its checksum", _EXPORT_AGAIN)
        return sealed.record

    def check_suits(self, layout: Layout) -> None:
        """Refuse a model or settings that the graphs were not compiled for."""
        differences = [
            f"{name} {self.settings.get(name)}, not {wanted}"
            for name, wanted in layout.settings.items()
            if self.settings.get(name) != wanted
        ]
        if layout.config.speculate > self.drafts:
            differences.append(f"--speculate up to {self.drafts}, not {layout.config.speculate}")
        if differences:
            raise NeffMismatch(
                f"The graphs were compiled for {'; '.join(differences)}",
                f"serve the model and settings of the export, or {_EXPORT_AGAIN}",
            )
        weights = layout.weights
        for graph in self.graphs:
            for name, role, spec in graph.inputs:
                if role == "weight" and weights.get(name) != spec:
                    raise NeffMismatch(
                        f"{graph.file} takes {name} as {spec.dtype}{list(spec.sizes)}, "
                        "which is not how this release lays the weights out",
                        _EXPORT_AGAIN,
                    )

    def check_neffs(self, folder: Path) -> None:
        for graph in self.graphs:
            path = folder / graph.file
            if not path.is_file() or sha256(path) != graph.sha256:
                fault = "is damaged, or comes from another export" if path.is_file() else "is missing"
                raise NeffMismatch(f"{path} {fault}", f"copy the folder again, or {_EXPORT_AGAIN}")


class _Sealed(BaseModel):
    """Two swapped inputs of one size would load and compute nonsense, so the file has a checksum."""

    sha256: str
    record: GraphRecord


class _Revised(BaseModel):
    layout_revision: int


class _AnyRevision(BaseModel):
    record: _Revised


def neff_file(shape: Shape) -> str:
    return f"{shape.name}.neff"


def _check_revision(revision: int, path: Path) -> None:
    if revision != REVISION:
        raise NeffMismatch(
            f"{path} has weight layout revision {revision}, and this release loads revision {REVISION}",
            f"serve it with the release that exported it, or {_EXPORT_AGAIN}",
        )
