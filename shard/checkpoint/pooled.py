"""What a checkpoint means for a task that gives one vector for a text, from its configs alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from shard.checkpoint.sentence_files import (
    MODULES,
    SAVE_AGAIN,
    SETTINGS,
    SentenceFiles,
    read_sentence_files,
    saved_kind,
)
from shard.checkpoint.source import Source
from shard.checkpoint.spec import ModelSpec
from shard.families.encoders import ENCODERS
from shard.families.settings import SAVED_CONFIG, Config
from shard.families.value_types import COUNT, OBJECT, TEXT, check_kinds
from shard.model.readout import Dense, LayerNorm, Readout, Verdict
from shard.tasks import ANSWER, CLASSIFY, EMBED, GENERATE, RANK, Task
from shard.types import SetupError

_KINDS = {"SentenceTransformer": EMBED, "CrossEncoder": RANK}
_MOST_LABELS = 100_000


@dataclass(frozen=True)
class Pooled:
    files: SentenceFiles
    readout: Readout
    width: int  # of the vector
    labels: tuple[str, ...] = ()  # what its numbers score. None for an embedding

    @property
    def dimensions(self) -> int:
        """Of an embedding."""
        return min(self.width, self.files.kept_dimensions or self.width)

    @classmethod
    def of_folder(cls, folder: str, spec: ModelSpec) -> "Pooled":
        return cls.read(Source(folder, Path(folder)), spec)

    @classmethod
    def read(cls, source: Source, spec: ModelSpec) -> "Pooled":
        files, hidden = read_sentence_files(source), spec.outline.hidden_size
        if files.names and (_task_of_files(source) is EMBED) != (spec.task is EMBED):
            raise SetupError(
                f"{source.name} was saved as a {saved_kind(source)}, which is not for {spec.task.title}",
                "leave out --task, or choose another model.",
            )
        if files.modes or files.steps:
            readout = Readout(files.modes or ("lasttoken",), files.steps)
        elif spec.task is EMBED:
            readout = Readout(("mean" if spec.model_type in ENCODERS else "lasttoken",))
        elif spec.task is RANK and spec.model_type not in ENCODERS and GENERATE.matches(spec.raw):
            readout = Readout(("lasttoken",), (Verdict(),))
        else:
            readout = _classifier(spec, len(labels_of(spec.raw, source.name)))
        _check_sizes(readout, files, spec, source.name)
        width = readout.width(hidden)
        if spec.task is EMBED:
            return cls(files, readout, width)
        if spec.task is RANK and width != 1:
            raise SetupError(
                f"{source.name} has {width} labels, and a model that ranks has one",
                f"serve it with --task {CLASSIFY.name}.",
            )
        labels = labels_of(spec.raw, source.name)
        return cls(files, readout, width, labels if len(labels) == width else _unnamed(width))


def task_of(source: Source, config: Config) -> Task:
    """The task that a model was saved for. A model that names none is taken to generate."""
    if source.has(MODULES) and _task_of_files(source) is EMBED:
        return EMBED
    if CLASSIFY.matches(config):
        return RANK if len(labels_of(config, source.name)) == 1 else CLASSIFY
    return RANK if source.has(MODULES) else ANSWER if ANSWER.matches(config) else GENERATE


def verdict_ids(verdict: Verdict, id_of: Callable[[str], int | None], where: str) -> list[int]:
    words = [word for word in (verdict.yes, verdict.no) if word is not None]
    ids = [id_of(word) if isinstance(word, str) else word for word in words]
    if None in ids:
        raise SetupError(
            f"{where} would rank by its logits for {' and '.join(map(repr, words))}, and has no such tokens",
            "save it as a CrossEncoder of sentence-transformers, with a LogitScore that names its own.",
        )
    return [each for each in ids if each is not None]


def labels_of(config: Config, where: str) -> tuple[str, ...]:
    """As transformers counts them, which saves none where there are two without names."""
    home = f"config.json of {where}"
    check_kinds(config, home, {"id2label": OBJECT, "num_labels": COUNT, "problem_type": TEXT})
    named: Mapping[str, object] = config.get("id2label") or {}
    if (count := len(named) or config.get("num_labels") or 2) > _MOST_LABELS:
        raise SetupError(f"{home} has {count} labels, and the limit is {_MOST_LABELS}", SAVED_CONFIG)
    if named and named.keys() != set(map(str, range(count))):
        raise SetupError(
            f"In {home}, id2label does not number its labels from 0 to {count - 1}", SAVED_CONFIG
        )
    return tuple(str(named[str(number)]) for number in range(count)) if named else _unnamed(count)


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


def _task_of_files(source: Source) -> Task:
    if (kind := saved_kind(source)) not in _KINDS:
        raise SetupError(
            f"{SETTINGS} of {source.name} has the model_type {kind:.200}, and we have {' and '.join(_KINDS)}",
            "choose a model that gives one dense vector or one score.",
        )
    return _KINDS[kind]


def _classifier(spec: ModelSpec, labels: int) -> Readout:
    hidden = spec.outline.hidden_size
    if names := ENCODERS.get(spec.model_type):
        inner, curve, outer = names.classifier
        return Readout(("cls",), (Dense(inner, hidden, hidden, curve), Dense(outer, hidden, labels)))
    padding = spec.raw.get("pad_token_id")
    score = Dense("score", hidden, labels, is_biased=False)
    return Readout(("lasttoken",), (score,), padding if isinstance(padding, int) else None)


def _check_sizes(readout: Readout, files: SentenceFiles, spec: ModelSpec, where: str) -> None:
    hidden = spec.outline.hidden_size
    sizes = [("its pooling", files.pooled_size or hidden, hidden)]
    for number, step in enumerate(readout.steps):
        given = Readout(readout.modes, readout.steps[:number]).width(hidden)
        if isinstance(step, Dense | LayerNorm):
            sizes.append((str(step.file), step.inputs if isinstance(step, Dense) else step.size, given))
        elif isinstance(step, Verdict):
            ids = [each for each in (step.yes, step.no) if isinstance(each, int)]
            if spec.model_type in ENCODERS or max(ids, default=0) >= spec.outline.vocab_size:
                raise SetupError(f"{where} has no logit for the token that its LogitScore names", SAVE_AGAIN)
    for name, taken, given in sizes:
        if taken != given:
            raise SetupError(f"In {where}, {name} takes {taken} features, and is given {given}", SAVE_AGAIN)
