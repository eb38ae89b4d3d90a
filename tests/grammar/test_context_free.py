"""A client's grammar in GBNF or Lark."""

import ast
import json
import random

import pytest

from shard.grammar.matcher import start
from shard.grammar.widths import Source, Width
from shard.grammar.worker import judge
from shard.sampling import grammar
from shard.sampling.grammar import GrammarCompiler
from shard.text import Vocabulary
from shard.types import Frame, GrammarType, RequestError
from tests.grammar.walks import admitted, walk
from tests.support.models import BOS, EOS, VOCAB_SIZE

SUMS_IN_GBNF = """
    # Indented, as in a Python string. It's "quoted" [here
    root ::= term ([-+] term)*
    term ::= [1-9] [0-9]{0,2}
           | "(" root ")"  # a bar that starts a line
"""
SUMS_IN_LARK = """
    ?start: term (("+" | "-") term)*  // %json <b> @c
    term: /[1-9][0-9]{0,2}/
        | "(" start ")"
    %import common.WS_INLINE
    %ignore WS_INLINE
"""


def source(text, **fields):
    return Source(GrammarType.CONTEXT_FREE, text, **fields)


def grammars(text, **fields):
    found, refusal = judge(source(text, **fields), [Width.USUAL])
    assert not refusal
    return found


@pytest.fixture(scope="module")
def compiler(tiny_model):
    return GrammarCompiler(Vocabulary.load(tiny_model()).tokenizer.to_str, [EOS], VOCAB_SIZE)


@pytest.mark.parametrize(
    ("text", "valid", "invalid"),
    [
        (SUMS_IN_GBNF, ["1", "(12-(3))+999"], ["", "(1", "1000", "1 + 2"]),
        (SUMS_IN_LARK, ["1", "(12-(3))+999", "1 + 2"], ["", "(1", "1000"]),
        ('\ufeffroot ::= word "x"\nword ::= [a-z]+', ["axx"], ["x", "axa"]),
        ('root ::= ([a-z]+)? (("1"{2}))* "."', [".", "ab1111."], ["1."]),
        ("root ::= . .", ["\né", "😀\0"], ["a"]),
        (r'root ::= "\u00e9\xe9\U0001F600\[\"\\#" "' + '\t"', ['éé😀["\\#\t'], ["é"]),
        (r"root ::= [\u00e0-\u00ff+--&&/[] [^\]^]", ["éa", ",a", "&a", "/a", "[\n"], ["aa", "é]", "é^"]),
        (
            'start ::= "a" | "(" start ")"\nroot ::= start a-b a_b\na-b ::= "1"\na_b ::= "2"',
            ["(a)12"],
            ["a21"],
        ),
        ('%llguidance {}\nstart: "<a>%@" ["b"] rest\nrest[lazy]: /[^}]*;/', ["<a>%@;"], ["<a>%@;;"]),
    ],
    ids=["gbnf", "lark", "exact", "repeats", "dot", "escapes", "sets", "names", "quoted syntax"],
)
def test_a_grammar_means_what_it_says(text, valid, invalid):
    assert admitted(grammars(text), valid + invalid) == valid


@pytest.mark.parametrize("text", [SUMS_IN_GBNF, SUMS_IN_LARK], ids=["gbnf", "lark"])
def test_random_walks_write_sums(text):
    matcher, rng = start(*grammars(text)), random.Random(0)
    sums = [each for _ in range(40) if (each := walk(matcher, rng))]
    kinds = {type(node) for each in sums for node in ast.walk(ast.parse(each, mode="eval").body)}
    assert kinds == {ast.Constant, ast.BinOp, ast.Add, ast.Sub}


def test_its_names_and_its_ignored_text_stay_its_own():
    rules = 'reply: "r"\nanswer: "a"\nthought: "t"\nTHINKING: "T"\n%ignore " "'
    text = f"start: reply answer thought THINKING\n{rules}"
    framed = grammars(text, after="!", frames=(Frame('reply: "<" "=" answer ">"'),))
    assert admitted(framed, ["hm!<=r a tT>", "hm!< =ratT>", "hm!r"]) == ["hm!<=r a tT>"]


def test_a_negation_offers_no_token_that_has_no_text(tiny_model):
    compiler = GrammarCompiler(Vocabulary.load(tiny_model()).tokenizer.to_str, [EOS, 3], VOCAB_SIZE)
    allowed = compiler.constraint(source('start: ALL\nALL: (~"x") "."')).allowed_ids(BOS)
    assert len(allowed) > 100 and not {BOS, EOS, 3} & set(allowed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("root ::= a", "no rule named 'a'"),
        ('a ::= "x"', "no rule named 'root'"),
        ('a: "x"', "neither a rule `root ::= ...` in GBNF nor a rule `start: ...` in Lark"),
        ('root ::= "a"\n\nroot ::= "b"', "line 3 is not GBNF: the rule 'root' is defined twice"),
        ('root ::= b\n  | "c"\nb ::= "a" )', "line 3 is not GBNF"),
        ('root ::= "a', 'line 1 is not GBNF: a " is never closed'),
        (r'root ::= "\q"', "escape .q is unknown"),
        (r"root ::= [\ud800]", "ud800 is not a character"),
        ("root ::= root", "no text can match"),
        ("root ::= " + "(" * 600 + '"a"' + ")" * 600, "nested too deeply"),
        ("\nstart: a", 'line 2: unknown name: "a"'),
        ("start: /(?=a)/", "look-around"),
        ('start: "a" }\nreply: "b"', "line 1: expecting rule"),
        ('start: "a"\n} x: %lark { start: "b"', "line 2 has '%lark'"),
        ('%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "'%llguidance', which is not supported"),
        ('start: /"/ %json {"type": "null"}', "send the schema in place of the grammar"),
        ("start: <[1]>", "put a token's text in quotes"),
        ("start: @other", "no other grammar"),
        ('start[capture="thought"]: "a"', "the only option of a rule"),
        ('start: a b[lazy, stop="]"] : /a+/', "the only option of a rule"),
        (json.dumps({"grammars": [{"lark_grammar": 'start: "a"'}]}), "line 1"),
        ('start: "a"' + " " * 500_000, "the limit is 500000"),
        ("start: A\nA: /([a-z]{1,9}[0-9]){300}/ & /.{0,599}/", "too involved to follow"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unusable_grammar_is_refused_briefly_with_its_cause(compiler, text, cause):
    with pytest.raises(RequestError, match=f"cannot be used: .*{cause}") as refusal:
        compiler.constraint(source(text))
    assert len(str(refusal.value)) < 400


def test_rules_that_are_too_ambiguous_for_one_mask_are_given_up(compiler):
    rules = "".join(f"s{n}: s{n} s{(n + 1) % 200} | /(?s:.)/\n" for n in range(200))
    with pytest.raises(RequestError, match="too involved to follow"):
        constraint = compiler.constraint(source(f"start: {'|'.join(f's{n}' for n in range(200))}\n{rules}"))
        for _ in range(20):
            constraint.takes(int(constraint.allowed_ids(EOS)[-1]))


def test_converting_counts_towards_the_time_that_compiling_may_take(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.02)
    with pytest.raises(RequestError, match="takes more than 0.02 s"):
        compiler.constraint(source("root ::= " + '"a" ' * 100_000))
