"""Holds every loaded graph to the reference answers, so that a wrong device does not serve."""

from collections.abc import Callable, Iterator, Sequence

from loguru import logger

from shard.backends.base import Backend, Encoder, ForwardBackend, Rows
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.static import StaticBackend
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.encoder import NativeEncoder
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError
from shard.verify.answer_files import Arrays
from shard.verify.answers import DecoderAnswers
from shard.verify.comparison import Judge, decoder_tour
from shard.verify.encoder import EncoderTour
from shard.verify.library import LibraryTour
from shard.verify.native import NativeTour
from shard.verify.probe import Probe
from shard.verify.reference import Place
from shard.verify.report import Difference

_OVERRIDE = "--no-check-answers"
_REPORT = (
    "run `neuron-shard verify` with the same flags, and report what it prints. Another --neuron-engine or "
    "--dtype may be right."
)


def check_answers(config: ShardConfig, backend: Backend | ForwardBackend | Encoder, arrays: Arrays) -> Judge:
    """For a back end that has warmed up. It leaves all slots free."""
    tour, reference = _tour(config, backend, arrays)
    try:
        tour.run()
    except Exception as error:
        cause = error.cause if isinstance(error, SetupError) else str(error)
        raise SetupError(
            f"The graph {tour.journal.latest} failed on the probes for the reference answers. {cause}",
            error.fix if isinstance(error, SetupError) else _REPORT,
        ) from error
    if isinstance(tour.journal, Probe):
        tour.journal.backend.release_all()
    judge = Judge(tour.journal, reference, config)
    if judge.first_difference:
        raise _refusal(judge.first_difference, judge.tolerance, config)
    logger.info(
        f"{len(judge.errors)} graphs agree with the reference answers: the largest error is "
        f"{max(judge.errors.values(), default=0):.2g}, and rounding explains {judge.tolerance:.3g}"
    )
    if unreached := [name for name in tour.graphs if name not in judge.errors]:
        logger.warning(
            f"No short probe reaches {', '.join(unreached)}; `neuron-shard verify` checks those too"
        )
    return judge


def _tour(
    config: ShardConfig, backend: object, arrays: Arrays
) -> tuple[NativeTour | LibraryTour | EncoderTour, Callable[[Sequence[Place]], Iterator[Rows]]]:
    if isinstance(backend, NativeEncoder):
        tour = EncoderTour(backend, lambda length: (arrays[f"window.{length}"], arrays[f"scores.{length}"]))
        return tour, lambda places: iter(())
    assert isinstance(backend, NativeBackend | ContinuousBackend | StaticBackend)
    answers = DecoderAnswers(arrays)
    probe = Probe(backend, answers.texts(backend.capabilities.slots), answers.columns)
    return decoder_tour(backend, probe, config, ModelSpec.of(config), with_shortlist=False), answers.expected


def _refusal(first: Difference, allowed: float, config: ShardConfig) -> SetupError:
    found = "are not finite" if first.error is None else f"have an error of {first.error:.3g}"
    cause = (
        f"The graph {first.suspects} does not compute this model: after {first.action}, "
        f"its logits {found}, and rounding in {config.dtype} explains {allowed:.3g}"
    )
    if first.error is None and config.dtype == "float16":
        return SetupError(cause, f"use --dtype bfloat16, which does not overflow. {_OVERRIDE} serves anyway.")
    return SetupError(
        cause,
        f"{_REPORT} A device's rounding is not known, so if the error is small, {_OVERRIDE} serves anyway.",
    )
