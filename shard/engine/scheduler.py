"""Decides what the next forward computes. These functions change nothing and call no back end."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from shard.backends.base import ForwardSpan
from shard.engine.slots import Prefix


class Progress(Protocol):
    """A sequence in its slot, which holds the first `computed` tokens of its prompt and output."""

    slot: int
    computed: int
    adapter: int
    prompt: list[int]
    output: list[int]
    drafts: Sequence[int]  # guesses at the tokens after the output

    @property
    def is_scored(self) -> bool:
        """Whether the logits after every token of the prompt are needed."""


ProgressT = TypeVar("ProgressT", bound=Progress)


def schedule_step(sequences: Iterable[Progress]) -> list[ForwardSpan]:
    """Feed each sequence that is past its prompt its newest token and its drafts."""
    return [
        ForwardSpan(
            each.slot,
            each.computed,
            [each.output[-1], *each.drafts],
            1 + len(each.drafts),
            True,
            each.adapter,
        )
        for each in sequences
        if each.output
    ]


def nearest_first(sequences: Sequence[ProgressT], awaited: Mapping[int, Prefix]) -> list[ProgressT]:
    """By the tokens left until a prompt is finished: a sequence's own, or that of one which waits for it.

    `awaited` has, by slot, the prefix that a sequence waits for another to compute.
    """
    by_slot = {each.slot: each for each in sequences}
    left = {each.slot: len(each.prompt) - each.computed for each in sequences}
    for slot, prefix in awaited.items():
        if source := by_slot.get(prefix.slot):
            left[source.slot] = min(left[source.slot], len(by_slot[slot].prompt) - source.computed)
    return sorted(sequences, key=lambda each: left[each.slot])


def schedule_prompts(sequences: Iterable[Progress], budget: int, may_cut: bool) -> list[ForwardSpan]:
    """Up to `budget` prompt tokens, in the order given.

    Unless `may_cut`, a prompt is taken whole or passed over. A scored prompt has a forward to itself.
    """
    spans: list[ForwardSpan] = []
    for each in sequences:
        left = len(each.prompt) - each.computed
        count = min(left, budget) if may_cut else left
        if not 0 < count <= budget:
            continue
        if each.is_scored:
            return spans or [_piece(each, count, wanted=count)]
        spans.append(_piece(each, count, wanted=int(count == left)))
        budget -= count
    return spans


def _piece(sequence: Progress, count: int, wanted: int) -> ForwardSpan:
    start = sequence.computed
    return ForwardSpan(
        sequence.slot, start, sequence.prompt[start : start + count], wanted, False, sequence.adapter
    )
