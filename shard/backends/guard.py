"""Refuses the calls that a back end would get silently wrong."""

from collections.abc import Sequence

from shard.backends.base import Capabilities, ForwardSpan, Span


def check_spans(spans: Sequence[Span] | Sequence[ForwardSpan], capabilities: Capabilities) -> None:
    """A repeated slot, or a write out of range."""
    if len({span.slot for span in spans}) != len(spans):
        raise ValueError(f"a slot is named twice in {[span.slot for span in spans]}")
    for span in spans:
        slot, start, tokens = span[:3]
        _check_slot(slot, capabilities)
        limit = capabilities.slot_length if start else capabilities.max_prompt_tokens
        if not 0 <= start < start + len(tokens) <= limit:
            raise ValueError(f"{len(tokens)} tokens from position {start} do not fit in {limit} positions")


def check_prompts(spans: Sequence[Span], capabilities: Capabilities) -> None:
    check_spans(spans, capabilities)
    if late := [span for span in spans if span.start]:
        raise ValueError(f"a prompt fills slot {late[0].slot} from position 0, not from {late[0].start}")


class Guard:
    """It counts each slot's tokens only to refuse a gap. A refused call changes nothing."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._lengths = [0] * capabilities.slots

    def forward(self, spans: Sequence[ForwardSpan]) -> None:
        limits = self._capabilities
        if not spans:
            raise ValueError("a call needs at least one slot")
        check_spans(spans, limits)
        for slot, start, tokens, wanted, is_step, adapter in spans:
            self._check_holds(slot, start)
            if not 0 <= wanted <= len(tokens):
                raise ValueError(f"slot {slot} wants {wanted} rows from {len(tokens)} tokens")
            if not 0 <= adapter <= len(limits.adapters):
                raise ValueError(f"slot {slot} asks for adapter {adapter}, which is not loaded")
            if is_step != spans[0].is_step:
                raise ValueError("the spans of one call are all steps or all pieces of prompts")
            if min(tokens) < 0 or max(tokens) >= limits.vocab_size:
                raise ValueError(f"a token for slot {slot} is outside the vocabulary of {limits.vocab_size}")
        for span in spans:
            self._lengths[span.slot] = span.start + len(span.tokens)

    def copy(self, source: int, target: int, length: int) -> None:
        _check_slot(source, self._capabilities)
        _check_slot(target, self._capabilities)
        self._check_holds(source, length)
        self._lengths[target] = length

    def release(self, slot: int) -> None:
        self._lengths[slot] = 0

    def _check_holds(self, slot: int, count: int) -> None:
        if not 0 <= count <= self._lengths[slot]:
            raise ValueError(f"slot {slot} holds {self._lengths[slot]} tokens, not {count}")


def _check_slot(slot: int, capabilities: Capabilities) -> None:
    if not 0 <= slot < capabilities.slots:
        raise ValueError(f"slot {slot} is not one of the {capabilities.slots} slots")
