"""The check that stands between a loaded model and a healthy endpoint that writes nonsense."""

import numpy as np

from shard.backends.base import Backend, Rows, Span
from shard.text import Vocabulary
from shard.types import SetupError

_PROMPT = "The capital of France is"
# The share of the logits' magnitude by which rounding can move them. A broken slot moves them by far more.
_ROUNDING = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.08}


def check_slots(backend: Backend, vocabulary: Vocabulary) -> None:
    """Prefill one prompt in every slot and decode a token: all slots must give the same finite logits."""
    capabilities = backend.capabilities
    room = min(capabilities.max_prompt_tokens, capabilities.slot_length - 1)
    prompt = [token % capabilities.vocab_size for token in vocabulary.encode(_PROMPT)[:room]]
    slots = range(capabilities.slots)
    logits = backend.prefill([Span(slot, 0, prompt) for slot in slots])
    _compare(logits, "prefill", capabilities.dtype)
    token = int(logits[0].argmax())
    _compare(
        backend.decode([Span(slot, len(prompt), [token]) for slot in slots]), "decode", capabilities.dtype
    )
    for slot in slots:
        backend.release(slot)


def _compare(rows: Rows, stage: str, dtype: str) -> None:
    logits = np.asarray(rows)
    broken = np.flatnonzero(~np.isfinite(logits).all(axis=1)).tolist()
    if broken:
        fix = "use --dtype bfloat16, which does not overflow." if dtype == "float16" else None
        raise SetupError(
            f"The self-check found non-finite logits in slots {broken} after a {stage}",
            fix or "check the checkpoint for NaN weights, then compile it again.",
        )
    usual = np.median(logits, axis=0)
    tolerance = _ROUNDING[dtype] * max(float(np.abs(usual).max()), 1.0)
    gaps = np.array([np.abs(row - usual).max() for row in logits])
    if gaps.max() > tolerance:
        odd = np.flatnonzero(gaps > tolerance).tolist()
        raise SetupError(
            f"The self-check gave every slot one prompt, and slots {odd} disagree after a {stage}: "
            f"logits differ by {gaps.max():.3g}, and rounding explains {tolerance:.3g}",
            "compile with another --max-batch-size (try a power of two), or with another SDK release.",
        )
