"""What our default settings keep from strangers and from the log, with TGI's real routers."""

import contextlib
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.adapters import three_adapters
from tests.support.models import featured_model
from tests.support.routers import ROUTERS
from tests.support.servers import router_for, serving
from tests.support.stand_ins import FAST_NEURON_SHARD

pytestmark = pytest.mark.slow

KEY = {"headers": {"Authorization": "Bearer sesame"}}
PAGE = "https://page.example"
CHAT = {"messages": [{"role": "user", "content": "Paris"}], "max_tokens": 8, "temperature": 0}


def allowed_origins(server, origin):
    """What a preflight, a POST and a GET tell a browser whose page is at `origin`."""
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST", **KEY["headers"]}
    body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60) as client:
        replies = client.options("/generate"), client.post("/generate", json=body), client.get("/info")
    assert [reply.status_code for reply in replies] == [200] * 3
    return {reply.headers.get("access-control-allow-origin") for reply in replies}


@contextlib.contextmanager
def behind(version, model, *flags):
    with serving(
        "--model-id", model, "--router", router_for(version), *flags, command=FAST_NEURON_SHARD
    ) as server:
        yield server


@pytest.fixture(scope="module", params=ROUTERS)
def keyed(request, tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("models") / "private-project")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    check = "{% if messages[0].role == 'tool' %}{{ raise_exception(messages[0].content) }}{% endif %}"
    settings["chat_template"] = check + settings["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with behind(request.param, folder, "--api-key", "sesame", "--log-level", "trace") as server:
        yield server


def test_no_page_may_read_a_reply(keyed):
    assert allowed_origins(keyed, PAGE) == allowed_origins(keyed, "null") == {None}


@pytest.mark.parametrize(("named", "others"), [(PAGE, None), ("*", "*")])
def test_an_origin_that_is_named_may(tiny_model, named, others):
    with behind("v3", tiny_model(), "--cors-allow-origin", named) as server:
        assert allowed_origins(server, PAGE) == {named}
        assert allowed_origins(server, "https://other.example") == {others}


def test_the_routes_that_need_no_key_do_not_name_the_model(keyed):
    replies = [keyed.get(route) for route in ("/info", "/v1/models", "/metrics", "/api-doc/openapi.json")]
    assert [reply.url.path for reply in replies if "private-project" in reply.text] == []
    assert keyed.post("/v1/chat/completions", CHAT).status_code == 401
    [listed] = replies[1].json()["data"]
    assert keyed.post("/v1/chat/completions", {**CHAT, "model": listed["id"]}, **KEY).status_code == 200


def test_a_refusal_quotes_the_request_to_its_client_and_not_to_the_log(keyed):
    def generating(kind, value):
        return "/generate", {"inputs": "a", "parameters": {"grammar": {"type": kind, "value": value}}}

    requests = [
        generating("regex", r"(Madeup) \1"),
        generating("json", {"type": "Madeup", "properties": {}}),
        generating("json", {"properties": {"a": {"type": "string", "format": "Madeup"}}}),
        ("/v1/chat/completions", {"messages": [{"role": "tool", "content": "Madeup"}]}),
    ]
    replies = [keyed.post(route, body, **KEY) for route, body in requests]
    assert all(reply.is_error for reply in replies)
    assert ["Madeup" in reply.text for reply in replies[1:]] == [True] * 3
    keyed.wait_for_log("router: Template error")
    assert "Madeup" not in keyed.output()


def test_an_address_in_a_prompt_is_text_even_if_the_checkpoint_has_a_vision_tower():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        prompt = f"![](http://127.0.0.1:{unused.getsockname()[1]}/a.png)"
        unused.shutdown(socket.SHUT_RDWR)  # it keeps the port, and refuses a fetch at once
        with behind("v3", featured_model("gemma3")) as server:
            reply = server.generate(prompt, max_new_tokens=2)
    assert reply.status_code == 200, reply.text


def test_a_router_on_path_changes_nothing_unless_it_is_asked_for(tiny_model):
    _, folder = three_adapters(tiny_model())[0]
    flags = "--model-id", tiny_model(), "--lora-adapters", f"sql={folder}"
    names = ["sql", "slq"] * 18
    with serving(*flags, env={"PATH": router_for("v3").parent}) as server, ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda name: server.generate("Paris", max_new_tokens=4, adapter_id=name), names)
        assert [reply.is_success for reply in replies] == [name == "sql" for name in names]
        plain, unpenalised = (
            server.post("/v1/chat/completions", CHAT | more).json()["choices"]
            for more in ({}, {"presence_penalty": 0})
        )
    assert plain == unpenalised
