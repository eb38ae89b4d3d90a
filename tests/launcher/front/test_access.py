"""What a stranger, a web page or a reader of the log can learn."""

import pytest

from tests.support.fronts import metric
from tests.support.http_cases import CHATS, COMPLETIONS, chat, complete, generate
from tests.support.routers import MODEL_ID

PAGE = "https://page.example"
ADAPTER = {"lora_adapters": (("customer-acme", ""),)}
KEY = {"authorization": "Bearer made-up-key"}


def from_a_page(client, origin, **headers):
    preflight = {"origin": origin, "access-control-request-method": "POST"}
    return [
        client.options("/generate", headers=preflight),
        client.post("/generate", json=generate(), headers={"origin": origin, **headers}),
        client.get("/info", headers={"origin": origin, **headers}),
    ]


def allowed(replies):
    return [reply.headers.get("access-control-allow-origin") for reply in replies]


def test_no_foreign_origin_is_allowed_by_default(gated_front):
    client, _ = gated_front()
    assert allowed(from_a_page(client, PAGE) + from_a_page(client, "null")) == [None] * 6


def test_a_named_origin_is_allowed_and_its_preflight_needs_no_key(gated_front):
    client, _ = gated_front(cors_allow_origin=(PAGE,), api_key="made-up-key")
    replies = from_a_page(client, PAGE, **KEY)
    assert allowed(replies) == [PAGE] * 3 and {reply.status_code for reply in replies} == {200}
    assert allowed(from_a_page(client, "https://other.example", **KEY)) == [None] * 3


@pytest.mark.parametrize(
    ("host", "config", "status"),
    [
        ("page.example:3000", {}, 403),
        ("page.example:3000", {"cors_allow_origin": ("http://page.example:3000",)}, 200),
        ("page.example:3000", {"hostname": "0.0.0.0"}, 200),  # only the setting: the socket stays on loopback
        ("localhost:3000", {}, 200),
        ("[::1]:3000", {}, 200),
    ],
)
def test_a_page_whose_name_was_pointed_at_loopback_is_refused(gated_front, host, config, status):
    client, _ = gated_front(**config)
    as_browser = {"host": host, "origin": f"http://{host}"}
    assert client.post("/generate", json=generate(), headers=as_browser).status_code == status
    assert client.post("/generate", json=generate(), headers={"host": host}).status_code == 200


def test_with_a_key_only_the_probes_are_open_and_they_name_nothing(reusing_front):
    client, _ = reusing_front(ADAPTER, api_key="made-up-key")
    assert client.post(CHATS, json=chat(model="customer-acme"), headers=KEY).status_code == 200
    paths = client.get("/api-doc/openapi.json", headers=KEY).json()["paths"]
    others = ["/docs", "/api-doc/openapi.json", "/v1/models/customer-acme", "/v1/models/", "/health/../info"]
    statuses = {}
    for path in [*paths, *others]:
        for method in ("GET", "HEAD", "POST", "OPTIONS"):
            reply = client.request(method, path)
            statuses.setdefault(reply.status_code, set()).add(path)
            assert not any(name in f"{reply.text}{reply.headers}" for name in ("customer-acme", MODEL_ID))
    assert statuses[200] == statuses[405] == {"/health", "/ping", "/metrics"}
    assert statuses.keys() == {200, 401, 405}
    assert metric(client, 'tgi_request_failure{err="unauthorized"}') == len(statuses[401])
    assert client.get("/info", headers=KEY).json()["model_id"] == MODEL_ID


def test_the_key_may_come_in_either_header_on_any_route(gated_front):
    client, _ = gated_front(api_key="made-up-key")
    for headers, status in [
        ({"x-api-key": "made-up-key"}, 200),
        ({"x-api-key": "made-up-key", "authorization": "Bearer other"}, 200),
        ({"x-api-key": "other", **KEY}, 200),
        ({"x-api-key": "made-up"}, 401),
        ({"x-api-key": ""}, 401),
    ]:
        assert client.get("/info", headers=headers).status_code == status


def test_the_log_holds_no_text_of_a_request(reusing_front, logs):
    client, _ = reusing_front()
    patterns = [r"(Jane Madeup|John Madeup) \1", "(?P<Madeup", "Madeup(?=x)"]
    schemas = [{"type": "string", "format": "Madeup"}, {"$ref": "#/Madeup"}, {"type": "Madeup"}]
    grammars = [
        {"type": kind, "value": each}
        for kind, all_ in [("regex", patterns), ("json", schemas)]
        for each in all_
    ]
    for grammar in grammars:
        assert client.post("/generate", json=generate("Madeup", grammar=grammar)).status_code == 422
        together = complete("Madeup", n=3, response_format=grammar, stream=True, user="Madeup")
        assert client.post(COMPLETIONS, json=together).status_code == 422
    assert client.post(CHATS, json=chat({"role": "user", "content": "Madeup"}, model="Madeup")).is_success
    assert client.post("/Madeup?Madeup", json=chat()).status_code == 404
    assert any("was refused" in line for line in logs)
    assert not [line for line in logs if "Madeup" in line]
