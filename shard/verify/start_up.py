"""Holds every loaded graph to the reference answers, so that a wrong device does not serve."""

from loguru import logger

from shard.backends.base import Backend, Encoder, ForwardBackend
from shard.backends.neuron.library.continuous import ContinuousBackend
from shard.backends.neuron.library.static import StaticBackend
from shard.backends.neuron.native.backend import NativeBackend
from shard.backends.neuron.native.encoder import NativeEncoder
from shard.backends.whole_prompts import forwarding
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError
from shard.verify.answer_files import Arrays
from shard.verify.answers import DecoderAnswers
from shard.verify.comparison import Judge, decoder_tour
from shard.verify.encoder import EncoderTour
from shard.verify.probe import Probe
from shard.verify.report import Difference, tolerance

_OVERRIDE = "--no-check-answers"


def check_answers(config: ShardConfig, backend: Backend | ForwardBackend | Encoder, arrays: Arrays) -> Judge:
    """For a back end that has warmed up. It leaves all slots free."""
    spec = ModelSpec.of(config)
    allowed = tolerance(config, spec)
    if isinstance(backend, NativeEncoder):
        encoding = EncoderTour(
            backend, lambda length: (arrays[f"window.{length}"], arrays[f"scores.{length}"])
        )
        encoding.run()
        judge = Judge(encoding.journal, lambda places: iter(()), allowed)
    else:
        assert isinstance(backend, NativeBackend | ContinuousBackend | StaticBackend)
        answers = DecoderAnswers(arrays)
        probe = Probe(forwarding(backend), answers.texts(backend.capabilities.slots), answers.columns)
        decoder_tour(backend, probe, config, spec, with_shortlist=False).run()
        for slot in probe.slots:
            probe.backend.release(slot)
        judge = Judge(probe, answers.expected, allowed)
    if judge.first_difference:
        raise _refusal(judge.first_difference, allowed, config)
    logger.info(
        f"{len(judge.errors)} graphs agree with the reference answers: the largest error is "
        f"{max(judge.errors.values(), default=0):.2g}, and rounding explains {allowed:.3g}"
    )
    return judge


def _refusal(first: Difference, allowed: float, config: ShardConfig) -> SetupError:
    others = f" (or {', '.join(first.other_suspects)}, in the same call)" if first.other_suspects else ""
    found = "are not finite" if first.error is None else f"have an error of {first.error:.3g}"
    cause = (
        f"The graph {first.graph}{others} does not compute this model: after {first.action}, "
        f"its logits {found}, and rounding in {config.dtype} explains {allowed:.3g}"
    )
    if first.error is None and config.dtype == "float16":
        return SetupError(cause, f"use --dtype bfloat16, which does not overflow. {_OVERRIDE} serves anyway.")
    return SetupError(
        cause,
        "run `neuron-shard verify` with the same flags, and report what it prints. Another "
        "--neuron-engine or --dtype may be right. A device's rounding is not known, so if the error "
        f"is small, {_OVERRIDE} serves anyway.",
    )
