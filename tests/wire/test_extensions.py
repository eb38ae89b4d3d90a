"""The options and figures that TGI's messages cannot carry, through a real socket."""

import re
from dataclasses import fields

import grpc
import pytest

from shard.types import (
    CachedBatch,
    FinishReason,
    Frame,
    GeneratedText,
    Generation,
    GrammarType,
    Hole,
    Notation,
    Pairs,
    Request,
    Sampling,
    ScoredPiece,
    Step,
    Token,
)
from shard.wire import codec, extensions
from shard.wire.client import ShardClient, ShardError
from shard.wire.schema import Schema
from tests.support.backends import AppendingBackend
from tests.support.shards import make_engine, run_alone, serving_engine, token_ids


@pytest.fixture
def parts(tiny_model):
    return make_engine(tiny_model(), AppendingBackend)


@pytest.fixture
def client(parts):
    with serving_engine(parts[0]) as path, ShardClient(path) as client:
        yield client


def after_the_trip(*requests):
    message = Schema(None)["PrefillRequest"]()
    for request in requests:
        codec.write_request(message.batch.requests.add(), request)
        message.options.add(**extensions.options_of(request))
    return extensions.read_requests(type(message).FromString(message.SerializeToString()))


def test_options_survive_the_trip_and_plain_requests_need_none():
    plain = Request(1, "a", 2)
    sampling = Sampling(presence_penalty=0.3, min_p=0.1, logit_bias=((3, -1.1),), grammar_after="\n")
    own = {"prefill_top_tokens": 2, "prefill_in_pieces": True, "scope": "é", "label": "x"}
    full = Request(1, "a", 2, sampling, input_ids=(4, 5), min_new_tokens=1, stop_token_ids=(6,), **own)

    assert extensions.options_of(plain) == {}
    assert after_the_trip(plain, full) == [plain, full]


def test_every_field_of_a_request_has_its_place_in_a_message():
    v3, own = Schema("v3"), Schema(None)
    messages = (
        v3["Request"],
        v3["NextTokenChooserParameters"],
        v3["StoppingCriteriaParameters"],
        own["RequestOptions"],
    )
    carried = {name for message in messages for name in message.DESCRIPTOR.fields_by_name}
    assert {each.name for record in (Request, Sampling) for each in fields(record)} - carried == {
        "sampling",
        "has_image",
    }


def test_a_step_survives_the_trip_even_with_half_a_surrogate_in_an_error():
    token, rival = Token(4, -1.0, "a"), Token(5, -2.0, "b")
    ending = GeneratedText("aa", 2, FinishReason.EOS_TOKEN, None)
    generations = [
        Generation(7, token, prefill_tokens=(token, rival), cached_tokens=16, prefill_top_tokens=((rival,),)),
        Generation(7, token, ending, error="no \ud800", refused=True),
        Generation(8, token, top_tokens=(token, rival)),
    ]
    step = Step(generations, CachedBatch(1, (8, 9)), 1, 2, 3, (9,), (ScoredPiece(9, (token,), ((rival,),)),))
    extensions.write_step(message := Schema(None)["StepResponse"](), step)

    generations[1] = generations[1]._replace(error="no \\ud800")
    assert extensions.read_step(type(message).FromString(message.SerializeToString())) == step


def test_a_client_that_speaks_as_a_router_refuses_our_options(client):
    with (
        ShardClient(client.socket_path, "v3") as router,
        pytest.raises(ValueError, match="cannot carry scope"),
    ):
        router.prefill(0, [Request(1, "a", 2, scope="mine")])


def test_frames_survive_the_trip_as_records():
    notation = Notation(True, "'", Pairs("<", "[a-z]+", ">", "\n", "</f>", "</p>", is_padded=True))
    frames = (Frame("reply: hole0\n", (Hole('{"é": 1}', notation, "a tool"),), "reply: /a/"), Frame("x"))
    asked = Request(1, "a", 2, Sampling(frames=frames))
    (received,) = after_the_trip(asked)
    assert repr(received) == repr(asked)  # a plain tuple would be equal too


def test_a_context_free_grammar_travels_beside_tgis_messages_and_never_in_them(client):
    sampling = Sampling(grammar='root ::= "(" root ")" | "7"', grammar_type=GrammarType.CONTEXT_FREE)
    asked, message = Request(1, "((7))((7))((", 9, sampling), client.schema["PrefillRequest"]()
    codec.write_request(written := message.batch.requests.add(), asked)
    assert (written.parameters.grammar, written.parameters.grammar_type) == ("", 0)
    assert re.fullmatch(r"7|\(7\)|\(\(7\)\)", run_alone(client, asked)[-1].generated_text.text)
    written.parameters.grammar_type = GrammarType.CONTEXT_FREE
    with pytest.raises(ShardError, match="grammar_type 3 is unknown"):
        client.call("Prefill", message)


@pytest.mark.parametrize("count", [0, 2])
def test_options_that_do_not_match_the_requests_are_the_clients_error(client, count):
    message = client._own["PrefillRequest"](batch={"requests": [{"inputs": "a"}]}, options=[{}] * count)
    with pytest.raises(ShardError, match=f"options for {count} requests, and 1") as failure:
        client._call(client._own, "Prefill", message)
    assert failure.value.code is grpc.StatusCode.INVALID_ARGUMENT


def test_a_prompt_of_ids_is_fed_as_it_is(client, parts):
    run_alone(client, Request(1, "", 1, input_ids=(7, 8, 9)))
    assert parts[1].slots[0] == [7, 8, 9]
    for ids in ((7, 10**6), (-1,)):
        with pytest.raises(ShardError, match="ids in the prompt must be from 0 to"):
            run_alone(client, Request(1, "", 1, input_ids=ids))


def test_a_stop_token_ends_the_output(client):
    first, second, *_ = token_ids(run_alone(client, Request(1, "1234567890", 5)))
    stopped = run_alone(client, Request(1, "1234567890", 5, stop_token_ids=(second,)))
    assert token_ids(stopped) == [first, second]
    assert stopped[-1].generated_text.finish_reason is FinishReason.STOP_SEQUENCE


@pytest.mark.parametrize(("least", "expected"), [(0, 3), (2, 3), (3, 13)])
def test_a_stop_string_counts_only_after_the_least_number_of_tokens(client, least, expected):
    asked = Request(1, "1234567890" * 2, 20, stop_sequences=("23",), min_new_tokens=least)
    assert run_alone(client, asked)[-1].generated_text.generated_tokens == expected


def test_reuse_is_reported_for_the_request_the_shard_and_the_log(client, logs):
    answers = [run_alone(client, Request(1, "1234567890" * 3, 2, label=f"req-{n}")) for n in range(2)]
    assert [[entry.cached_tokens for entry in answer] for answer in answers] == [[0, 0], [30, 0]]
    client.prefill(0, [Request(1, "1", 5)])
    stats = client.stats()
    assert stats[:6] == (4, 1, 64, 30, 0, 0) and stats.device_seconds > 0
    assert "Request req-1 ran in slot 0: 31 prompt tokens, 30 of them reused, and 2 new ones" in logs
