"""What a sequence holds of the cache, what it still needs and what it could reuse."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from shard.backends.pool import NO_BLOCK, NO_STATE, Pool, most_held
from shard.engine.blocks import Blocks
from shard.engine.prefixes import Node, Prefixes
from shard.engine.sequence import Sequence
from shard.engine.states import Progress

_SHORTEST_TAIL = 16  # tokens in all. Fewer are not worth the end of another text
_TOKEN_BYTES = array("i").itemsize


def adapter_mark(serial: int) -> bytes:
    """Starts the salt of every text under the adapter."""
    return serial.to_bytes(8, "big")


@dataclass(eq=False, slots=True)
class Lease:
    """What a resident sequence holds."""

    salt: bytes  # starts the key of its first block
    is_long: bool
    node: Node  # that of its last full block
    tables: tuple[list[int], ...]
    depth: int = 0  # its full blocks
    firsts: list[int] = field(default_factory=list)  # in each table, where the blocks that it holds begin
    room: int = 0  # the tokens that its tables reach
    progress: Progress = field(default_factory=Progress)


class Match(NamedTuple):
    """How a sequence can go on from its full blocks without computing."""

    nodes: list[Node]
    length: int  # the tokens that it then has. If they end within the last node, it takes that over
    sought: list[Node]  # those with its tokens, whether or not their blocks are there


class Survey:
    """Answers the cache's questions about its blocks, and changes none."""

    def __init__(self, pool: Pool, groups: list[Blocks], prefixes: Prefixes, reuses: bool) -> None:
        self._pool, self._groups, self._prefixes = pool, groups, prefixes
        self._size, self._reuses = pool.block_size, reuses

    def is_long(self, sequence: Sequence) -> bool:
        return 0 < self._pool.short_length < len(sequence.tokens)

    def new_lease(self, sequence: Sequence) -> Lease:
        is_long = self.is_long(sequence)
        # Another adapter computes the same tokens otherwise, and another scope must not learn of them.
        scope = hashlib.sha256(ascii((sequence.request.scope, is_long)).encode()).digest()
        salt = adapter_mark(sequence.adapter_serial) + scope
        return Lease(
            salt, is_long, self._prefixes.root, tuple([] for _ in self._groups), 0, [0] * len(self._groups)
        )

    def key(self, sequence: Sequence, lease: Lease, depth: int, count: int) -> bytes:
        tokens = sequence.tokens[depth * self._size : depth * self._size + count].tobytes()
        return tokens if depth else lease.salt + tokens

    def firsts(self, depth: int) -> list[int]:
        """In each group, the first block that is needed to go on from so many full ones."""
        tokens = depth * self._size
        return [max(tokens - window, 0) // self._size if window else 0 for window, _ in self._pool.groups]

    def _wants(self, sequence: Sequence) -> list[int]:
        """The blocks for all its tokens and for some to come, or the next step would preempt it."""
        blocks = self._pool.blocks_for(len(sequence.tokens) + min(self._size, sequence.tokens_left - 1))
        return [min(blocks, most_held(w, self._size)) if w else blocks for w, _ in self._pool.groups]

    def lacking(self, sequence: Sequence, lease: Lease) -> list[int]:
        held = (len(table) - first for table, first in zip(lease.tables, lease.firsts, strict=True))
        return [max(want - has, 0) for want, has in zip(self._wants(sequence), held, strict=True)]

    def needs(self, sequence: Sequence, match: Match) -> list[int]:
        """Of a waiting sequence. The blocks that another holds cost nothing, unless they pass out of view."""
        return [
            want - (0 if window else sum(node.blocks[at] in group.holders for node in match.nodes))
            for at, (want, group, (window, _)) in enumerate(
                zip(self._wants(sequence), self._groups, self._pool.groups, strict=True)
            )
        ]

    def held_alone(self, lease: Lease) -> list[int]:
        return [
            sum(group.holders[block] == 1 for block in table[first:])
            for group, table, first in zip(self._groups, lease.tables, lease.firsts, strict=True)
        ]

    def match(self, sequence: Sequence, lease: Lease) -> Match:
        size, limit = self._size, sequence.reusable if self._reuses else 0
        path, node, depth, usable = [], lease.node, lease.depth, 0
        gaps = [-1] * len(self._groups)  # the last block that each group lacks
        while (depth + 1) * size <= limit and (child := node.child(self.key(sequence, lease, depth, size))):
            path.append(node := child)
            gaps = [depth if block == NO_BLOCK else gap for block, gap in zip(node.blocks, gaps, strict=True)]
            depth += 1
            has_blocks = all(gap < first for gap, first in zip(gaps, self.firsts(depth), strict=True))
            if has_blocks and (node.state != NO_STATE or not self._pool.states):
                usable = len(path)
        if not self._pool.states and usable == len(path) and (left := min(limit - depth * size, size)) > 0:
            salted = 0 if depth else len(lease.salt)
            for tail, common in node.nearest(self.key(sequence, lease, depth, left)):
                kept, held = ((count - salted) // _TOKEN_BYTES for count in (common, len(tail.key)))
                # It overwrites the rest, which another turn of another conversation may want.
                is_worth = 2 * kept >= held or kept == left
                length = depth * size + kept
                if (
                    is_worth
                    and length >= max(_SHORTEST_TAIL, sequence.computed + 1)
                    and self._prefixes.is_spare(tail)
                ):
                    return Match([*path, tail], length, path)
        return Match(path[:usable], (lease.depth + usable) * size, path)
