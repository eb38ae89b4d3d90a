"""What TGI 3.3.7's routers sent, byte for byte, checked against what a router relies on in the replies."""

from collections import defaultdict

import grpc
import pytest

from shard.server import HEALTH_PROBE_ID
from shard.wire import codec
from shard.wire.client import ShardClient, ShardError
from shard.wire.schema import VERSIONS
from tests.end_to_end.record import SHAPE, endless_engine, read_calls
from tests.support.shards import run_alone, serving_engine, token_ids


def replay(client, engine):
    """Returns the requests, the generations of each, and the number of probes and refusals."""
    requests, received, held, events = {}, defaultdict(list), {}, []
    for method, data in read_calls(client.schema.version):
        message = client.schema[f"{method}Request"].FromString(data)
        size = message.ByteSize()
        message.DiscardUnknownFields()
        assert message.ByteSize() == size, f"{method} has a field that our schema lacks"
        try:
            reply = client.call(method, message)
        except ShardError as error:
            assert (error.code, "grammar" in str(error)) == (grpc.StatusCode.INVALID_ARGUMENT, True)
            events.append("refusal")
            continue
        if method == "Prefill" and message.batch.id == HEALTH_PROBE_ID:
            events.append("probe")
            continue
        events.append(method)
        if method == "Prefill":
            for entry in message.batch.requests:
                requests[entry.id] = codec.read_request(
                    entry, states_special_tokens=client.schema.version == "v3"
                )
        elif method == "Decode":
            for batch in message.batches:
                assert list(batch.request_ids) == held.pop(batch.id)
        elif method in ("FilterBatch", "ClearCache"):
            held.pop(message.batch_id if method == "FilterBatch" else message.id, None)
        elif method == "Warmup":
            assert reply.max_supported_total_tokens >= SHAPE["max_total_tokens"]
        if method in ("Prefill", "Decode", "FilterBatch") and reply.HasField("batch"):
            held[reply.batch.id] = list(reply.batch.request_ids)
        if method in ("Prefill", "Decode"):
            for generation in codec.read_step(reply).generations:
                received[generation.request_id].append(generation)
        assert engine.free_slots == SHAPE["max_batch_size"] - sum(map(len, held.values()))
    assert not held
    return requests, received, events


@pytest.mark.parametrize("version", VERSIONS)
def test_a_routers_session_gives_each_request_the_tokens_that_it_gets_alone(tiny_model, version):
    engine = endless_engine(tiny_model())
    with serving_engine(engine) as socket_path, ShardClient(socket_path, version) as client:
        requests, received, events = replay(client, engine)
        assert {*client.schema.methods, "probe"} <= set(events)
        assert events.count("refusal") == 1
        assert received.keys() == requests.keys()
        hang_ups = [number for number, generations in received.items() if not generations[-1].generated_text]
        assert len(hang_ups) >= 3
        for number, request in requests.items():
            alone, tokens = token_ids(run_alone(engine, request)), token_ids(received[number])
            assert tokens == (alone[: len(tokens)] if number in hang_ups else alone)
