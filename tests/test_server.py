import math
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from shard.server import HEALTH_PROBE_ID
from shard.types import CachedBatch, GrammarType, Limits, Request, Sampling
from shard.wire.client import ShardClient, ShardError
from tests.support.adapters import three_adapters
from tests.support.backends import FakeBackend
from tests.support.models import BOS
from tests.support.shards import finish, make_engine, run_alone, running_shard, serving_engine, wait_until


@pytest.fixture
def parts(tiny_model):
    return make_engine(tiny_model(), FakeBackend)


@pytest.fixture
def socket_path(parts):
    with serving_engine(parts[0]) as path:
        yield path


@pytest.fixture(params=["v2", "v3", None])
def client(socket_path, request):
    with ShardClient(socket_path, request.param) as client:
        yield client


@pytest.fixture
def v3(socket_path):
    with ShardClient(socket_path, "v3") as client:
        yield client


def warmup(client, inputs=None, total=None, samples=()):
    name = "max_input_tokens" if client.schema.version == "v3" else "max_input_length"
    fields = {name: inputs, "max_total_tokens": total, "batch": {"requests": samples}}
    return client.call("Warmup", client.schema["WarmupRequest"](**fields))


def test_start_up_calls_describe_fixed_slots(client, socket_path):
    assert list(client.call("ServiceDiscovery").urls) == [f"unix://{socket_path}"]
    info = client.call("Info")
    assert (info.requires_padding, info.dtype, info.device_type, info.speculate) == (
        True,
        "float32",
        "fake",
        0,
    )
    assert getattr(info, "block_size", 1) == 1
    assert not info.HasField("window_size")
    assert client.limits() == Limits(4, 128, 256)
    assert stat.S_IMODE(os.stat(socket_path).st_mode) == 0o600


def test_every_field_crosses_the_wire(client, tiny_model):
    sampling = Sampling(0.5, 40, 0.75, 0.875, True, 2**64 - 1, 1.25, 0.5, True, "[a-z é]+", GrammarType.REGEX)
    request = Request(2**63, "Once upon a time", 12, sampling, 4, ("zz",), True, True, 3)
    direct = run_alone(make_engine(tiny_model(), FakeBackend)[0], request)
    for theirs, ours in zip(run_alone(client, request), direct, strict=True):
        assert (theirs.request_id, theirs.generated_text) == (ours.request_id, ours.generated_text)
        for a, b in zip(*((e.token, *e.top_tokens, *e.prefill_tokens) for e in (theirs, ours)), strict=True):
            assert a._replace(logprob=0) == b._replace(logprob=0)
            assert a.logprob == pytest.approx(b.logprob, abs=1e-5, nan_ok=True)


def test_steps_report_real_timings_and_filter_and_clear_never_fail(client):
    first = client.prefill(3, [Request(1, "a", 9), Request(2, "b", 9)])
    for step in (first, client.decode([first.batch])):
        assert 0 < step.forward_ns < step.forward_ns + step.decode_ns <= step.total_ns
    assert client.filter(3, [2]) == CachedBatch(3, (2,), 256)
    assert client.filter(404, [2]) == CachedBatch(404, (), 0)
    client.clear(0)  # an id of 0 is an id, not "everything"
    assert client.decode([CachedBatch(3, (2,))]).batch.request_ids == (2,)


def test_unset_parameters_mean_greedy(client):
    bare = {"batch": {"requests": [{"inputs": "a", "stopping_parameters": {"max_new_tokens": 1}}]}}
    (generation,) = client.call("Prefill", client.schema["PrefillRequest"](**bare)).generations
    assert not generation.generated_text.HasField("seed")


def test_errors_have_their_own_codes(client, parts):
    def code(call, *arguments):
        with pytest.raises(ShardError) as failure:
            call(*arguments)
        return failure.value.code.name

    assert code(client.prefill, 0, [Request(1, "a", 0)]) == "INVALID_ARGUMENT"
    assert code(client.prefill, 0, [Request(id_, "a", 2) for id_ in range(5)]) == "RESOURCE_EXHAUSTED"
    assert code(client.decode, [CachedBatch(0, ())]) == "NOT_FOUND"
    client.health()
    parts[1].fault = "prefill"
    assert code(client.prefill, 0, [Request(1, "a", 2)]) == code(client.health) == "INTERNAL"


def test_a_prompt_far_over_the_limit_is_the_clients_error(client):
    with pytest.raises(ShardError, match="in its first") as failure:
        client.prefill(0, [Request(1, "1" * 1_000_000, 2)])
    assert failure.value.code is grpc.StatusCode.INVALID_ARGUMENT


def test_a_call_past_the_size_limit_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr("shard.server._SPARE_BYTES", 0)
    with running_shard(tiny_model(), FakeBackend, max_batch_size=1) as path, ShardClient(path) as client:
        with pytest.raises(ShardError, match="larger than max"):
            client.prefill(0, [Request(1, "1" * (9 << 20), 2)])
        assert run_alone(client, Request(1, "a", 1))


def test_a_prefill_whose_caller_has_gone_leaves_no_batch(client, parts):
    engine, backend = parts
    proceed, prefill = threading.Event(), backend.prefill
    backend.prefill = lambda spans: (proceed.wait(30), prefill(spans))[-1]
    batch = {"requests": [{"inputs": "a", "stopping_parameters": {"max_new_tokens": 9}}]}
    call = client._methods[client.schema, "Prefill"].future(client.schema["PrefillRequest"](batch=batch))
    wait_until(lambda: engine.free_slots == 3)
    call.cancel()
    for _ in range(3):  # on the same connection, so the cancellation has arrived by their end
        client.health()
    proceed.set()
    wait_until(lambda: engine.free_slots == 4)


