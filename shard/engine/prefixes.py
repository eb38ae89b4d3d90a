"""Finds the blocks that hold the start of a text. It is a tree with a node for each block's tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from shard.backends.pool import NO_BLOCK, NO_STATE
from shard.engine.blocks import Blocks

_KEY = attrgetter("key")


@dataclass(eq=False, slots=True)
class Node:
    parent: "Node | None"
    key: bytes  # its tokens. Only the end of a text has fewer than a block takes
    blocks: list[int]  # one in each group, or NO_BLOCK where that has been evicted
    children: "list[Node]" = field(default_factory=list)  # in the order of their keys
    is_sought: bool = False  # whether a later request has had the same start up to about here
    state: int = NO_STATE  # the recurrent state after its tokens, if that is saved
    starts: int = 0  # the sequences that have wanted that state

    def child(self, key: bytes) -> "Node | None":
        at = bisect_left(self.children, key, key=_KEY)
        return self.children[at] if at < len(self.children) and self.children[at].key == key else None

    def nearest(self, key: bytes) -> Iterator[tuple["Node", int]]:
        """The children that start most like the key, each with the bytes in which it does."""
        at = bisect_left(self.children, key, key=_KEY)
        for child in self.children[max(at - 1, 0) : at + 1]:
            count = min(len(key), len(child.key))
            differs = np.frombuffer(key, np.uint8, count) != np.frombuffer(child.key, np.uint8, count)
            yield child, int(differs.argmax()) if differs.any() else count


class Prefixes:
    """It holds no block itself. A node without children has a block in every group, or it is removed."""

    def __init__(self, groups: Sequence[Blocks], states: Blocks) -> None:
        self.root = Node(None, b"", [])
        self._groups, self._states = groups, states
        self._saved: dict[int, Node] = {}  # by state
        self._nodes: list[dict[int, Node]] = [{} for _ in groups]  # by block

    def add(self, parent: Node, key: bytes, blocks: Sequence[int]) -> Node:
        """The node with these tokens. Where it was there already, it keeps the blocks that it has."""
        if (node := parent.child(key)) is None:
            insort(parent.children, node := Node(parent, key, [NO_BLOCK] * len(blocks)), key=_KEY)
        for group, block in enumerate(blocks):
            if node.blocks[group] == NO_BLOCK:
                node.blocks[group], self._nodes[group][block] = block, node
        return node

    def node_of(self, group: int, block: int) -> Node | None:
        return self._nodes[group].get(block)

    def is_spare(self, node: Node) -> bool:
        """Whether nothing needs it: no sequence, and no text that goes on from it."""
        held = (block in group.holders for group, block in zip(self._groups, node.blocks, strict=False))
        return node is not self.root and not node.children and not any(held)

    def overwrite(self, group: int, block: int) -> None:
        """The block has been taken for other tokens."""
        if node := self._nodes[group].pop(block, None):
            node.blocks[group] = NO_BLOCK
            self._prune(node)

    def save(self, node: Node, state: int) -> None:
        node.state, self._saved[state] = state, node

    def is_saved(self, state: int) -> bool:
        return state in self._saved

    def unsave(self, state: int) -> None:
        """If it is saved. An idle one becomes free."""
        if node := self._saved.pop(state, None):
            node.state = NO_STATE
            if state not in self._states.holders:
                self._states.discard(state)

    def remove(self, node: Node) -> Node:
        """One without children. Those of its blocks that are idle become free. Returns its parent."""
        parent = node.parent
        assert parent is not None
        del parent.children[bisect_left(parent.children, node.key, key=_KEY)]
        for group, nodes, block in zip(self._groups, self._nodes, node.blocks, strict=True):
            if nodes.pop(block, None) and block not in group.holders:
                group.discard(block)
        self.unsave(node.state)
        return parent

    def forget(self, node: Node) -> None:
        """Removes the end of a text, back to where something else needs it."""
        while self.is_spare(node):
            node = self.remove(node)
        self._prune(node)

    def forget_all(self, start: bytes) -> None:
        """Removes the texts whose first key starts so. No sequence may hold any of them."""
        nodes = [child for child in self.root.children if child.key.startswith(start)]
        for node in nodes:
            nodes += node.children
        for node in reversed(nodes):
            self.remove(node)

    def _prune(self, node: Node) -> None:
        while not node.children and NO_BLOCK in node.blocks:
            node = self.remove(node)
