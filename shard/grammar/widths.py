"""A request's grammar, in several widths. All that any of them allows is valid.

The widest lets a model write any valid reply as it would by itself. But it also lets one that has to be
steered wander off, into escapes and properties that nobody asked for. So the narrowest leads that model.
"""

import json
from enum import IntEnum
from typing import NamedTuple

from shard.grammar.context_free import nested
from shard.grammar.kinds import Kinds, argument_kinds
from shard.grammar.lark import ANY_BYTES, WHITE, Lark
from shard.grammar.matcher import CLIENTS_STEP_ITEMS, STEP_ITEMS
from shard.grammar.patterns import rust_regex
from shard.grammar.probe import Probe
from shard.grammar.regex.characters import spelt
from shard.grammar.rules import Rules, Style
from shard.grammar.translation import translate
from shard.grammar.values import Node
from shard.types import Frame, GrammarType, Notation, Sampling

THOUGHT = "thought"  # the capture that holds the text before the grammar starts

_LARGE = 20_000  # characters of schemas


class Width(IntEnum):
    DIRECT = -1  # as USUAL, from a frame's shortcut
    USUAL = 0  # one spelling of each value, with its properties in the schema's order
    SPELT = 1  # every spelling and order
    OPEN = 2  # also properties that a schema neither lists nor forbids


class Source(NamedTuple):
    """What a Sampling says of its grammar."""

    kind: GrammarType
    text: str
    after: str = ""
    frames: tuple[Frame, ...] = ()

    @classmethod
    def of(cls, sampling: Sampling) -> "Source":
        return cls(sampling.grammar_type, sampling.grammar, sampling.grammar_after, sampling.frames)

    @property
    def has_widths(self) -> bool:
        """Whether they can differ."""
        return self.kind is GrammarType.JSON or any(each.holes or each.guide for each in self.frames)

    @property
    def step_items(self) -> int:
        return CLIENTS_STEP_ITEMS if self.kind is GrammarType.CONTEXT_FREE else STEP_ITEMS

    def schemas_size(self) -> int:
        return len(self.text) + sum(len(hole.schema) for frame in self.frames for hole in frame.holes)


class Widths:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._is_large = source.schemas_size() > _LARGE
        self._probe = Probe()
        self._nodes: dict[tuple[str, bool], Node] = {}

    def grammars(self, width: Width) -> list[str]:
        """One for each frame. ValueError says why there is none."""
        plain = Frame("reply: ANSWER" if self._source.kind is GrammarType.REGEX else "reply: answer")
        return [self._grammar(frame, width) for frame in self._source.frames or [plain]]

    def _grammar(self, frame: Frame, width: Width) -> str:
        lark, source = Lark(), self._source
        if source.after:
            lark.add(f"start: THINKING | {THOUGHT} reply\nTHINKING: {ANY_BYTES}")
            lark.add(f"{THOUGHT}[lazy, capture]: THINKING /{spelt(source.after)}/")
        else:
            lark.add(f"start: {frame.shortcut if frame.shortcut and width is Width.DIRECT else 'reply'}")
        lark.add(frame.guide if frame.guide and width <= Width.USUAL else frame.rules)
        for place, hole in enumerate(frame.holes):
            try:
                lark.add(
                    f"hole{place}: {self._value(lark, hole.schema, hole.notation, width, was_shown=True)}"
                )
            except ValueError as error:
                raise ValueError(f"in {hole.label}: {error}") from None
        if frame.holes or source.kind is GrammarType.NONE:
            return lark.text()
        if source.kind is GrammarType.REGEX:
            lark.add(f"ANSWER: /{rust_regex(source.text)}/")
        elif source.kind is GrammarType.CONTEXT_FREE:
            lark.add(f"answer: {nested(source.text)}")
        else:
            value = self._value(lark, source.text.removeprefix("\ufeff"), Notation(), width, was_shown=False)
            lark.add(f"answer: {value} {lark.terminal(f'/{WHITE}/ & /(?s:.+)/')}?")
        return lark.text()

    def _value(self, lark: Lark, text: str, notation: Notation, width: Width, was_shown: bool) -> str:
        schema = json.loads(text)
        kinds = argument_kinds(schema) if notation.pairs and notation.pairs.value_end else Kinds()
        rules = Rules(lark, notation, Style(width > Width.USUAL, was_shown, self._is_large))
        return rules.whole(self._root(text, schema, width is Width.OPEN), kinds)

    def _root(self, text: str, schema: object, is_open: bool) -> Node:
        if (text, is_open) not in self._nodes:
            try:
                self._nodes[text, is_open] = translate(schema, self._probe, is_open)
            except ValueError:
                if not is_open:
                    raise
                return self._root(text, schema, False)  # only closed objects keep its `oneOf` apart
        return self._nodes[text, is_open]
