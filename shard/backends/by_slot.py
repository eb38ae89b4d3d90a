"""Lets a check write into any back end's slots, with no engine to give out the blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from shard.backends.base import Backend, ForwardBackend, ForwardSpan, Logits
from shard.backends.guard import check_spans
from shard.backends.pool import FORWARD_TOKENS, NO_BLOCK, NO_STATE, Pool
from shard.backends.whole_prompts import forwarding

_NO_POOL = Pool(1, 0, ())
_OWN_STATES = 3  # of a slot: the latest, one to wind back to, and one to write


class BySlot:
    """A ForwardBackend whose spans need no tables. Each slot gets blocks as it grows.

    Where the cache cannot go on from a span's start, the slot's earlier tokens are computed again: from an
    earlier recurrent state, or all of them if the slot has become long or short.
    """

    def __init__(self, backend: Backend | ForwardBackend) -> None:
        self.backend, self.capabilities = forwarding(backend), backend.capabilities
        self.pool = self.capabilities.pool or _NO_POOL
        self._tables: dict[int, tuple[list[int], ...]] = {}
        self._lengths: dict[int, int] = {}  # of each slot, or while its span is placed, that span's start
        self._tokens: dict[int, list[int]] = defaultdict(list)
        # The latest of each slot, each after its position.
        self._states: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._long_slots: set[int] = set()
        self._holders = [Counter[int]() for _ in self.pool.groups]
        # From both ends of the pool by turns, so that few tokens reach its highest addresses too.
        self._free = [
            sorted(range(1, count + 1), key=lambda block: -min(block - 0.5, count + 1 - block))
            for _, count in self.pool.groups
        ]

    def warmup(self) -> None:
        self.backend.warmup()
        self.release_all()

    def forward(self, spans: Sequence[ForwardSpan]) -> Logits:
        return self.backend.forward(self.placed(spans))

    def placed(self, spans: Sequence[ForwardSpan]) -> list[ForwardSpan]:
        """With their tables. Each slot forgets the blocks beyond its span."""
        check_spans(spans, self.capabilities)
        for span in spans if self.pool.states or self.pool.short_length else ():
            self._catch_up(span)
        return self._placed(spans)

    def is_long(self, span: ForwardSpan) -> bool:
        return 0 < self.pool.short_length < span.start + len(span.tokens)

    def _catch_up(self, span: ForwardSpan) -> None:
        slot, earlier = span.slot, self._tokens[span.slot][: span.start]
        if len(earlier) < span.start:
            raise ValueError(f"slot {slot} does not hold {span.start} tokens")
        if self.is_long(span) != (slot in self._long_slots):
            self._long_slots ^= {slot}
            for piece in _pieces(span, earlier, 0):
                self.backend.forward(self._placed([piece]))
        elif self.pool.states:  # its blocks stay, since they may be shared, and get what they have again
            self._cut(slot, span.start)
            for piece in _pieces(
                span, earlier, max((position for position, _ in self._states[slot]), default=0)
            ):
                self.backend.forward([self._completed(piece)])

    def _placed(self, spans: Sequence[ForwardSpan]) -> list[ForwardSpan]:
        size = self.pool.block_size
        for span in spans:
            self._cut(span.slot, span.start)
            for holders, table in zip(self._holders, self._tables[span.slot], strict=True):
                if len(table) * size < span.start:
                    raise ValueError(f"slot {span.slot} does not hold {span.start} tokens")
                if span.start % size and holders[table[-1]] > 1:
                    raise ValueError(f"slot {span.slot} cannot write into a block that it shares")
        for span in spans:
            for group, table in enumerate(self._tables[span.slot]):
                while len(table) * size < span.start + len(span.tokens):
                    table.append(self._take(group))
        self._lengths |= {span.slot: span.start + len(span.tokens) for span in spans}
        return list(map(self._completed, spans))

    def _completed(self, span: ForwardSpan) -> ForwardSpan:
        slot, states = span.slot, self._states[span.slot]
        self._tokens[slot][span.start : (end := span.start + len(span.tokens))] = span.tokens
        if self.pool.states:
            del states[: 1 - _OWN_STATES]
            own = {slot * _OWN_STATES + 1 + at for at in range(_OWN_STATES)} - {state for _, state in states}
            span = span._replace(states=(states[-1][1] if states else NO_STATE, min(own)))
            states.append((end, min(own)))
        return span._replace(tables=tuple(map(list, self._tables[slot])), is_long=slot in self._long_slots)

    def share(self, source: int, target: int, length: int) -> int:
        """Give `target` the full blocks among the first `length` tokens of `source`. Returns its length."""
        self.release(target)
        count = length // self.pool.block_size
        self._tables[target] = tuple(table[:count] for table in self._tables[source])
        for holders, table in zip(self._holders, self._tables[target], strict=True):
            holders.update(filter(None, table))
        self._lengths[target] = count * self.pool.block_size
        self._tokens[target] = self._tokens[source][: self._lengths[target]]
        self._long_slots = self._long_slots - {target} | ({target} if source in self._long_slots else set())
        return self._lengths[target]

    def can_rewind(self, slot: int, length: int) -> bool:
        """Whether the slot still has all the blocks that a span from that position reads."""
        return all(
            NO_BLOCK not in table[self._behind(group, length) : self.pool.blocks_for(length)]
            for group, table in enumerate(self._tables.get(slot, ()))
        )

    def slots_for(self, length: int, beside: int = 0) -> range:
        """Those that can hold so many tokens each, while the pool also holds a text of `beside` tokens."""
        pool, slots = self.pool, range(self.capabilities.slots)
        blocks = pool.tokens // pool.block_size - pool.blocks_for(beside)
        return slots[: blocks // pool.blocks_for(length)] if pool.groups else slots

    def release(self, slot: int) -> None:
        self._cut(slot, 0)
        self.backend.release(slot)

    def release_all(self) -> None:
        for slot in range(self.capabilities.slots):
            self.release(slot)

    def _cut(self, slot: int, length: int) -> None:
        self._lengths[slot] = length
        del self._tokens[slot][length:]
        self._states[slot] = [
            (position, state) for position, state in self._states[slot] if position <= length
        ]
        for group, table in enumerate(self._tables.setdefault(slot, tuple([] for _ in self._free))):
            while len(table) > self.pool.blocks_for(length):
                self._drop(group, table.pop())

    def _take(self, group: int) -> int:
        """A window's blocks are kept for as long as there is room, so that a slot can be wound back."""
        free = self._free[group]
        while not free:
            unread = (
                (place, slot)
                for slot, tables in self._tables.items()
                for place in range(self._behind(group, self._lengths[slot]))
                if tables[group][place] != NO_BLOCK
            )
            if not (oldest := min(unread, default=None)):
                raise ValueError(f"the slots need more than the pool's {self.pool.tokens} tokens")
            table = self._tables[oldest[1]][group]
            self._drop(group, table[oldest[0]])
            table[oldest[0]] = NO_BLOCK
        self._holders[group][free[-1]] = 1
        return free.pop()

    def _behind(self, group: int, position: int) -> int:
        """The blocks that no token from that position on reads."""
        window = self.pool.groups[group].window
        return max(position - window + 1, 0) // self.pool.block_size if window else 0

    def _drop(self, group: int, block: int) -> None:
        if block != NO_BLOCK:
            self._holders[group][block] -= 1
            if not self._holders[group][block]:
                del self._holders[group][block]
                self._free[group].append(block)


def _pieces(span: ForwardSpan, earlier: list[int], first: int) -> Iterator[ForwardSpan]:
    """What lies before a span, from the `first` position on."""
    for start in range(first, span.start, FORWARD_TOKENS):
        yield ForwardSpan(span.slot, start, earlier[start : start + FORWARD_TOKENS], 0, False, span.adapter)
