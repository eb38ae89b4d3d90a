"""Tours an engine's graphs, and then judges every row of logits that they gave."""

import math
import statistics

from loguru import logger

from shard.backends.base import Backend, Encoder, ForwardBackend
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.layout import buckets
from shard.backends.neuron.library.static import StaticBackend
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.encoder import NativeEncoder
from shard.backends.whole_prompts import forwarding
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.system.logs import phase
from shard.text import Vocabulary
from shard.verify.encoder import EncoderTour
from shard.verify.library import LibraryTour
from shard.verify.native import NativeTour
from shard.verify.probe import Journal, Probe, relative_error
from shard.verify.reference import expected_logits
from shard.verify.report import (
    Difference,
    Failure,
    GraphResult,
    Report,
    Verdict,
    streamed_architecture,
    tolerance,
)

_LONGEST_MESSAGE = 1000


def verify(config: ShardConfig, backend: Backend | ForwardBackend | Encoder) -> Report:
    spec = ModelSpec.of(config)
    tour, failure = _tour(backend, config, spec), None
    journal = tour.journal
    try:
        with phase("Running every graph"):
            tour.run()
    except Exception as error:  # what came before it is still worth judging
        logger.opt(exception=error).debug("The failure in full")
        failure = Failure(
            graph=journal.running, message=f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
        )
    with phase("Computing the reference on the host"):
        judge = _Judge(journal, config, tolerance(config, spec))
    graphs = [judge.result(name, failure) for name in tour.graphs]
    verdict: Verdict = "incomplete" if any(graph.status == "not run" for graph in graphs) else "match"
    return Report(
        verdict="mismatch" if judge.first_difference else "failure" if failure else verdict,
        reference="streamed" if streamed_architecture(spec) else "transformers",
        tolerance=judge.tolerance,
        rows_compared=sum(len(each.rows) + bool(each.worst_at) for each in journal.observations),
        first_difference=judge.first_difference,
        failure=failure,
        graphs=graphs,
    )


def _tour(backend: object, config: ShardConfig, spec: ModelSpec) -> NativeTour | LibraryTour | EncoderTour:
    if isinstance(backend, NativeEncoder):
        return EncoderTour(backend, spec, config.model_dir)
    assert isinstance(backend, NativeBackend | ContinuousBackend | StaticBackend)
    probe = Probe(forwarding(backend), Vocabulary.load(config.model_dir))
    if isinstance(backend, NativeBackend):
        return NativeTour(probe, backend)
    return LibraryTour(probe, backend, buckets(spec, config))


class _Judge:
    def __init__(self, journal: Journal, config: ShardConfig, allowed: float) -> None:
        self.first_difference: Difference | None = None
        self._seconds, self.tolerance = journal.seconds, allowed
        self._errors: dict[str, float] = {}
        places = [place for each in journal.observations for _, place, _ in each.rows]
        expected = expected_logits(config, places)
        for each in journal.observations:
            errors = [(relative_error(row, next(expected)), slot, at.position) for slot, at, row in each.rows]
            own_slot, own_position = each.worst_at or (None, None)
            error, slot, position = max(errors, default=(each.own_error, own_slot, own_position))
            if error > self.tolerance and self.first_difference is None:
                # One that has not been seen to work is the likeliest.
                graph, *others = sorted(each.graphs, key=self._errors.__contains__)
                self.first_difference = Difference(
                    graph=graph,
                    other_suspects=others,
                    action=each.action,
                    slot=slot,
                    position=position,
                    error=_finite(error),
                )
            self._errors |= {name: max(self._errors.get(name, 0), error) for name in each.graphs}

    def result(self, graph: str, failure: Failure | None) -> GraphResult:
        seconds, error = self._seconds.get(graph, []), self._errors.get(graph)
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


def _finite(error: float | None) -> float | None:
    """JSON has no infinity."""
    return None if error is None or math.isinf(error) else float(f"{error:.3g}")
