"""What a model id turns out to be. Opening one reads configs and listings, never weights."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from shard.artifact.integrity import UNFINISHED
from shard.artifact.manifest import MANIFEST, Manifest
from shard.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from shard.checkpoint.architecture import read_spec
from shard.checkpoint.base_model import cached_commit
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.optimum import OptimumExport
from shard.checkpoint.pooled import Pooled
from shard.checkpoint.quantised.catalogue import format_of, without_quantisation
from shard.checkpoint.quantised.shelf import Format
from shard.checkpoint.source import Source
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.weights import has_weights, read_config
from shard.families.value_types import TOKEN_IDS, check_kinds
from shard.system.files import ARCHIVES, some
from shard.types import SetupError

GENERATION_CONFIG = "generation_config.json"
_MARKERS = ("config.json", ADAPTER_CONFIG, MANIFEST, UNFINISHED)
_MOST_SUBFOLDERS = 1000
_SHORTEST_COMMIT = 7


@dataclass(frozen=True)
class Checkpoint:
    source: Source  # what the user named
    base: Source  # where the weights are; another place for an adapter or an optimum-neuron export
    spec: ModelSpec
    adapter: Adapter | None = None
    manifest: Manifest | None = None
    optimum: OptimumExport | None = None
    overlay: Source | None = None  # an adapter that is served beside it, with tokenizer files of its own
    pooled: Pooled | None = None  # once it is read for a task that pools

    @classmethod
    def open(cls, model_id: str, revision: str | None, access: HubAccess) -> "Checkpoint":
        source = _descend(Source.open(model_id, revision, access))
        if source.has(UNFINISHED):
            raise SetupError(
                f"{source.name} is an export that was interrupted or is still running",
                "let it finish, or run the same export command again.",
            )
        if source.has(MANIFEST):
            manifest = Manifest.read(source.path(MANIFEST))
            if source.has(ADAPTER_CONFIG):
                raise SetupError(
                    f"{source.name} is an artifact, and the adapter that was put into it is no part of it",
                    "give the adapter a folder of its own, and pass that in --lora-adapters or export it.",
                )
            return cls(source, source, _spec(source), manifest=manifest)
        if source.has(ADAPTER_CONFIG):
            adapter = Adapter.open(source, access)
            base = _plain_weights(_descend(adapter.base), source)
            merged = read_spec(without_quantisation(_spec(base).raw), base.name)
            return cls(source, base, merged, adapter=adapter)
        spec = _spec(source)
        if _is_for_another_task(spec):  # reported as such, rather than as a strange export
            return cls(source, source, spec)
        optimum = OptimumExport.read(source)
        base = _plain_weights(optimum.weights(access), source) if optimum else source
        return cls(source, base, spec, optimum=optimum)

    @property
    def commit(self) -> str | None:
        """Of the hub model that these weights are, where anything records it."""
        return self.manifest.model_sha if self.manifest else cached_commit(str(self.source.folder))

    def is_commit(self, revision: str) -> bool:
        return len(revision) >= _SHORTEST_COMMIT and (self.commit or "").startswith(revision)

    @property
    def is_config_only(self) -> bool:
        return set(self.source.names()) <= {"config.json", GENERATION_CONFIG}

    @property
    def merged_into(self) -> str | None:
        """The base model's name, if this is an adapter or an artifact that was made from one."""
        return self.base.name if self.adapter else self.manifest.merged_into if self.manifest else None

    @property
    def sentence_files(self) -> tuple[str, ...]:
        """Those of sentence-transformers that the task reads."""
        return self.pooled.files.names if self.pooled else ()

    def quantisation(self) -> Format | None:
        """Of the weights as they came. One that we cannot expand is refused."""
        return format_of(read_config(self.base), self.base.name)

    def holder_of(self, *names: str) -> Source | None:
        """Where to take a file from: an adapter's or an export's own copy wins over its base model's."""
        sources = filter(None, (self.overlay, self.source, self.base))
        return next((source for source in sources if any(map(source.has, names))), None)

    def generation_config(self) -> dict[str, Any]:
        holder = self.holder_of(GENERATION_CONFIG) or self.source
        settings = holder.json(GENERATION_CONFIG)
        check_kinds(settings, f"{GENERATION_CONFIG} of {holder.name}", TOKEN_IDS)
        return settings

    def oddities(self) -> list[str]:
        """What is in the folder and will not be used, though its owner may expect it to be."""
        found = []
        if not self.adapter and (stray := next(filter(self.source.has, ADAPTER_WEIGHTS), None)):
            found.append(f"it has no {ADAPTER_CONFIG}, so as in transformers its {stray} is not applied")
        if not self.manifest and not self.optimum:
            places = (self.source, *map(self.source.inside, self.source.names()[:_MOST_SUBFOLDERS]))
            if any(name.endswith(".neff") for place in places for name in _listing(place)):
                found.append(
                    "it has NEFFs but no record of the SDK and settings that made them, so they are not "
                    "used. `neuron-shard export` makes an artifact that has one"
                )
        return found


def _plain_weights(base: Source, owner: Source) -> Source:
    if base.folder != owner.folder and base.has(ADAPTER_CONFIG):
        raise SetupError(
            f"{owner.name} takes its weights from {base.name}, which has an adapter of its own",
            f"merge that one with peft and name the result. If it is no part of the base, move its "
            f"{ADAPTER_CONFIG} out of that folder.",
        )
    return base


def _is_for_another_task(spec: ModelSpec) -> bool:
    section = spec.raw.get("neuron")
    return isinstance(section, dict) and section.get("task", "text-generation") != "text-generation"


def _spec(source: Source) -> ModelSpec:
    if not source.has("config.json"):
        raise SetupError(f"{source.name} has no config.json", "copy the whole model folder again.")
    return read_spec(read_config(source), source.name)


def _descend(source: Source) -> Source:
    """The source itself, or the one model in a folder below it."""
    if _is_model(source):
        return source
    names = source.names()
    below = [*names, *(f"snapshots/{name}" for name in source.inside("snapshots").names())]
    models = [name for name in islice(below, _MOST_SUBFOLDERS) if _is_model(source.inside(name))]
    if models and (has_weights(source) or any(map(source.has, ADAPTER_WEIGHTS))):
        raise SetupError(
            f"{source.name} has no config.json or {ADAPTER_CONFIG} for its weights, and {some(models)} may "
            "be from earlier in training",
            "copy the whole model folder again, or pass the folder in it that has the model.",
        )
    if len(models) == 1:
        return source.inside(models[0])
    if models:
        raise SetupError(
            f"{source.name} holds several models: {some(models, 8)}", "pass the folder of one of them."
        )
    archive = next((name for name in names if name.endswith(ARCHIVES)), None)
    raise SetupError(
        f"{source.name} has no config.json, nor has any folder in it; it holds {some(names, 8) or 'nothing'}",
        f"unpack {archive}." if archive else "pass a folder that save_pretrained() wrote, or a hub id.",
    )


def _is_model(source: Source) -> bool:
    return any(map(source.has, _MARKERS))


def _listing(source: Source) -> list[str]:
    try:
        return source.names()
    except SetupError:  # such as lost+found
        return []
