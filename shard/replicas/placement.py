"""Chooses a request's replica: the one that holds its prefix, unless that one is much busier.

Nobody asks a replica what it holds. Its cache keeps finished requests' tokens, so it most likely holds the
last prompts that it was given, as many as fit. The choice depends on nothing but the calls made so far, so
replicas that see the same calls agree on it.
"""

import zlib
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping

from shard.types import Request

_BLOCK_BYTES, _BLOCK_TOKENS = 64, 16  # about the fewest that a shard reuses, as text or as ids
_MOST_BLOCKS = 4096  # of one prompt
_MOST_REMEMBERED = 1 << 18  # blocks of all replicas together, which take about 40 MB

Prefixes = list[int]  # a checksum of the prompt's first block, of its first two, and so on


class Placement:
    def __init__(self, replicas: int, slots: int, pool_tokens: int) -> None:
        self._slots, self._room = slots, min(pool_tokens // _BLOCK_TOKENS, _MOST_REMEMBERED // replicas)
        self._held = [_RecentPrompts(self._room) for _ in range(replicas)]
        self._placed = 0
        self._last_chosen = [0] * replicas

    def place(self, request: Request, loads: Mapping[int, int]) -> int:
        """`loads` has the replicas to choose from, each with its count of running and waiting requests."""
        prefixes, least = _prefixes(request), min(loads.values())
        chosen = min(
            (replica for replica, load in loads.items() if not self._is_much_busier(load, least)),
            key=lambda each: (
                -self._held[each].shared_blocks(prefixes),
                loads[each],
                self._last_chosen[each],
            ),
        )
        self._held[chosen].add(prefixes)
        self._placed += 1
        self._last_chosen[chosen] = self._placed
        return chosen

    def new_tokens(self, request: Request, tokens: int) -> list[int]:
        """For each replica, about how many of the prompt's `tokens` it does not hold."""
        prefixes = _prefixes(request)
        return [
            tokens - tokens * held.shared_blocks(prefixes) // max(len(prefixes), 1) for held in self._held
        ]

    def forget(self, replica: int) -> None:
        """The replica has lost what it held."""
        self._held[replica] = _RecentPrompts(self._room)

    def _is_much_busier(self, load: int, least: int) -> bool:
        """A fuller batch costs a request little, and waiting for a slot costs it more."""
        allowed = self._slots // 2 if load < self._slots else self._slots // 8
        return load - least > max(1, allowed)


class _RecentPrompts:
    """Like a shard's cache, it holds a common start once, and forgets the oldest text from its end."""

    def __init__(self, most: int) -> None:
        self._most = most  # blocks
        self._prefixes: OrderedDict[int, None] = OrderedDict()

    def shared_blocks(self, prefixes: Prefixes) -> int:
        return bisect_left(prefixes, True, key=lambda prefix: prefix not in self._prefixes)

    def add(self, prefixes: Prefixes) -> None:
        for prefix in reversed(prefixes):
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
        while len(self._prefixes) > self._most:
            self._prefixes.popitem(last=False)


def likely_tokens(request: Request) -> int:
    """Of its prompt, without a tokenizer."""
    return len(request.input_ids) or len(request.inputs) * _BLOCK_TOKENS // _BLOCK_BYTES


def _prefixes(request: Request) -> Prefixes:
    most = _BLOCK_BYTES * _MOST_BLOCKS
    prompt = array("I", request.input_ids[:most]).tobytes() or request.inputs[:most].encode(errors="replace")
    # A shard reuses nothing across scopes or adapters, and the choice of a replica must not betray a prompt.
    checksum, prefixes = zlib.crc32(ascii((request.scope, request.adapter_id or "")).encode()), []
    for end in range(_BLOCK_BYTES, min(len(prompt), most) + 1, _BLOCK_BYTES):
        checksum = zlib.crc32(prompt[end - _BLOCK_BYTES : end], checksum)
        prefixes.append(checksum)
    return prefixes
