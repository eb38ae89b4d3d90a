"""A custom tool's `regex` means what it does to Rust's engine, which llguidance has."""

import re

import pytest
from llguidance import LLMatcher

from launcher.front.openai.responses.rust_patterns import schema_pattern
from shard.grammar.matcher import start
from shard.grammar.patterns import Pattern

TEXTS = [
    *"aAbBcCdø٣²_-]&^# \n\r\x85\x1c\u2028\u0301\u200dα",
    *["", "ab", "aB", "Ab", "AB", "a b", "a\nb", "a]", "abc", "yes", "YES", "No", "Tromsø", "a\rb", "12"],
]


def matches(regex):
    matcher = start(LLMatcher.grammar_from_regex(regex))
    assert not matcher.get_error()
    copies = {text: matcher.deep_copy() for text in TEXTS}
    return [
        text for text, each in copies.items() if each.consume_tokens([*text.encode()]) and each.is_accepting()
    ]


@pytest.mark.parametrize(
    "definition",
    [
        *[
            r"\w+",
            r"\W",
            r"\d+",
            r"\D",
            r"\s",
            r"\S",
            r"[\s\S]",
            r"[^\d\s]",
            r"[\w-]",
            r"\pL+",
            r"\p{sc:Greek}",
        ],
        *[
            "(?i)yes|no",
            "a(?i)b|c",
            "(a(?i)b|c)|d",
            "(?i)a(?-i)b|c",
            "(?i:a)b",
            "(?i)[a-c](?-i:b)",
            "(?U)a+b??",
        ],
        *[
            ".+",
            "(?s).+",
            "(?s:a.)b|.",
            "(?x) a \\  b | [ c d ] # no",
            r"(?P<n>\x61)\u{62}{ 1, 2 }",
            r"\Aa\z",
        ],
        *[
            "[[:alpha:]]+",
            "[^[:punct:][:space:]]",
            "[a[c-d]]",
            "[]a]",
            "[^]a]",
            "[a^&#-]",
            r"[\n-\r]",
            "a]",
            "",
        ],
    ],
)
def test_the_same_texts_match(definition):
    wanted = matches(definition)
    assert wanted and matches(Pattern(schema_pattern(definition)).narrow.text or "(?:)") == wanted


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("a)|(?:b", "`)` at position 1 closes no group"),
        ("(a", "never closed"),
        ("[a", "never closed"),
        ("[a-z&&b]", "`&&` at position 4"),
        ("[a-z--b]", "`--` at position 4"),
        ("[a[^b]]", "negates a set inside another"),
        ("[[:^alpha:]]", "`[:^alpha:]`"),
        (r"[^\W_]", r"`\W` at position 2"),
        (r"\<a", r"`\<`"),
        (r"a\b", r"`\b`"),
        ("(?=a)", "`(?=`"),
        ("(?-u)a", "has a flag"),
        (r"(?i)\p{Lu}", "under the flag i"),
        ("a?+a", "`+` at position 2 must follow"),
        (r"\x{d800}", "cannot be enforced"),
    ],
)
def test_the_rest_is_refused_by_name(definition, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        schema_pattern(definition)
