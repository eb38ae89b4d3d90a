"""Tours an engine's graphs, and then judges every row of logits that they gave."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter

import numpy as np
from loguru import logger

from shard.backends.base import Backend, Encoder, ForwardBackend, Rows
from shard.backends.differences import error_beyond_storage
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.layout import buckets
from shard.backends.neuron.library.static import StaticBackend
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.encoder import NativeEncoder
from shard.backends.neuron.native.estimates import call_seconds
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system import neuron_device
from shard.system.logs import phase
from shard.text import Vocabulary
from shard.types import SetupError
from shard.verify.encoder import EncoderTour, encoder_reference
from shard.verify.library import LibraryTour
from shard.verify.native import NativeTour
from shard.verify.probe import Journal, Probe, make_text
from shard.verify.reference import Place, expected_logits
from shard.verify.report import (
    Difference,
    Failure,
    GraphResult,
    Report,
    Verdict,
    tolerance,
)

_LONGEST_MESSAGE = 1000


def verify(config: ShardConfig, backend: Backend | ForwardBackend | Encoder) -> Report:
    spec = ModelSpec.of(config)
    tour, failure, step_seconds = _tour(backend, config, spec), None, None
    journal = tour.journal
    try:
        with phase("Running every graph"):
            tour.run(warm_up=True)
            step_seconds = journal.time_steps() if isinstance(journal, Probe) else None
    except Exception as error:  # what came before it is still worth judging
        logger.opt(exception=error).debug("The failure in full")
        failure = Failure(
            graph=journal.running, message=f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
        )
    with phase("Computing the reference on the host"):
        judge = Judge(journal, partial(expected_logits, config), config)
    graphs = [judge.result(name, failure) for name in tour.graphs]
    device = _device_of(backend)
    if device:
        memory = {shape.name: size for shape, size in device.memory.items()}
        for graph in graphs:
            graph.memory_bytes = memory.get(graph.name)
        graphs += [
            GraphResult(name=each.name, status="absent", why=why) for each, why in device.absent.items()
        ]
    if isinstance(backend, NativeBackend):
        estimates = {
            each.name: call_seconds(backend.calls.layout, each) for each in backend.calls.device.shapes
        }
        for graph in (graph for graph in graphs if graph.name in estimates):
            graph.estimated_ms = round(1000 * estimates[graph.name], 3)
    runtime = device.runtime if device else None
    verdict: Verdict = "incomplete" if any(g.status in ("not run", "absent") for g in graphs) else "match"
    return Report(
        verdict="mismatch" if judge.first_difference else "failure" if failure else verdict,
        reference="streamed" if spec.streamed_architecture else "transformers",
        tolerance=judge.tolerance,
        rows_compared=sum(len(each.rows) + bool(each.worst_at) for each in journal.observations),
        first_difference=judge.first_difference,
        failure=failure,
        graphs=graphs,
        route=runtime.name if runtime else "transformers-neuronx",
        memory_bytes=runtime.memory_in_use() if runtime else neuron_device.memory_in_use(),
        step_ms=None if step_seconds is None else round(1000 * step_seconds, 3),
    )


def decoder_tour(
    backend: object, probe: Probe, config: ShardConfig, spec: ModelSpec, with_shortlist: bool
) -> NativeTour | LibraryTour:
    if isinstance(backend, NativeBackend):
        return NativeTour(probe, backend, with_shortlist)
    assert isinstance(backend, ContinuousBackend | StaticBackend)
    return LibraryTour(probe, backend, buckets(spec, config))


def _tour(backend: object, config: ShardConfig, spec: ModelSpec) -> NativeTour | LibraryTour | EncoderTour:
    if isinstance(backend, NativeEncoder):
        return EncoderTour(backend, encoder_reference(spec, config.model_dir))
    assert isinstance(backend, NativeBackend | ContinuousBackend | StaticBackend)
    shape, vocabulary = backend.capabilities, Vocabulary.load(config.model_dir)
    texts = [make_text(vocabulary, shape.vocab_size, slot, shape.slot_length) for slot in range(shape.slots)]
    return decoder_tour(backend, Probe(backend, texts), config, spec, with_shortlist=True)


def _device_of(backend: object) -> Device | None:
    if isinstance(backend, NativeBackend):
        return backend.calls.device
    return backend.device if isinstance(backend, NativeEncoder) else None


class Judge:
    def __init__(
        self, journal: Journal, reference: Callable[[Sequence[Place]], Iterator[Rows]], config: ShardConfig
    ) -> None:
        self.first_difference: Difference | None = None
        self._seconds, self.tolerance = journal.seconds, tolerance(config, ModelSpec.of(config))
        self.errors: dict[str, float] = {}  # by graph
        expected = reference([place for each in journal.observations for _, place, _ in each.rows])
        for each in journal.observations:
            errors = [
                (_error(row, next(expected), config.dtype), slot, at.position) for slot, at, row in each.rows
            ]
            own_slot, own_position = each.worst_at or (None, None)
            error, slot, position = max(
                [*errors, (each.own_error, own_slot, own_position)], key=itemgetter(0)
            )
            if error > self.tolerance and self.first_difference is None:
                # One that has not been seen to work is the likeliest.
                graph, *others = sorted(each.graphs, key=self.errors.__contains__)
                self.first_difference = Difference(
                    graph=graph,
                    other_suspects=others,
                    action=each.action,
                    slot=slot,
                    position=position,
                    error=_finite(error),
                )
            self.errors |= {name: max(self.errors.get(name, 0), error) for name in each.graphs}

    def result(self, graph: str, failure: Failure | None) -> GraphResult:
        seconds, error = self._seconds.get(graph, []), self.errors.get(graph)
        result = GraphResult(
            name=graph,
            status="not run" if error is None else "differs" if error > self.tolerance else "matches",
            calls=len(seconds),
            median_ms=round(1000 * statistics.median(seconds), 3) if seconds else None,
            error=_finite(error),
        )
        if failure and failure.graph == graph:
            result.status = "failed"
        return result


def _error(given: Rows, expected: Rows, dtype: str) -> float:
    if not np.isfinite(expected).all():
        raise SetupError(
            "The model's logits are not finite in float32 on the host, with no device involved",
            "check the checkpoint for NaN weights, and save it again.",
        )
    return error_beyond_storage(given, expected, dtype)


def _finite(error: float | None) -> float | None:
    """JSON has no infinity."""
    return None if error is None or math.isinf(error) else float(f"{error:.3g}")
