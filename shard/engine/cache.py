"""The one owner of the KV cache: which tokens lie in which block. A back end only holds the memory.

A sequence has a slot from its arrival to its end, and blocks while it is *resident*. A full block is shared
by all sequences with the same start, and stays for later ones until its room is needed. Where blocks are
short, the order of arrival decides: a sequence waits only for older ones, and takes those of newer ones.

With recurrent layers, a sequence can go on only from a block after which a state was saved.
"""

import heapq
from collections.abc import Collection, Hashable, Iterable
from itertools import dropwhile, takewhile

from shard.backends.base import ForwardSpan
from shard.backends.pool import NO_BLOCK, NO_STATE, Pool
from shard.engine.blocks import Blocks
from shard.engine.leases import Lease, Match, Survey, adapter_mark
from shard.engine.prefixes import Node, Prefixes
from shard.engine.sequence import Sequence
from shard.engine.states import States
from shard.types import Room

_MOST_PASSED_OVER = 3  # waiting sequences that a newer one may overtake, which bounds the search
_UNPAGED = Pool(1 << 62, 0, ())  # each slot has memory of its own


class Cache:
    """A sequence's blocks hold the first `computed` of its tokens. One thread at a time may call."""

    def __init__(self, pool: Pool | None, slots: int, reuses: bool) -> None:
        self.pool = pool or _UNPAGED
        self.prompt_tokens = self.reused_tokens = self.preemptions = 0  # since the start
        self.groups = [Blocks(group.blocks) for group in self.pool.groups]
        self._size, self._reuses = self.pool.block_size, reuses
        self.states = Blocks(self.pool.states)
        self._prefixes = Prefixes(self.groups, self.states)
        self._survey = Survey(self.pool, self.groups, self._prefixes, reuses)
        self._states = States(self.states, self._prefixes) if self.pool.states else None
        self._slots, self._free_slots = slots, list(range(slots))
        self._longest = 0  # in blocks, of any sequence so far
        self._leases: dict[Sequence, Lease | None] = {}  # the oldest first
        self._may_admit = False  # whether anything has changed since a sequence last had to wait
        self.waiting = 0  # sequences that are not resident

    @property
    def running(self) -> Collection[Sequence]:
        return self._leases.keys()

    @property
    def tokens_in_use(self) -> int:
        """Of the pool's, by its fullest group."""
        return max((len(each.holders) * self.pool.tokens // each.count for each in self.groups), default=0)

    def room(self) -> Room | None:
        if not self.groups:
            return None
        spare = [each.available for each in self.groups]
        for sequence, lease in self._leases.items():
            if lease and not sequence.is_stepping:
                spare = [
                    left - need
                    for left, need in zip(spare, self._survey.lacking(sequence, lease), strict=True)
                ]
        shares = (
            left * self.pool.tokens // each.count for left, each in zip(spare, self.groups, strict=True)
        )
        return Room(min(shares), self.waiting > 0)

    def is_resident(self, sequence: Sequence) -> bool:
        return self._leases.get(sequence) is not None

    def acquire(self, sequences: Iterable[Sequence]) -> None:
        """Give a slot to each that has none."""
        for sequence in sequences:
            if sequence not in self._leases:
                sequence.slot, self._leases[sequence] = heapq.heappop(self._free_slots), None
                self.prompt_tokens += len(sequence.prompt)
                self.waiting, self._may_admit = self.waiting + 1, True

    def admit(self) -> None:
        """Make those resident whose tokens fit beside the older ones', each with all that it can reuse."""
        if not (self.waiting and self._may_admit):
            return
        self._may_admit, passed_over, has_older = False, 0, False
        newer = dropwhile(bool, self._leases.values())  # than a waiting one, which may take their blocks
        takeable = {lease: self._survey.held_alone(lease) for lease in newer if lease}
        room = [
            each.available + sum(own[at] for own in takeable.values()) for at, each in enumerate(self.groups)
        ]
        for sequence, lease in list(self._leases.items()):
            if lease:
                needs = self._survey.lacking(sequence, lease)
                needs = [
                    need + own for need, own in zip(needs, takeable.get(lease, [0] * len(room)), strict=True)
                ]
            else:
                lease = self._survey.new_lease(sequence)
                match = self._survey.match(sequence, lease)
                needs = self._survey.needs(sequence, match)
                if has_older and any(need > left for need, left in zip(needs, room, strict=True)):
                    if (passed_over := passed_over + 1) > _MOST_PASSED_OVER:
                        return
                    continue
                self._leases[sequence], self.waiting = lease, self.waiting - 1
                self._reuse(sequence, lease, match)
            room, has_older = [left - need for left, need in zip(room, needs, strict=True)], True

    def catch_up(self, sequence: Sequence) -> Hashable:
        """Reuse what others have computed meanwhile. Those that will compute the same block get one key."""
        lease = self._leases[sequence]
        if not (lease and self._reuses):
            return sequence
        self._reuse(sequence, lease, self._survey.match(sequence, lease))
        if sequence.reusable < (lease.depth + 1) * self._size:
            return sequence
        return lease.node, self._survey.key(sequence, lease, lease.depth, self._size)

    def grow(self, sequence: Sequence, count: int, may_preempt: bool = True) -> bool:
        """Whether it has the blocks for `count` more tokens, once newer sequences have given up theirs."""
        lease = self._leases[sequence]
        if lease is None or sequence.computed + count <= lease.room:
            return lease is not None
        more = self.pool.blocks_for(sequence.computed + count - lease.room)
        while any(group.available < more for group in self.groups):
            newer = takewhile(lambda other: other is not sequence, reversed(self._leases))
            if not may_preempt or (newest := next(filter(self.is_resident, newer), None)) is None:
                return False
            self.preempt(newest)
        self._longest = max(self._longest, lease.room // self._size + more)
        for number, (group, table) in enumerate(zip(self.groups, lease.tables, strict=True)):
            # Where memory is paid for by use, finished texts get no more than the slots could need.
            worth_using = self._slots * self._longest if self.pool.is_lazy else group.count
            for _ in range(more):
                table.append(block := group.take(worth_using))
                self._prefixes.overwrite(number, block)
        lease.room += more * self._size
        return True

    def span(self, sequence: Sequence, tokens: list[int], wanted: int, is_step: bool) -> ForwardSpan:
        """Of the tokens after those that it has computed, for which it has grown."""
        lease, states = self._leases[sequence], (NO_STATE, NO_STATE)
        if self._states and lease:
            states = self._states.for_span(lease.progress, len(tokens))
        own = sequence.adapter, sequence.tables, states, self._survey.is_long(sequence)
        return ForwardSpan(sequence.slot, sequence.computed, tokens, wanted, is_step, *own)

    def swaps_states(self, span: ForwardSpan) -> bool:
        """Whether the next span will write the state that this one reads."""
        return not self._states or self._states.is_private(span.states[0])

    def span_end(self, sequence: Sequence) -> int:
        """Its next span must stop where a state is to be saved, and before the sequence would be long."""
        start, ends, lease = sequence.computed, [_UNPAGED.block_size], self._leases[sequence]
        if self._states and self._reuses and lease:
            marks = [(start // self._size + 1) * self._size] if sequence.is_stepping else lease.progress.marks
            ends += (mark for mark in marks if mark > start)
        if self.pool.short_length >= len(sequence.tokens):
            ends.append(self.pool.short_length)
        return min(ends)

    def settle(self, sequence: Sequence) -> None:
        """After `computed` has risen: share the blocks that are full, and drop those behind a window."""
        if (lease := self._leases[sequence]) is None:
            return
        progress = lease.progress
        if self._states and sequence.computed < progress.ahead:  # the state has taken in a wrong draft
            sequence.fall_back(progress.position)
        elif self._states:
            self._states.advance(progress)
        if sequence.computed >= (lease.depth + 1) * self._size:
            while lease.depth < sequence.computed // self._size:
                if self._reuses:
                    lease.node = self._publish(sequence, lease, self._size)
                lease.depth += 1
            self._slide(lease)
            self._may_admit = True
            if self._states and self._reuses and sequence.computed % self._size == 0:
                is_marked = sequence.computed in progress.marks
                if is_marked or sequence.computed > len(sequence.prompt):
                    self._states.save(progress, lease.node, is_output=not is_marked)
        if self._survey.is_long(sequence) != lease.is_long and sequence.is_running:  # all its keys change
            self._vacate(sequence)
            self.waiting += 1

    def preempt(self, sequence: Sequence) -> None:
        """It waits, and then computes again whatever has been evicted meanwhile."""
        if self.is_resident(sequence):
            self._vacate(sequence)
            self.waiting, self.preemptions = self.waiting + 1, self.preemptions + 1

    def put_last(self, sequences: Iterable[Sequence]) -> None:
        """As if they had just arrived."""
        for sequence in sequences:
            self._leases[sequence] = self._leases.pop(sequence)
        self._may_admit = True

    def release(self, sequence: Sequence) -> None:
        if self.is_resident(sequence):
            self._vacate(sequence)
        else:
            self.waiting, self._may_admit = self.waiting - 1, True
        del self._leases[sequence]
        heapq.heappush(self._free_slots, sequence.slot)

    def forget_adapter(self, serial: int) -> None:
        """Frees the blocks and the states that its finished sequences have left."""
        self._prefixes.forget_all(adapter_mark(serial))

    def _reuse(self, sequence: Sequence, lease: Lease, match: Match) -> None:
        sequence.tables = lease.tables
        windows = [window for window, _ in self.pool.groups if window]
        for node in match.sought[-self.pool.blocks_for(max(windows)) :] if windows else ():
            node.is_sought = True
        # Where it leaves the known texts, and its last full block, are where others are likely to go on from.
        shared = (lease.depth + len(match.sought)) * self._size
        lease.progress.marks = shared, (len(sequence.tokens) - 1) // self._size * self._size
        if match.length <= sequence.computed:
            return
        depth = match.length // self._size
        for at, (group, table, first) in enumerate(
            zip(self.groups, lease.tables, self._survey.firsts(depth), strict=True)
        ):
            for block in table[lease.depth :]:
                group.drop(block, is_kept=False)
            del table[lease.depth :]
            for place, node in enumerate(match.nodes, lease.depth):
                table.append(node.blocks[at] if place >= first else NO_BLOCK)
                if place >= first:
                    group.hold(node.blocks[at])
        lease.node, lease.depth, lease.room = match.nodes[-1], depth, len(lease.tables[0]) * self._size
        if self._states:
            self._states.resume(lease.progress, lease.node, match.length)
        if match.length < lease.room:
            lease.node = self._prefixes.remove(lease.node)
        self._slide(lease)
        self.reused_tokens += sequence.skip_to(match.length)
        self._may_admit = True

    def _publish(self, sequence: Sequence, lease: Lease, count: int) -> Node:
        """So many tokens of its first block that is not shared. If another has the same, it takes those."""
        own = [table[lease.depth] for table in lease.tables]
        node = self._prefixes.add(lease.node, self._survey.key(sequence, lease, lease.depth, count), own)
        for group, table, mine, shared in zip(self.groups, lease.tables, own, node.blocks, strict=True):
            if shared != mine:
                group.hold(shared)
                group.drop(mine, is_kept=False)
                table[lease.depth] = shared
        return node

    def _slide(self, lease: Lease) -> None:
        """What has passed out of a window is evicted first, unless others have come to start from it."""
        for at, first in enumerate(self._survey.firsts(lease.depth)):
            table = lease.tables[at]
            for place in range(lease.firsts[at], first):
                if block := table[place]:
                    node = self._prefixes.node_of(at, block)
                    self.groups[at].drop(block, node is not None, node is not None and node.is_sought)
                    table[place] = NO_BLOCK
            lease.firsts[at] = first

    def _vacate(self, sequence: Sequence) -> None:
        lease = self._leases[sequence]
        assert lease is not None
        # A forward that is under way still reads the tables that it was given.
        lease.tables = tuple(map(list, lease.tables))
        if self._states:
            self._states.release(lease.progress)
        elif self._reuses and not sequence.has_failed and (rest := sequence.computed % self._size):
            self._publish(sequence, lease, rest)
        for at, (group, table) in enumerate(zip(self.groups, lease.tables, strict=True)):
            for block in reversed(table[lease.firsts[at] :]):  # so a text is evicted from its end
                group.drop(block, self._prefixes.node_of(at, block) is not None)
        if sequence.has_failed:  # perhaps for a NaN in them
            self._prefixes.forget(lease.node)
        self._leases[sequence], self._may_admit = None, True
        sequence.rewind()
