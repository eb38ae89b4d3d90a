"""Refuses the calls that a back end would get silently wrong."""

from collections.abc import Sequence

from shard.backends.base import SCORED_ROWS, Capabilities, ForwardSpan, Span


def check_spans(spans: Sequence[Span] | Sequence[ForwardSpan], capabilities: Capabilities) -> None:
    """A repeated slot, or a write out of range."""
    if len({span.slot for span in spans}) != len(spans):
        raise ValueError(f"a slot is named twice in {[span.slot for span in spans]}")
    for span in spans:
        slot, start, tokens = span[:3]
        if not 0 <= slot < capabilities.slots:
            raise ValueError(f"slot {slot} is not one of the {capabilities.slots} slots")
        # A request that gave up its blocks comes back with its output as a part of its prompt.
        limit = capabilities.slot_length if start or capabilities.pool else capabilities.max_prompt_tokens
        if not 0 <= start < start + len(tokens) <= limit:
            raise ValueError(f"{len(tokens)} tokens from position {start} do not fit in {limit} positions")


def check_prompts(spans: Sequence[Span], capabilities: Capabilities) -> None:
    check_spans(spans, capabilities)
    if late := [span for span in spans if span.start]:
        raise ValueError(f"a prompt fills slot {late[0].slot} from position 0, not from {late[0].start}")


def check_tokens(spans: Sequence[ForwardSpan], limits: Capabilities) -> None:
    tokens = [token for span in spans for token in span.tokens]
    if min(tokens) < 0 or max(tokens) >= limits.vocab_size:
        raise ValueError(f"a token is outside the vocabulary of {limits.vocab_size}")


def check_forward(spans: Sequence[ForwardSpan], limits: Capabilities) -> None:
    """What the blocks hold is the caller's affair."""
    if not spans:
        raise ValueError("a call needs at least one slot")
    check_spans(spans, limits)
    check_tokens(spans, limits)
    groups, size = (limits.pool.groups, limits.pool.block_size) if limits.pool else ((), 1)
    if states := limits.pool.states if limits.pool else 0:
        written = {span.states[1] for span in spans}
        if len(written) < len(spans) or any(span.states[0] in written for span in spans):
            raise ValueError(f"a state is written twice, or read and written, in {[s.states for s in spans]}")
    for slot, start, tokens, wanted, _, adapter, tables, (source, target), _ in spans:
        if not 0 <= wanted <= min(len(tokens), SCORED_ROWS):
            raise ValueError(f"slot {slot} wants {wanted} rows from {len(tokens)} tokens")
        if not 0 <= adapter <= max(len(limits.adapters), limits.adapter_room):
            raise ValueError(f"slot {slot} asks for adapter {adapter}, which is not loaded")
        if states and not (0 <= source <= states and 0 < target <= states):
            raise ValueError(f"slot {slot} goes from state {source} to {target}, and there are {states}")
        end = (start + len(tokens) - 1) // size + 1
        if len(tables) != len(groups):
            raise ValueError(f"slot {slot} has {len(tables)} tables for {len(groups)} groups of blocks")
        for table, (window, count) in zip(tables, groups, strict=True):
            used = table[max(start - window + 1, 0) // size if window else 0 : end]
            if len(table) < end or min(used) < 1 or max(used) > count:
                raise ValueError(f"slot {slot} lacks a block for a position up to {start + len(tokens) - 1}")
