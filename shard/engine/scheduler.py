"""Decides what the next forward computes, and gets the blocks for it. Nothing here calls a back end."""

from collections.abc import Iterable
from typing import NamedTuple

from loguru import logger

from shard.backends.base import SCORED_ROWS, Capabilities, ForwardSpan
from shard.config import ShardConfig
from shard.engine.cache import Cache
from shard.engine.sequence import Sequence

Work = dict[Sequence, ForwardSpan]


class Features(NamedTuple):
    """Those of the scheduler that are on: asked for, and allowed by the back end."""

    prefix_caching: bool = False
    chunk_tokens: int = 0  # of prompts for each step; 0 computes every prompt within its Prefill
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
            if asked.prefix_caching and not capabilities.pool:
                logger.warning("Serving without --prefix-caching: this engine has no pool of blocks")
            reuses = asked.prefix_caching and capabilities.pool is not None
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


def schedule_step(sequences: Iterable[Sequence], cache: Cache, drafts: int) -> Work:
    """Feed each sequence its newest token and its drafts. Nobody gives up blocks for a guess."""
    work = {}
    for each in [each for each in sequences if cache.grow(each, len(each.tokens) - each.computed)]:
        tokens = each.tokens[each.computed :].tolist()
        room = drafts and min(drafts + 1, cache.span_end(each) - each.computed) - len(tokens)
        guesses = each.draft(room) if drafts else ()
        if guesses and not cache.grow(each, len(tokens) + len(guesses), may_preempt=False):
            guesses = ()
        work[each] = cache.span(each, [*tokens, *guesses], 1 + len(guesses), True)
    return work


def following_step(work: Work, cache: Cache) -> list[ForwardSpan]:
    """What `schedule_step` will give after `work` if nobody joins, stops or drafts, with any tokens."""
    spans = []
    for each, span in work.items():
        if each.tokens_left > 1 and cache.is_resident(each):
            if not (span.wanted and cache.grow(each, len(span.tokens) + 1, may_preempt=False)):
                return []
            if not cache.swaps_states(span):
                return []
            start, (source, target) = span.start + len(span.tokens), span.states
            spans.append(
                ForwardSpan(
                    each.slot, start, [0], 1, True, each.adapter, each.tables, (target, source), span.is_long
                )
            )
    return spans


def in_turn(sequences: Iterable[Sequence], cache: Cache, nearest_first: bool) -> list[Sequence]:
    """Those with a prompt to compute, in the order given or by the tokens that they have left.

    Of several that go on with the same block, the first computes it, and has the turns of all.
    """
    keys = {each: cache.catch_up(each) for each in sequences if cache.is_resident(each)}
    leaders = {key: each for each, key in reversed(keys.items())}
    order = sorted(keys, key=lambda each: len(each.tokens) - each.computed) if nearest_first else keys
    return list(dict.fromkeys(leaders[keys[each]] for each in order))


def schedule_prompts(
    sequences: Iterable[Sequence], cache: Cache, budget: int, most: int, may_cut: bool
) -> Work:
    """Up to `budget` prompt tokens, in the order given, and of those `most` in this forward.

    Unless `may_cut`, a prompt is taken only if the budget finishes it. A scored one has a forward to itself.
    """
    work: Work = {}
    for each in sequences:
        start, left = each.computed, len(each.tokens) - each.computed
        count = min(each.piece_end - start, cache.span_end(each) - start, budget, most)
        if each.is_scoring and cache.pool.states:  # a longer one takes several forwards from the same state
            count = min(count, SCORED_ROWS)
        if count < 1 or not (may_cut or left <= budget):
            continue
        if each.is_scoring and work:
            break
        if not cache.grow(each, count):
            continue
        tokens = each.tokens[start : start + count].tolist()
        work[each] = cache.span(each, tokens, int(count == left), False)
        if each.is_scoring:
            break
        budget, most = budget - count, most - count
    return work
