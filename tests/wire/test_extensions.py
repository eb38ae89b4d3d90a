"""The options and figures that TGI's messages cannot carry, through a real socket."""

import re

import grpc
import pytest

from shard.types import FinishReason, Frame, GrammarType, Hole, Notation, Pairs, Request, Sampling
from shard.wire import codec, extensions
from shard.wire.client import ShardClient, ShardError
from tests.support.backends import AppendingBackend
from tests.support.shards import make_engine, run_alone, serving_engine, token_ids


@pytest.fixture
def parts(tiny_model):
    return make_engine(tiny_model(), AppendingBackend)


@pytest.fixture
def client(parts):
    with serving_engine(parts[0]) as path, ShardClient(path) as client:
        yield client


def test_options_survive_the_trip_and_plain_requests_need_none():
    plain = Request(1, "a", 2)
    sampling = Sampling(presence_penalty=0.5, min_p=0.1, logit_bias=((3, -1.5),), grammar_after="\n")
    full = Request(1, "a", 2, sampling, input_ids=(4, 5), min_new_tokens=1, stop_token_ids=(6,), label="x")
    assert extensions.write_options([plain]) is None
    assert extensions.with_options([plain, plain], extensions.write_options([plain, full])) == [plain, full]


def test_frames_survive_the_trip_as_records():
    notation = Notation(True, "'", Pairs("<", "[a-z]+", ">", "\n", "</f>", "</p>", is_padded=True))
    frames = (Frame("reply: hole0\n", (Hole('{"é": 1}', notation, "a tool"),), "reply: /a/"), Frame("x"))
    asked = Request(1, "a", 2, Sampling(frames=frames))
    (received,) = extensions.with_options([Request(1, "a", 2)], extensions.write_options([asked]))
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


@pytest.mark.parametrize(
    "line", [b"", b"[]", b'[[{"id": 3}, {}]]', b'[[{"input_ids": ["a"]}, {}]]', b"[" * 9999]
)
def test_unreadable_options_are_the_clients_error(client, line):
    message = client.schema["PrefillRequest"](batch={"requests": [{"inputs": "a"}]}).SerializeToString()
    with pytest.raises(ShardError, match="options") as failure:
        client.call("PrefillWithOptions", line + b"\n" + message)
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
