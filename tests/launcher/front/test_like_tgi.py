"""One table of requests, put to the built-in front and, where it is present, to TGI's own router."""

import json

import pytest

from tests.support.fronts import events, http_client, running_front
from tests.support.http_cases import CASES, generate
from tests.support.http_shapes import matches, without_additions
from tests.support.peers import ROUTER_V3, peer
from tests.support.servers import serving
from tests.support.shards import CHUNKED, running_shard

pytestmark = pytest.mark.slow

OWN_VALUES = {"created", "model", "system_fingerprint", "owned_by"}


@pytest.fixture(scope="module")
def front(tiny_model):
    shard = running_shard(tiny_model(), max_input_tokens=64, max_total_tokens=128, **CHUNKED)
    with shard as socket_path, running_front(socket_path, tiny_model()) as client:
        yield client


@pytest.fixture(scope="module")
def router(tiny_model):
    model = ["--model-id", tiny_model(), "--backend", "cpu", "--dtype", "float32"]
    limits = ["--max-batch-size", 4, "--max-input-tokens", 64, "--max-total-tokens", 128]
    with serving("--router", peer(ROUTER_V3), *model, *limits) as server, http_client(server.url) as client:
        yield client


def send(client, path, body):
    if body is None:
        return client.get(path)
    content = body if isinstance(body, bytes) else json.dumps(body)
    return client.post(path, content=content, headers={"content-type": "application/json"})


def content_of(response):
    return events(response) if response.headers["content-type"] == "text/event-stream" else response.json()


def checked(client, case):
    response = send(client, case.path, case.body)
    assert response.status_code == case.status, response.text
    assert case.shape is None or matches(content_of(response), case.shape), response.text
    return response


def comparable(value, key=None):
    """Without what names a server or a moment, with choices in order, and with room for rounding."""
    if key == "delta":  # the router repeats the role in each
        return value["content"]
    if isinstance(value, dict):
        value = without_additions(value)
        return {name: comparable(item, name) for name, item in value.items() if name not in OWN_VALUES}
    if isinstance(value, list):
        items = sorted(value, key=lambda choice: choice["index"]) if key == "choices" else value
        return [comparable(item) for item in items]
    if key == "id" and isinstance(value, str):
        return ""
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


@pytest.mark.parametrize("name", CASES)
def test_the_front_gives_tgis_status_and_shape(front, name):
    response = checked(front, CASES[name])
    if response.is_error:
        assert matches(response.json(), {"error": str, "error_type": str})


@pytest.mark.parametrize("name", CASES)
def test_the_router_gives_the_same_answer(front, router, name):
    case = CASES[name]
    theirs, ours = checked(router, case), checked(front, case)
    assert {header for header in theirs.headers if header.startswith("x-")} <= set(ours.headers)
    if case.shape is not None and case.same_values:
        assert comparable(content_of(ours)) == comparable(content_of(theirs))
        for header in ("x-prompt-tokens", "x-generated-tokens", "x-compute-characters"):
            assert ours.headers.get(header) == theirs.headers.get(header)


def test_info_has_all_of_the_routers_keys_and_its_limits(front, router):
    ours, theirs = front.get("/info").json(), router.get("/info").json()
    assert theirs.keys() <= ours.keys()
    assert all(ours[key] == theirs[key] for key in theirs if key.startswith("max_"))


def test_every_tgi_metric_has_a_namesake_of_the_same_type_in_the_router(front, router):
    def declared(client):
        client.post("/generate", json=generate())
        client.post("/generate", json=generate(""))
        return {line for line in client.get("/metrics").text.splitlines() if line.startswith("# TYPE tgi_")}

    # The router declares a counter only once it has counted something.
    unused = {"# TYPE tgi_batch_inference_failure counter", "# TYPE tgi_batch_concat counter"}
    # The router exports this one as a summary, although TGI's dashboard queries a histogram's buckets.
    as_the_dashboard_wants = {"# TYPE tgi_request_skipped_tokens histogram"}
    assert declared(front) - declared(router) - unused == as_the_dashboard_wants
