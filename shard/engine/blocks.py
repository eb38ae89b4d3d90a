"""The blocks of one group: who uses each, and which to give out next."""

from collections import OrderedDict


class Blocks:
    """A block is free, held by some sequences, or idle: held by none, and kept for what it contains."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holders: dict[int, int] = {}  # how many, for each block that has any
        # The oldest first. Those of little use go before any other.
        self._spent: OrderedDict[int, None] = OrderedDict()
        self._useful: OrderedDict[int, None] = OrderedDict()
        # Memory that was never written costs a host nothing, so such blocks go in order.
        self._free: list[int] = []
        self._ever_used = 0

    @property
    def available(self) -> int:
        return self.count - len(self.holders)

    def take(self, worth_using: int) -> int:
        """An available block, now held once. It is an idle one only once so many have been used."""
        if self._free:
            block = self._free.pop()
        elif self._ever_used < min(worth_using, self.count) or not (self._spent or self._useful):
            block = self._ever_used = self._ever_used + 1
        else:
            block, _ = (self._spent or self._useful).popitem(last=False)
        self.holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        """One that is held or idle."""
        self._wake(block)
        self.holders[block] = self.holders.get(block, 0) + 1

    def drop(self, block: int, is_kept: bool, is_useful: bool = True) -> None:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        del self.holders[block]
        if is_kept:
            (self._useful if is_useful else self._spent)[block] = None
        else:
            self._free.append(block)

    def spend(self, block: int) -> None:
        """If it is idle, it goes before those that are useful."""
        if block in self._useful:
            self._spent[block] = self._useful.pop(block)

    def discard(self, block: int) -> None:
        """What an idle block contains is of no more use."""
        self._wake(block)
        self._free.append(block)

    def _wake(self, block: int) -> None:
        self._spent.pop(block, None)
        self._useful.pop(block, None)
