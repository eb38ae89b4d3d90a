"""Random walks through a grammar, a byte at a time, and an exact judge of what they write."""

import datetime
import ipaddress
import json
import re
import uuid
from fractions import Fraction

import jsonschema
import numpy as np
import referencing

from shard.grammar.matcher import start
from shard.grammar.widths import Source, Width, Widths
from shard.grammar.worker import judge
from shard.types import GrammarType

CLOSERS = b'"]}'
WHITE = b" \t\r\n"
LIKELY = b"0123456789,.-abcfoxtn{[\\u"


def source(text, is_regex=False):
    return Source(GrammarType.REGEX if is_regex else GrammarType.JSON, text)


def judged(text, is_regex=False):
    """The grammar in each of its widths, and the refusal."""
    return judge(source(text, is_regex), Width)


def schema_grammars(schema, widths=Width):
    """Raises the refusal."""
    each = Widths(source(json.dumps(schema)))
    return list(dict.fromkeys(grammar for width in widths for grammar in each.grammars(width)))


def admits(grammars, text):
    return bool(admitted(grammars, [text]))


def admitted(grammars, texts):
    """The texts that any of the widths allows."""
    matchers = [*map(start, grammars)]

    def takes(tokens, copy):
        return copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()

    return [text for text in texts if any(takes(list(text.encode()), each.deep_copy()) for each in matchers)]


def walk(matcher, rng, longest=400, errors="strict"):
    """The text of one walk, or None if it has not ended by `longest`. A dead end fails the test."""
    matcher, text, haste = matcher.deep_copy(), bytearray(), rng.choice([0.05, 0.2, 0.5])
    while len(text) < longest:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=255, bitorder="little")
        assert not matcher.is_error(), (bytes(text), matcher.get_error())
        allowed, in_haste = bits.nonzero()[0].tolist(), rng.random() < haste + len(text) / 200
        if matcher.is_accepting() and (in_haste or not allowed):
            return text.decode(errors=errors)
        assert allowed, bytes(text)
        favoured = CLOSERS if in_haste else LIKELY if rng.random() < 0.6 else b""
        if rng.random() < 0.8:  # or most of a walk would be white space
            allowed = [byte for byte in allowed if byte not in WHITE] or allowed
        text.append(rng.choice([byte for byte in favoured if bits[byte]] or allowed))
        assert matcher.consume_token(text[-1]), (bytes(text), matcher.get_error())
    return None


class Exact(Fraction):
    """A decimal that is not rounded to a double."""

    def is_integer(self):
        return self.denominator == 1


def read_exactly(text):
    def number(digits):
        value = Exact(
            re.sub(r"([eE][+-]?)0*([0-9]{1,3})[0-9]*", r"\1\2", digits)
        )  # only unbounded ones have these
        return int(value) if value.is_integer() else value

    return json.loads(text, parse_float=number)


def _moment(text):
    whole_seconds = re.sub(r"\.[0-9]+", "", text.upper()).replace("Z", "+00:00")
    return datetime.datetime.fromisoformat(whole_seconds).tzinfo


FORMATS = jsonschema.FormatChecker(())
for _name, _read in {
    "date": datetime.date.fromisoformat,
    "date-time": _moment,
    "time": lambda text: _moment(f"2020-01-01T{text}"),
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
}.items():
    FORMATS.checks(_name, ValueError)(
        lambda value, read=_read: not isinstance(value, str) or bool(read(value))
    )


def assert_walks_are_valid(schema, grammars, rng, count):
    """Returns how many of the walks ended."""
    exact = read_exactly(json.dumps(schema))
    kind = jsonschema.validators.validator_for(exact, jsonschema.Draft202012Validator)
    validator = kind(exact, format_checker=FORMATS, registry=referencing.Registry())
    matchers = [*map(start, grammars)]
    texts = [text for matcher in matchers for _ in range(count) if (text := walk(matcher, rng)) is not None]
    for text in texts:
        assert validator.is_valid(read_exactly(text)), (text, schema)
    return len(texts)
