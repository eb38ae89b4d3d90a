"""The check that stands between a loaded model and a healthy endpoint that writes nonsense.

It needs no reference. It computes the same logits in several ways, and all must agree.
"""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Protocol, runtime_checkable

import numpy as np

from shard.backends.base import Backend, ForwardBackend, ForwardSpan, Logits, Rows
from shard.backends.by_slot import BySlot
from shard.text import Vocabulary
from shard.types import SetupError

_PROMPT = "The capital of France is"
# The share of the logits' magnitude by which rounding can move them. A broken slot moves them by far more.
_ROUNDING = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.08}
_BETWEEN_GRAPHS = 2  # times as much, since two graphs round in different places
_VERIFY = "run `neuron-shard verify` with the same flags, and report what it prints."


@runtime_checkable
class HasCheckedBuckets(Protocol):
    """A back end whose longer prompt graphs run code that a short prompt never reaches."""

    checked_buckets: Sequence[int]

    def fill_bucket(self, slot: int, tokens: Sequence[int]) -> Rows:
        """Prefill as many tokens as a bucket holds, even more than a prompt may have."""


def check_slots(loaded: Backend | ForwardBackend, vocabulary: Vocabulary) -> None:
    """Prefill one prompt in every slot and decode a token: all slots must give the same finite logits.

    Appending, mixing, sharing and long buckets are checked too, where the back end has them.
    """
    backend, capabilities = BySlot(loaded), loaded.capabilities
    room = min(capabilities.max_prompt_tokens, capabilities.slot_length - 1)
    prompt = [token % capabilities.vocab_size for token in vocabulary.encode(_PROMPT)[:room]]
    slots, dtype = backend.slots_for(len(prompt) + 1), capabilities.dtype
    after_prompt = _agreed(
        backend.forward([ForwardSpan(slot, 0, prompt) for slot in slots]), "prefill", dtype
    )
    token = int(after_prompt.argmax())
    after_token = _agreed(
        backend.forward([ForwardSpan(slot, len(prompt), [token], is_step=True) for slot in slots]),
        "decode",
        dtype,
    )
    if capabilities.appends:
        _check_continuing(backend, slots[-1], prompt, token, after_prompt, after_token)
    if capabilities.pool:
        _check_sharing(backend, prompt)
    backend.release_all()
    if isinstance(loaded, HasCheckedBuckets):
        for width in loaded.checked_buckets:
            _check_bucket(loaded, backend, list(islice(cycle(prompt), width)))


def _check_continuing(
    backend: BySlot, last: int, prompt: list[int], token: int, after_prompt: Rows, after_token: Rows
) -> None:
    """Every slot up to the `last` holds the prompt when this starts."""
    capabilities, length, half = backend.capabilities, len(prompt), len(prompt) // 2
    if not half:
        return

    def expect(spans: list[ForwardSpan], expected: list[Rows], way: str) -> None:
        rows = backend.forward(spans)
        for row, usual in enumerate(expected):
            _check_same(
                rows[row], usual, capabilities.dtype, f"{way} and a plain prefill and decode", _VERIFY
            )

    # Other tokens go first, or a write that went nowhere would leave the right ones behind.
    backend.forward([ForwardSpan(last, 0, [(old + 1) % capabilities.vocab_size for old in prompt], 0)])
    backend.forward([ForwardSpan(last, 0, prompt[:half], 0)])
    step, rest = ForwardSpan(last, length, [token], is_step=True), ForwardSpan(last, half, prompt[half:])
    expect([rest], [after_prompt], "a prompt in two pieces")
    expect([step], [after_token], "a step after a prompt in two pieces")
    if capabilities.max_drafts:
        drafted = ForwardSpan(last, length - 1, [prompt[-1], token], 2, is_step=True)
        expect([drafted], [after_prompt, after_token], "a step with a drafted token")
    if last and capabilities.pool:
        expect(
            [step._replace(slot=0), rest], [after_token, after_prompt], "a step beside a piece of a prompt"
        )


def _check_sharing(backend: BySlot, prompt: list[int]) -> None:
    """A block that two requests read gives both what its writer had."""
    size, capabilities = backend.pool.block_size, backend.capabilities
    if capabilities.slots < 2 or size >= capabilities.slot_length or 3 * size > backend.pool.tokens:
        return
    backend.release_all()
    *block, token = islice(cycle(prompt), size + 1)
    usual = backend.forward([ForwardSpan(0, 0, [*block, token])])[0].copy()
    backend.share(0, 1, size)
    rows = backend.forward([ForwardSpan(slot, size, [token], is_step=True) for slot in (0, 1)])
    for row in (0, 1):
        _check_same(rows[row], usual, capabilities.dtype, "a shared block and a plain prefill", _VERIFY)


def _check_bucket(buckets: HasCheckedBuckets, backend: ForwardBackend, tokens: list[int]) -> None:
    """The decode graph computes the last token again, with attention of its own."""
    width = len(tokens)
    prefilled = buckets.fill_bucket(0, tokens).copy()
    decoded = backend.forward([ForwardSpan(0, width - 1, tokens[-1:], is_step=True)])[0]
    backend.release(0)
    _check_same(
        prefilled,
        decoded,
        "bfloat16",  # a kernel may compute in it, whatever its operands are
        f"the graph for prompts of {width} tokens and the decode graph",
        "make --max-total-tokens a multiple of 512 or less than 4096, or use --neuron-engine native.",
    )


def _check_same(row: Rows, usual: Rows, dtype: str, ways: str, fix: str) -> None:
    gap, tolerance = float(np.abs(row - usual).max()), _BETWEEN_GRAPHS * _tolerance(usual, dtype)
    if not gap <= tolerance < np.inf:  # NaN fails too
        raise SetupError(
            f"The self-check found that {ways} disagree: "
            f"logits differ by {gap:.3g}, and rounding explains {tolerance:.3g}",
            fix,
        )


def _agreed(rows: Logits, stage: str, dtype: str) -> Rows:
    """The logits that all slots gave."""
    logits = rows if isinstance(rows, np.ndarray) else np.stack([rows[at] for at in range(len(rows))])
    broken = np.flatnonzero(~np.isfinite(logits).all(axis=1)).tolist()
    if broken:
        fix = "use --dtype bfloat16, which does not overflow." if dtype == "float16" else None
        raise SetupError(
            f"The self-check found non-finite logits in slots {broken} after a {stage}",
            fix or "check the checkpoint for NaN weights, then compile it again.",
        )
    usual: Rows = np.median(logits, axis=0)
    tolerance = _tolerance(usual, dtype)
    gaps = np.array([np.abs(row - usual).max() for row in logits])
    if gaps.max() > tolerance:
        odd = np.flatnonzero(gaps > tolerance).tolist()
        raise SetupError(
            f"The self-check gave every slot one prompt, and slots {odd} disagree after a {stage}: "
            f"logits differ by {gaps.max():.3g}, and rounding explains {tolerance:.3g}",
            "compile with another --max-batch-size (try a power of two), or with another SDK release.",
        )
    return usual


def _tolerance(logits: Rows, dtype: str) -> float:
    return _ROUNDING[dtype] * max(float(np.abs(logits).max()), 1.0)
