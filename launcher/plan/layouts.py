"""The ways to lay a model out on each instance. Each is planned as `serve` would plan it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from launcher.plan.engine import EngineChoice, choose_engine, describe_engine
from launcher.plan.hardware import CORE_BANDWIDTH, DEGREES, Instance, Target, check_cores
from launcher.plan.memory import check_host_memory, has_headroom, largest_batch
from launcher.plan.replicas import count_replicas
from launcher.plan.shape import resolve_shape
from launcher.settings.options import Options
from shard.backends.profiles import profile_of
from shard.checkpoint.opening import Checkpoint
from shard.config import NeuronEngine, ShardConfig
from shard.types import SetupError

# Every slot lengthens every step, so more than this are advised only when they are asked for.
USUAL_SLOTS = 32
SPEED_METHOD = (
    "Speeds are estimates: none was measured. A step is taken to last as long as reading "
    "the weights and a half-full KV cache of every slot at the bandwidth that AWS gives, 820 GB/s for a "
    "chip of two cores. Prompts, computing, traffic between cores and the host's work are left out, and so "
    "is speculation. So they are upper bounds for half-full slots, and shorter requests can be faster."
)


class Speed(NamedTuple):
    """Estimated tokens a second, with every slot in use."""

    request: float
    instance: float


@dataclass(frozen=True)
class Layout:
    instance: Instance
    config: ShardConfig
    replicas: int
    most_slots: int  # of one replica, with headroom
    speed: Speed
    warnings: tuple[str, ...]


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
    listed = [count for count in DEGREES[instance.chip] if count <= instance.cores]
    # A count that AWS does not list is offered only where no other fits the model unquantised.
    found = on(listed)
    if instance.cores not in listed and all(each.config.quantize != options.quantize for each in found):
        found += on([instance.cores])
    return sorted(found, key=lambda layout: layout.config.quantize is not None)


def _on_cores(options: Options, checkpoint: Checkpoint, instance: Instance) -> Iterator[Layout]:
    """In order of preference: int8 changes answers, and the native engine has not met a device."""
    is_fixed = _is_compiled(checkpoint)
    schemes = dict.fromkeys([options.quantize, options.quantize if is_fixed else "int8"])
    for quantize, fall_back in product(schemes, (False, True)):
        asked = replace(options, quantize=quantize)
        if fall_back and (is_fixed or options.neuron_engine):
            continue
        engine = (
            "native" if fall_back else choose_engine(asked, checkpoint, Target.of_instance(instance)).engine
        )
        try:
            yield from _planned(asked, checkpoint, instance, engine)
        except SetupError:
            continue


def _planned(
    options: Options, checkpoint: Checkpoint, instance: Instance, engine: NeuronEngine
) -> Iterator[Layout]:
    spec, target = checkpoint.spec, Target.of_instance(instance)
    config, _ = resolve_shape(options, checkpoint, "neuron", target, engine)
    most = largest_batch(spec, config)
    if most and not (options.max_batch_size or options.max_batch_total_tokens or _is_compiled(checkpoint)):
        config = replace(config, max_batch_size=min(most, USUAL_SLOTS))
    profile_of(config).check(spec, config)
    if not has_headroom(spec, config):
        return
    filling = options if "replicas" in options.origins else replace(options, replicas="auto")
    replicas = count_replicas(filling, spec, config, target)
    findings = (
        describe_engine(EngineChoice(engine, "in this row"), options, spec, config),
        check_cores(config.num_cores, instance.name, target, False, replicas),
        check_host_memory(spec, config, target.memory, not checkpoint.manifest, replicas),
    )
    warnings = tuple(str(finding) for finding in findings if finding.status == "warn")
    yield Layout(instance, config, replicas, most, _speed(checkpoint, config, replicas), warnings)


def _is_compiled(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.manifest or checkpoint.optimum)


def _speed(checkpoint: Checkpoint, config: ShardConfig, replicas: int) -> Speed:
    needs = profile_of(config).memory(checkpoint.spec, config)
    assert needs is not None  # it has headroom
    steps = config.num_cores * CORE_BANDWIDTH / (needs.weights + config.max_batch_size * needs.slot / 2)
    return Speed(steps, steps * config.max_batch_size * replicas)
