"""Takes texts out of an expression, which Rust's syntax cannot say."""

from collections.abc import Collection, Iterator

from shard.grammar.regex.characters import holds, spelt
from shard.grammar.regex.expressions import (
    EMPTY,
    NOTHING,
    Characters,
    Choice,
    Expression,
    Literal,
    Repeat,
    Sequence,
    characters,
    choice,
    literal,
    repeat,
    sequence,
    with_leaves,
)


def without_characters(node: Expression, unwanted: str) -> Expression:
    """The texts that have no character of this set."""

    def narrowed(leaf: Expression) -> Expression:
        if isinstance(leaf, Literal):
            return NOTHING if any(holds(unwanted, each) for each in set(leaf.value)) else leaf
        return characters(f"[{leaf.text}--{unwanted}]") if isinstance(leaf, Characters) else leaf

    return with_leaves(node, narrowed)


def without_texts(node: Expression, unwanted: Collection[str]) -> Expression:
    """For a plain expression."""
    return choice(_departures(node, unwanted)) if unwanted else node


def _departures(node: Expression, unwanted: Collection[str]) -> Iterator[Expression]:
    """Any other text follows an unwanted one for a while, and then stops or takes another turn."""
    waiting = [("", [node], list(unwanted))]
    while waiting:
        opening, rests, texts = waiting.pop()
        turns: dict[str, list[str]] = {}
        for text in texts:
            turns.setdefault(text[len(opening) : len(opening) + 1], []).append(text)
        may_stop = turns.pop("", None) is None and any(rest.may_be_empty for rest in rests)
        steps = {(members, tail.text): tail for rest in rests for members, tail in _steps(rest)}
        taken = f"--[{spelt(''.join(turns))}]" if turns else ""
        others = [sequence([characters(f"[{members}{taken}]"), tail]) for (members, _), tail in steps.items()]
        yield sequence([literal(opening), choice([*others, EMPTY if may_stop else NOTHING])])
        for turn, followers in turns.items():
            if tails := [tail for (members, _), tail in steps.items() if holds(members, turn)]:
                waiting.append((opening + turn, tails, followers))


def _steps(node: Expression) -> Iterator[tuple[str, Expression]]:
    """Each set that can hold a text's first character, with what must then follow."""
    if isinstance(node, Literal):
        yield f"[{spelt(node.value[0])}]", literal(node.value[1:])
    elif isinstance(node, Characters):
        yield node.text, EMPTY
    elif isinstance(node, Choice):
        for branch in node.branches:
            yield from _steps(branch)
    elif isinstance(node, Repeat):
        least = 0 if node.may_be_empty else node.least - 1
        further = repeat(node.item, least, None if node.most is None else node.most - 1)
        yield from ((members, sequence([tail, further])) for members, tail in _steps(node.item))
    else:
        assert isinstance(node, Sequence)
        for place, item in enumerate(node.items, 1):
            yield from ((members, sequence([tail, *node.items[place:]])) for members, tail in _steps(item))
            if not item.may_be_empty:
                break
