"""The recurrent states: which each sequence reads and writes, and which are saved for later ones.

A forward never changes the state that it reads, so one that fails, or whose drafts are wrong, loses nothing.
"""

from dataclasses import dataclass

from shard.backends.pool import NO_STATE
from shard.engine.blocks import Blocks
from shard.engine.prefixes import Node, Prefixes


@dataclass(eq=False, slots=True)
class Progress:
    """Of one resident sequence."""

    state: int = NO_STATE
    position: int = 0  # the tokens that the state has taken in
    target: int = NO_STATE  # which its latest span writes
    ahead: int = 0  # where that span ends
    marks: tuple[int, ...] = ()  # the positions in its prompt at which a state is to be saved
    saved_last: Node | None = None  # in its output, where only the latest is worth keeping
    origin: Node | None = None  # that it went on from


class States:
    """A sequence holds at most two, and there are more for each slot, so none ever has to wait."""

    def __init__(self, rows: Blocks, prefixes: Prefixes) -> None:
        self._rows, self._prefixes = rows, prefixes

    def for_span(self, progress: Progress, count: int) -> tuple[int, int]:
        """The source and the target of its next tokens."""
        if progress.target == NO_STATE:
            progress.target = self._rows.take(self._rows.count)
            self._prefixes.unsave(progress.target)
        progress.ahead = progress.position + count
        return progress.state, progress.target

    def advance(self, progress: Progress) -> None:
        """All of its latest span holds. The two states swap, unless another may want the old one."""
        old, progress.state, progress.position = progress.state, progress.target, progress.ahead
        progress.target = old if self.is_private(old) else NO_STATE
        if progress.target == NO_STATE:
            self._drop(old)

    def is_private(self, state: int) -> bool:
        return self._rows.holders.get(state) == 1 and not self._prefixes.is_saved(state)

    def save(self, progress: Progress, node: Node, is_output: bool) -> None:
        """`node` is the block that ends where the state stands."""
        if node.state != NO_STATE:
            return
        self._prefixes.save(node, progress.state)
        if is_output:
            if (earlier := progress.saved_last) and not earlier.starts:
                self._prefixes.unsave(earlier.state)
            progress.saved_last = node
        elif progress.position < progress.marks[-1]:  # where two texts part
            node.starts += 1
        elif (origin := progress.origin) and origin.starts == 1:  # as a chat's last turn, which this replaces
            self._rows.spend(origin.state)

    def resume(self, progress: Progress, node: Node, position: int) -> None:
        self._rows.hold(node.state)
        self._drop(progress.state)
        progress.state, progress.position, progress.origin = node.state, position, node
        node.starts += 1

    def release(self, progress: Progress) -> None:
        self._drop(progress.state)
        self._drop(progress.target)

    def _drop(self, state: int) -> None:
        if state != NO_STATE:
            self._rows.drop(state, self._prefixes.is_saved(state))
