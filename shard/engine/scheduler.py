"""Decides what the next forward computes. Nothing here changes a sequence or calls a back end."""

from collections.abc import Iterable
from typing import NamedTuple

from loguru import logger

from shard.backends.base import Capabilities, ForwardSpan
from shard.config import ShardConfig
from shard.engine.sequence import Sequence


class Features(NamedTuple):
    """Those of the scheduler that are on: asked for, and allowed by the back end."""

    prefix_caching: bool = False
    chunk_tokens: int = 0  # of prompts between two steps; 0 computes every prompt within its Prefill
    drafts: int = 0

    @classmethod
    def granted(cls, config: ShardConfig, capabilities: Capabilities) -> "Features":
        """Logs, in one line, what was asked for and is not to be had."""
        asked = cls(config.prefix_caching, config.prefill_chunk_tokens, config.speculate)
        if capabilities.appends:
            if asked.drafts > capabilities.max_drafts:
                logger.warning(
                    f"--speculate is {asked.drafts}, and this engine verifies at most "
                    f"{capabilities.max_drafts} drafts a step"
                )
            if asked.prefix_caching and not capabilities.copies:
                logger.warning("Serving without --prefix-caching: this engine cannot copy between slots")
            reuses = asked.prefix_caching and capabilities.copies
            return cls(reuses, asked.chunk_tokens, min(asked.drafts, capabilities.max_drafts))
        flags = ("--prefix-caching", "--prefill-chunk-tokens", "--speculate")
        if refused := [flag for flag, value in zip(flags, asked, strict=True) if value]:
            other = "The native Neuron engine" if config.backend == "neuron" else "The batched CPU decoder"
            logger.log(
                "WARNING" if asked.drafts else "INFO",  # the other two are on by default
                f"Serving without {', '.join(refused)}: this model's engine computes only whole prompts and "
                f"one token a step. {other} has these features, for the families that it knows",
            )
        return cls()


def schedule_step(sequences: Iterable[Sequence]) -> dict[Sequence, ForwardSpan]:
    """Feed each sequence its newest token and its drafts."""
    return {
        each: ForwardSpan(
            each.slot,
            each.computed,
            [each.output[-1], *each.drafts],
            1 + len(each.drafts),
            True,
            each.adapter,
        )
        for each in sequences
    }


def nearest_first(sequences: list[Sequence]) -> list[Sequence]:
    """By the tokens left until a prompt is finished: a sequence's own, or that of one which waits for it."""
    by_slot = {each.slot: each for each in sequences}
    left = {each.slot: len(each.prompt) - each.computed for each in sequences}
    for each in sequences:
        if each.awaited and (source := by_slot.get(each.awaited.slot)):
            left[source.slot] = min(left[source.slot], len(each.prompt) - source.computed)
    return sorted(sequences, key=lambda each: left[each.slot])


def schedule_prompts(
    sequences: Iterable[Sequence], budget: int, may_cut: bool
) -> dict[Sequence, ForwardSpan]:
    """Up to `budget` prompt tokens, in the order given, of those that wait for no prefix.

    Unless `may_cut`, a prompt is taken whole or passed over. A scored prompt has a forward to itself.
    """
    work: dict[Sequence, ForwardSpan] = {}
    for each in sequences:
        start, left = each.computed, len(each.prompt) - each.computed
        count = min(left, budget) if may_cut else left
        if each.awaited or not 0 < count <= budget:
            continue
        span = ForwardSpan(
            each.slot, start, each.prompt[start : start + count], int(count == left), False, each.adapter
        )
        if each.is_scored:
            return work or {each: span}
        work[each] = span
        budget -= count
    return work
