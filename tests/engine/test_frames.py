"""A grammar in frames, through the engine. It has a say only where the model's own token breaks it."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from shard.text import Vocabulary
from shard.types import Frame, GrammarType, Hole, Notation, Request, RequestError, Sampling
from shard.wire.client import ShardClient
from tests.support.backends import AppendingBackend, shortlists_of
from tests.support.shards import finish, make_engine, run_alone, scripted, serving_engine, token_ids

PROMPT = "12=34;12=34;12="
DIGITS = Hole(json.dumps({"type": "integer", "minimum": 10, "maximum": 99}), Notation(), "a number")
ANYTHING = Frame("reply: ALL\nALL: /(?s:.*)/ | ~/(?s:.*)/")
SUMS = Frame('reply: (hole0 /[=;]/)+ "."', (DIGITS,))
MANNERS = [
    {},
    {"do_sample": True, "seed": 1},
    {"temperature": 1.6, "top_p": 0.95, "seed": 2},
    {"temperature": 2.0, "top_k": 20, "frequency_penalty": 0.4, "seed": 3},
]


class ListingBackend(AppendingBackend):
    """Answers a step as a device that makes shortlists does."""

    def step(self, spans, asks):
        logits = self.forward(spans)
        each_row = [ask for span, ask in zip(spans, asks, strict=True) for _ in range(span.wanted)]
        if any(span.wanted > 1 for span in spans):
            return logits
        return shortlists_of(np.stack([logits[row] for row in range(len(logits))]), each_row)


def requests(**grammar):
    return [
        Request(id_, PROMPT, 40, Sampling(**fields, **grammar), top_n_tokens=id_ % 2 * 3, min_new_tokens=id_)
        for id_, fields in enumerate(MANNERS)
    ]


def together(shard, asked):
    return finish(shard, shard.prefill(0, asked))


def assert_alike(results, expected):
    assert results.keys() == expected.keys()
    for id_, generations in results.items():
        assert token_ids(generations) == token_ids(expected[id_])
        for ours, theirs in zip(generations, expected[id_], strict=True):
            shares = [{each.id: each.logprob for each in (it.token, *it.top_tokens)} for it in (ours, theirs)]
            assert shares[0] == pytest.approx(shares[1], abs=1e-4)


@pytest.fixture(scope="module")
def plain(tiny_model):
    return make_engine(tiny_model(), AppendingBackend)[0]


@pytest.mark.parametrize("load", [AppendingBackend, ListingBackend])
def test_a_frame_that_the_model_keeps_to_changes_no_token_and_no_logprob(tiny_model, plain, load):
    engine, _ = make_engine(tiny_model(), load)
    assert_alike(together(engine, requests(frames=(SUMS, ANYTHING))), together(plain, requests()))
    assert engine.counters.listed_rows > 80 * (load is ListingBackend) - 1


@pytest.mark.parametrize(
    "grammar",
    [
        {"frames": (SUMS,)},
        {"frames": (SUMS,), "grammar_after": ";"},
        {"grammar": "([0-9]{2}[=;])+", "grammar_type": GrammarType.REGEX, "grammar_after": ";"},
    ],
    ids=["frame", "later frame", "later pattern"],
)
def test_vetoes_fall_alike_under_lookahead_speculation_and_shortlists_and_over_the_wire(
    tiny_model, plain, grammar
):
    asked = requests(**grammar)
    expected, free = {each.id: run_alone(plain, each) for each in asked}, together(plain, requests())
    assert sum(token_ids(expected[id_]) != token_ids(free[id_]) for id_ in free) >= 2
    (listing, _), (drafting, _) = (
        make_engine(tiny_model(), ListingBackend, lookahead=True, speculate=drafts) for drafts in (0, 3)
    )
    assert_alike(together(listing, asked), expected)
    with serving_engine(drafting) as path, ShardClient(path) as client:
        assert_alike(together(client, asked), expected)
    assert listing.counters.listed_rows and listing.counters.fetched_rows
    assert drafting.counters.accepted_tokens


def test_a_model_that_is_vetoed_keeps_to_the_frame(plain):
    for generations in together(plain, requests(frames=(SUMS,))).values():
        text = generations[-1].generated_text.text
        assert re.fullmatch(r"(\s*[1-9][0-9][=;])+(\.|\s*[0-9]{0,2})", text)


def test_the_guide_leads_only_a_model_that_was_vetoed(tiny_model):
    frames = (Frame("reply: /(no|yes|maybe)!/", guide='reply: "yes!"'),)
    engine, _ = make_engine(tiny_model(), scripted(tiny_model(), lambda prompt: prompt.removeprefix("<s>")))
    for wish, answer in (("no!", "no!"), ("maybe?", "maybe!"), ("7", "yes!")):
        assert (
            run_alone(engine, Request(1, wish, 9, Sampling(frames=frames)))[-1].generated_text.text == answer
        )


def test_a_special_token_counts_as_its_text(tiny_model):
    tokens = Vocabulary.load(tiny_model()).encode("<s>7", False)
    engine, _ = make_engine(tiny_model(), scripted(tiny_model(), tokens))
    output = run_alone(engine, Request(1, "a", 9, Sampling(frames=(Frame('reply: "<s>" /[0-9]/'),))))
    assert output[0].token.special and token_ids(output)[:-1] == tokens


def test_a_hole_that_cannot_be_enforced_is_refused_by_its_label(plain):
    frames = (SUMS._replace(holes=(DIGITS._replace(schema='{"uniqueItems": true}'),)),)
    with pytest.raises(RequestError, match="in a number: .*uniqueItems"):
        run_alone(plain, replace(requests()[0], sampling=Sampling(frames=frames)))
    assert plain.free_slots == 4
