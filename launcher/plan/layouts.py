"""The ways to lay a model out on each instance. Each is planned as `serve` would plan it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from launcher.plan.engine import EngineChoice, choose_engine, describe_engine
from launcher.plan.graphs import is_outdated
from launcher.plan.hardware import DEGREES, INSTANCES, Instance, Target, check_cores
from launcher.plan.limits import describe_limits
from launcher.plan.memory import (
    check_host_memory,
    has_headroom,
    largest_batch,
    largest_pool,
    most_full_requests,
)
from launcher.plan.migration import Migration
from launcher.plan.replicas import count_replicas
from launcher.plan.shape import resolve_shape
from launcher.plan.speed import Speed, estimate
from launcher.settings.options import Options
from shard.backends.profiles import is_supported, profile_of
from shard.checkpoint.opening import Checkpoint
from shard.config import NeuronEngine, ShardConfig
from shard.types import SetupError

# On the library engine every slot lengthens every step, so more are advised only when they are asked for.
USUAL_SLOTS = 32
_SHORTEST_LIMIT = 512  # worth advising
READING_SPEED = 10  # tokens a second, below which a layout is picked only if all are


@dataclass(frozen=True)
class Layout:
    instance: Instance
    config: ShardConfig
    replicas: int
    most_slots: int  # requests of the full length that one replica could hold, with headroom
    speed: Speed
    warnings: tuple[str, ...]

    @property
    def price(self) -> float:
        """Estimated US dollars for a million generated tokens."""
        return self.instance.hourly_price / (3600 * self.speed.instance) * 1e6


def pick(found: Iterable[Layout]) -> Layout:
    """The cheapest for a token, among those that change no answer and outrun a reader."""
    return min(
        found, key=lambda each: (bool(each.config.quantize), each.speed.request < READING_SPEED, each.price)
    )


def layouts(options: Options, checkpoint: Checkpoint, instances: Iterable[Instance]) -> list[Layout]:
    """Smallest instance first, and on each the fewest cores first, with int8 last. Given options are kept."""
    ordered = sorted(instances, key=lambda instance: (instance.cores, instance.memory))
    return [layout for instance in ordered for layout in _on_instance(options, checkpoint, instance)]


def _on_instance(options: Options, checkpoint: Checkpoint, instance: Instance) -> list[Layout]:
    def on(counts: Iterable[int | None]) -> list[Layout]:
        best = (next(_on_cores(replace(options, num_cores=n), checkpoint, instance), None) for n in counts)
        return [layout for layout in best if layout]

    if options.num_cores or _is_compiled(checkpoint):
        return on([options.num_cores])
    share = instance.cores // (1 if options.replicas == "auto" else options.replicas)
    listed = [count for count in DEGREES[instance.chip] if count <= share]
    # A count that AWS does not list is offered only where no other fits the model unquantised.
    found = on(listed)
    if (
        share == instance.cores
        and share not in listed
        and all(each.config.quantize != options.quantize for each in found)
    ):
        found += on([instance.cores])
    return sorted(found, key=lambda layout: layout.config.quantize is not None)


def _on_cores(options: Options, checkpoint: Checkpoint, instance: Instance) -> Iterator[Layout]:
    """In order of preference: int8 changes answers, and the library engine has no pool."""
    is_fixed = _is_compiled(checkpoint)
    schemes = dict.fromkeys([options.quantize, options.quantize if is_fixed else "int8"])
    engines: tuple[NeuronEngine, ...] = ("native", "library")
    if is_fixed or options.neuron_engine:
        engines = (choose_engine(options, checkpoint, Target.of_instance(instance)).engine,)
    for quantize, engine in product(schemes, engines):
        try:
            yield from _planned(replace(options, quantize=quantize), checkpoint, instance, engine)
        except SetupError:
            continue


def _planned(
    options: Options, checkpoint: Checkpoint, instance: Instance, engine: NeuronEngine
) -> Iterator[Layout]:
    spec, target = checkpoint.spec, Target.of_instance(instance)
    config, origins = resolve_shape(options, checkpoint, "neuron", target, engine)
    most = most_full_requests(spec, config)
    is_sized = options.max_batch_size or options.max_batch_total_tokens or _is_compiled(checkpoint)
    if most and engine == "library" and not is_sized:
        config = replace(config, max_batch_size=min(most, USUAL_SLOTS))
    profile_of(config).check(spec, config)
    if not has_headroom(spec, config):
        return
    filling = options if "replicas" in options.origins else replace(options, replicas="auto")
    replicas = count_replicas(filling, spec, config, target)
    manifest = checkpoint.manifest
    compiles = not manifest or is_outdated(manifest)
    if manifest and compiles:
        Migration(options, manifest.graphs).check_can_compile(spec, config, target.memory)
    findings = (
        describe_limits(config, origins, options, checkpoint),
        describe_engine(EngineChoice(engine, "in this row"), options, spec, config),
        check_cores(config.num_cores, instance.name, target, False, replicas),
        check_host_memory(spec, config, target.memory, compiles, replicas),
    )
    warnings = tuple(str(finding) for finding in findings if finding.status == "warn")
    if speed := estimate(spec, config, replicas):
        yield Layout(instance, config, replicas, most, speed, warnings)


def _is_compiled(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.manifest or checkpoint.optimum)


class _Way(NamedTuple):
    changes: dict[str, Any]
    target: Target | None = None  # another instance

    def __str__(self) -> str:
        flags = " ".join(
            f"--{name.replace('_', '-')} {value}".removesuffix(" True")
            for name, value in self.changes.items()
        )
        return f"use {flags}" + (f" on {self.target.name}" if self.target else "")


def ways_to_fit(options: Options, checkpoint: Checkpoint, config: ShardConfig, target: Target) -> str:
    """How to make a model fit in device memory. Each way is planned in full before it is offered."""

    def passes(way: _Way) -> bool:
        return _fits(replace(options, **way.changes), checkpoint, way.target or target)

    int8 = replace(config, quantize="int8")
    # From each kind of change, the first that passes.
    kinds = (
        _smaller_cache(checkpoint, config),
        _shorter_requests(options, config),
        [_Way({"few_graphs": True})],
        [_Way({"dtype": "bfloat16"})],
        [_Way({"quantize": "int8"}), *_smaller_cache(checkpoint, int8, quantize="int8")]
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


def _smaller_cache(checkpoint: Checkpoint, config: ShardConfig, **changes: object) -> list[_Way]:
    if config.engine == "native":
        if pool := largest_pool(checkpoint.spec, config):
            return [_Way({**changes, "max_batch_total_tokens": pool})]
        fewer = (config.max_batch_size >> halved for halved in range(1, config.max_batch_size.bit_length()))
        return [_Way({**changes, "max_batch_size": requests}) for requests in fewer]
    slots = largest_batch(checkpoint.spec, config)
    return [_Way({**changes, "max_batch_size": slots})] if slots else []


def _fewer_replicas(options: Options) -> list[_Way]:
    """Each then gets more cores, unless their number was given."""
    asked = 1 if options.replicas == "auto" else options.replicas
    return [_Way({"replicas": count}) for count in range(asked - 1, 0, -1)]


def _shorter_requests(options: Options, config: ShardConfig) -> Iterator[_Way]:
    length = 1 << (config.max_total_tokens - 1).bit_length()
    while (length := length // 2) >= _SHORTEST_LIMIT:
        prompt = {"max_input_tokens": length - 1} if (options.max_input_tokens or 0) >= length else {}
        yield _Way({"max_total_tokens": length, **prompt})


def _other_cores(config: ShardConfig, target: Target) -> Iterator[_Way]:
    """On this machine, and then on each larger instance: as it is, in int8, and for one request."""
    chip, here = target.chip or "inf2", target.cores or config.num_cores
    larger = [Target.of_instance(each) for each in INSTANCES if each.chip == chip and each.cores > here]
    for place in (None, *larger):
        most = (place and place.cores) or here
        counts = sorted({most, *(count for count in DEGREES[chip] if count < most)})
        for extra in ({}, {"quantize": "int8"}, {"max_batch_size": 1}) if place else ({},):
            yield from (_Way({"num_cores": count, **extra}, place) for count in counts)