def test_our_client_learns_why_a_request_in_company_ended(socket_path):
    with ShardClient(socket_path) as client:
        results = finish(client, client.prefill(0, [Request(1, "a", 2), Request(2, "é" * 200, 2)]))
    (ended,) = results[2]
    assert ended.refused and "the limit is 128" in ended.error and math.isnan(ended.token.logprob)
    assert [entry.error for entry in results[1]] == [None, None]


@pytest.mark.parametrize("client", ["v2", "v3"], indirect=True)
def test_health_and_its_probe_answer_with_every_slot_taken_and_the_device_busy(client, parts):
    engine, backend = parts
    batch = client.prefill(0, [Request(id_, "a", 9, ignore_eos_token=True) for id_ in range(4)]).batch
    entered, proceed, decode = threading.Event(), threading.Event(), backend.decode
    backend.decode = lambda spans: (entered.set(), proceed.wait(30), decode(spans))[-1]
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(client.decode, [batch])
        assert entered.wait(30)
        assert client.prefill(HEALTH_PROBE_ID, [Request(HEALTH_PROBE_ID, "liveness", 1)]).batch is None
        client.health()
        client.info()
        assert not busy.done()
        proceed.set()
        assert len(busy.result().generations) == 4
    assert engine.free_slots == 0


def test_warmup_accepts_an_oversized_batch_and_takes_no_slot(client, parts, logs):
    sample = {"inputs": "_test " * 900_000, "truncate": 100, "prefill_logprobs": True}
    assert warmup(client, 100, 200, [sample] * 6).max_supported_total_tokens == 4 * 256
    assert parts[0].free_slots == 4
    assert any("--max-batch-size 4" in line for line in logs)


def test_v3_warmup_echoes_given_limits_and_chooses_the_others(v3):
    for asked, agreed in [((100, 200), (100, 200)), ((None, 64), (63, 64)), ((9, None), (9, 256))]:
        reply = warmup(v3, *asked)
        assert (reply.max_input_tokens, reply.max_total_tokens) == agreed


@pytest.mark.parametrize(
    ("limits", "cause"), [((129, 256), "input-tokens is 129.*128"), ((128, 300), "total-tokens is 300.*256")]
)
def test_warmup_refuses_limits_beyond_the_shards(client, limits, cause):
    with pytest.raises(ShardError, match=cause):
        warmup(client, *limits)


def test_a_router_that_could_choose_no_adapter_fails_its_warmup(tiny_model):
    with running_shard(tiny_model(), lora_adapters=three_adapters(tiny_model())) as path:
        with ShardClient(path, "v2") as client, pytest.raises(ShardError, match="v2 cannot choose one"):
            warmup(client)
        with ShardClient(path, "v3") as client:
            assert warmup(client).max_total_tokens == 256


def test_slots_can_be_described_as_blocks(tiny_model):
    with running_shard(tiny_model(), FakeBackend, slots_as_blocks=True) as path, ShardClient(path) as client:
        info = client.call("Info")
        assert (info.requires_padding, info.block_size) == (False, 4096)
        assert warmup(client, samples=[{}]).max_supported_total_tokens == 5 * 4096
        assert client.limits().slots == 4


def test_a_prompt_limit_left_to_the_shard_fits_the_routers_prefill_budget(v3):
    assert v3.call("Warmup", v3.schema["WarmupRequest"](max_prefill_tokens=100)).max_input_tokens == 100


def test_generate_and_chat_each_feed_one_bos(client, parts):
    client.prefill(0, [Request(1, "hello", 1), Request(2, "<s>hello", 1, add_special_tokens=False)])
    generate, chat = (span.tokens for span in parts[1].calls[0][1])
    assert generate == chat and generate.count(BOS) == 1


@pytest.mark.parametrize(("router_knows_the_field", "bos_count"), [(True, 0), (False, 1)])
def test_warmup_shows_whether_false_means_false(v3, parts, router_knows_the_field, bos_count):
    warmup(v3, samples=[{"add_special_tokens": router_knows_the_field}])
    v3.prefill(0, [Request(1, "hello", 1, add_special_tokens=False)])
    assert parts[1].calls[0][1][0].tokens.count(BOS) == bos_count


def test_v3_chunks_are_read_and_an_image_is_refused(v3, parts):
    def prefill(*chunks):
        request = {"input_chunks": {"chunks": chunks}, "stopping_parameters": {"max_new_tokens": 1}}
        v3.call("Prefill", v3.schema["PrefillRequest"](batch={"requests": [request]}))

    prefill({"text": "1"}, {"text": "23"})
    assert len(parts[1].calls[0][1][0].tokens) == 3
    with pytest.raises(ShardError, match="Images are not supported"):
        prefill({"text": "a"}, {"image": {"data": b"x"}})


def test_reflection_lists_and_describes_every_service(socket_path):
    services = [f"generate.{version}.TextGenerationService" for version in ("v2", "v3")]
    services.append("neuron_shard.Extensions")
    ask = reflection_pb2.ServerReflectionRequest
    questions = [ask(list_services=""), *(ask(file_containing_symbol=name) for name in services)]
    with grpc.insecure_channel(f"unix:{socket_path}") as channel:
        listing, *files = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter(questions)
        )
    assert [service.name for service in listing.list_services_response.service] == services
    described = (reply.file_descriptor_response.file_descriptor_proto[0] for reply in files)
    assert [len(FileDescriptorProto.FromString(file).service[0].method) for file in described] == [8, 8, 5]


def test_a_shard_that_generates_refuses_windows(v3):
    with pytest.raises(ShardError, match="has no encoder"):
        v3.encode([np.zeros((2, 3), np.int32)])
