"""How to make a model fit in device memory. Each way is planned in full before it is offered."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from launcher.plan.engine import choose_engine
from launcher.plan.hardware import DEGREES, INSTANCES, Target, check_cores
from launcher.plan.memory import has_headroom, largest_batch
from launcher.plan.replicas import count_replicas
from launcher.plan.shape import resolve_shape
from launcher.settings.options import Options
from shard.backends.profiles import is_supported
from shard.checkpoint.opening import Checkpoint
from shard.config import ShardConfig
from shard.types import SetupError

_SHORTEST_SLOT = 512  # worth advising


class _Way(NamedTuple):
    changes: dict[str, Any]
    target: Target | None = None  # another instance

    def __str__(self) -> str:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self.changes.items())
        return f"use {flags}" + (f" on {self.target.name}" if self.target else "")


def ways_to_fit(options: Options, checkpoint: Checkpoint, config: ShardConfig, target: Target) -> str:
    def passes(way: _Way) -> bool:
        return _fits(replace(options, **way.changes), checkpoint, way.target or target)

    int8 = replace(config, quantize="int8")
    # From each kind of change, the first that passes.
    kinds = (
        _fewer_slots(checkpoint, config),
        _shorter_slots(options, config),
        [_Way({"dtype": "bfloat16"})],
        [_Way({"quantize": "int8"}), *_fewer_slots(checkpoint, int8, quantize="int8")]
        * (not config.quantize),
        [_Way({"neuron_engine": "native"})],
        _fewer_replicas(options),
        _other_cores(config, target),
    )
    found = [str(way) for kind in kinds if (way := next(filter(passes, kind), None))]
    if not found:
        return "choose a smaller model."
    return ("export it again and " if checkpoint.manifest else "") + f"{', or '.join(found)}."


def _fits(options: Options, checkpoint: Checkpoint, target: Target) -> bool:
    try:
        engine = choose_engine(options, checkpoint, target).engine
        config, _ = resolve_shape(options, checkpoint, "neuron", target, engine)
        check_cores(
            config.num_cores, "", target, False, count_replicas(options, checkpoint.spec, config, target)
        )
    except SetupError:
        return False
    return is_supported(checkpoint.spec, config) and has_headroom(checkpoint.spec, config)


def _fewer_slots(checkpoint: Checkpoint, config: ShardConfig, **changes: object) -> list[_Way]:
    slots = largest_batch(checkpoint.spec, config)
    return [_Way({**changes, "max_batch_size": slots})] if slots else []


def _fewer_replicas(options: Options) -> list[_Way]:
    """Each then gets more cores, unless their number was given."""
    asked = 1 if options.replicas == "auto" else options.replicas
    return [_Way({"replicas": count}) for count in range(asked - 1, 0, -1)]


def _shorter_slots(options: Options, config: ShardConfig) -> Iterator[_Way]:
    length = 1 << (config.max_total_tokens - 1).bit_length()
    while (length := length // 2) >= _SHORTEST_SLOT:
        prompt = {"max_input_tokens": length - 1} if (options.max_input_tokens or 0) >= length else {}
        yield _Way({"max_total_tokens": length, **prompt})


def _other_cores(config: ShardConfig, target: Target) -> Iterator[_Way]:
    """On this machine, and then on each larger instance: as it is, in int8, and with a single slot."""
    chip, here = target.chip or "inf2", target.cores or config.num_cores
    larger = [Target.of_instance(each) for each in INSTANCES if each.chip == chip and each.cores > here]
    for place in (None, *larger):
        most = (place and place.cores) or here
        counts = sorted({most, *(count for count in DEGREES[chip] if count < most)})
        for extra in ({}, {"quantize": "int8"}, {"max_batch_size": 1}) if place else ({},):
            yield from (_Way({"num_cores": count, **extra}, place) for count in counts)
