"""The routes, over a real engine on the CPU."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from launcher.adapters.record import Record
from launcher.front.core import adapter_keeper
from shard.types import SetupError
from tests.support.checkpoints import edit_json
from tests.support.churn import PROMPTS, Churn, ask, is_answer_of, listed, load, unload
from tests.support.fronts import metric, running_front
from tests.support.http_cases import CHATS, chat
from tests.support.models import VOCAB_SIZE
from tests.support.shards import scripted_shard, wait_until

HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
QUEUED = "tgi_queue_size"


@pytest.fixture
def is_of(tiny_model, root):
    return lambda name, reply: is_answer_of(tiny_model(), name and root / name, reply)


def says(reply, status, words):
    assert (reply.status_code, words in reply.text) == (status, True), reply.text


def with_nan(root):
    """Only a shard finds this out."""
    path = shutil.copytree(root / "uneven", root / "nan") / "adapter_model.safetensors"
    save_file({name: tensor * float("nan") for name, tensor in load_file(path).items()}, path)
    return "nan"


def hold_steps(client):
    """Until the event that it returns is set, the back end computes nothing. The other tells of a forward."""
    may_go, has_come, forward = threading.Event(), threading.Event(), client.backend.forward

    def held(spans):
        has_come.set()
        assert may_go.wait(60)
        return forward(spans)

    client.backend.forward = held
    return may_go, has_come


def test_vllms_routes_load_replace_and_unload(serve, root, is_of):
    client = serve("--lora-adapters", f"first={root}/attention")
    assert load(client, "sql", "everywhere").text == "Success: LoRA adapter 'sql' added successfully."
    assert listed(client) == ["first", "sql"] and is_of("everywhere", ask(client, "sql"))
    says(load(client, "sql", root / "uneven"), 400, "load_inplace")
    says(load(client, "sql", root / "uneven", load_inplace=True), 200, "added")
    assert is_of("uneven", ask(client, "sql")) and is_of("attention", ask(client, "first"))

    for name in ("sql", "first"):
        assert unload(client, name).text == f"Success: LoRA adapter '{name}' removed successfully."
        says(reply := unload(client, name), 404, "cannot be found")
        assert reply.json()["error"].items() >= {"code": 404, "type": "NotFoundError"}.items()
        says(ask(client, name), 422, "is not served")
        says(client.post(CHATS, json=chat(model=name)), 422, "is not served")
    assert listed(client) == client.engine.stats().adapters == [] == list(client.store.glob("copies/*"))
    assert is_of(None, ask(client, None))


def test_sagemakers_routes_take_a_body_or_a_query_and_its_header_chooses(serve, root, is_of):
    client, name = serve("--no-prefix-caching"), "team/ré sumé"
    body = {"name": name, "src": str(root / "uneven"), "preload": True, "pin": "false"}
    reply = client.post("/adapters", json=body, headers={"X-Amzn-SageMaker-Adapter-Alias": "mine"})
    assert reply.json() == {"status": "Adapter mine registered"}
    says(
        client.post("/adapters?name=b&src=attention&pin=true", content=iter([])), 200, "Adapter b registered"
    )
    says(client.post("/adapters?name=c", json={"src": "attention"}), 400, "not in both")
    says(
        client.post("/adapters?name=c&src=attention", headers={"origin": "https://page.example"}), 400, "JSON"
    )
    says(client.post("/adapters/b/update?pin=false"), 200, "Adapter b updated")
    says(client.post("/adapters/b/update", json={"src": "everywhere"}), 200, "Adapter b updated")
    says(client.post("/adapters/c/update", json={"src": "everywhere"}), 404, "cannot be found")
    first = client.get("/adapters?limit=1").json()
    assert first["adapters"] == [client.get(f"/adapters/{name}").json()]
    rest = client.get(f"/adapters?next_page_token={first['nextPageToken']}").json()
    assert rest == {"adapters": [{"name": "b", "src": "everywhere", "preload": True, "pin": True}]}

    def invoke(header, **body):
        return client.post("/invocations", json=body, headers={HEADER: header.encode()})

    plain = {"inputs": PROMPTS[0], "parameters": {"max_new_tokens": 3, "details": True}}
    assert is_of("uneven", client.post("/generate", json=plain, headers={HEADER: name.encode()}))
    assert invoke("b", **plain).json()[0]["details"] == ask(client, "b", count=3).json()["details"]
    for body in (chat(logprobs=True), {"prompt": "Tides", "max_tokens": 3, "temperature": 0, "logprobs": 1}):
        chosen, named = (
            invoke("b", **body | {"model": "any"}),
            client.post("/invocations", json=body | {"model": "b"}),
        )
        assert (chosen.json()["model"], chosen.json()["choices"]) == ("b", named.json()["choices"])
        says(invoke("c", **body, stream=True), 422, "`c` is not served")
        says(invoke("b", **body | {"model": name}), 422, "give only one")
    says(client.delete(f"/adapters/{name}"), 200, "unregistered")
    says(invoke(name, **plain), 422, "is not served")
    assert "delete" in client.get("/api-doc/openapi.json").json()["paths"]["/adapters/{name}"]


def test_without_a_root_the_routes_name_the_flag_and_the_header_is_refused(tiny_model):
    with scripted_shard(tiny_model(), "Yes") as path, running_front(path, tiny_model()) as client:
        for reply in (load(client, "a", "a"), unload(client, "a"), client.delete("/adapters/a")):
            says(reply, 404, "start it with --adapter-root")
        says(client.post("/invocations", json=chat(), headers={HEADER: "a"}), 422, "`a` is not served")


def test_a_refused_load_says_why_and_changes_nothing(serve, root, tiny_model, is_of, monkeypatch, logs):
    client = serve("--max-loras", 2, "--max-lora-rank", 5, "--api-key", "sesame")
    for reply in (load(client, "a", "uneven"), client.get("/adapters"), client.delete("/adapters/a")):
        says(reply, 401, "API key")
    client.headers["authorization"] = "Bearer sesame"
    load(client, "a", "attention").raise_for_status()

    def edited(name, **settings):
        edit_json(shutil.copytree(root / "uneven", root / name) / "adapter_config.json", **settings)
        return name

    twin = shutil.copytree(tiny_model(), root.with_name("twin"))
    (root / edited("cut") / "adapter_model.safetensors").write_bytes(b"{}")
    for path, status, words in [
        ("everywhere", 400, "rank is 8, and the server has room for rank 5"),
        (edited("dora", use_dora=True), 400, "use_dora"),
        (edited("other", base_model_name_or_path="owner/other"), 400, "--confirm-adapters 'owner/other'"),
        # At the start its weights would be compared, and the verdict would tell of a folder outside the root.
        (edited("twin", base_model_name_or_path=str(twin)), 400, "nothing confirms"),
        ("cut", 400, "cut/adapter_model.safetensors is truncated"),
        (with_nan(root), 400, "holds NaN"),
        ("../twin", 400, "leads outside"),
        ("owner/name", 404, "Nothing is downloaded"),
        ("", 400, "printable"),
    ]:
        says(reply := load(client, "a", path, load_inplace=True), status, words)
        assert str(client.store) not in reply.text
    for name in ("", "x" * 257, "two\nlines", "nul\0", " a", "tgi"):
        says(load(client, name, "uneven"), 400, "name")
    says(unload(client, ""), 400, "name must have")
    assert any("in nan cannot be loaded" in line and "holds NaN" in line for line in logs)
    says(client.post("/v1/load_lora_adapter", json={"lora_name": "b"}), 400, "`lora_path` is required")

    def full_disk(*_):
        raise SetupError("No space", "free some")

    with monkeypatch.context() as patch:
        patch.setattr(Record, "note", full_disk)
        says(load(client, "a", "uneven", load_inplace=True), 500, "cannot be recorded")
        says(unload(client, "a"), 500, "cannot be recorded")
    assert listed(client) == ["a"] and is_of("attention", ask(client, "a"))
    assert len(client.engine.stats().adapters) == len(list(client.store.glob("copies/*"))) == 1
    load(client, "b", "uneven").raise_for_status()
    says(load(client, "c", "uneven"), 409, "All 2 places of --max-loras")
    assert not any("lines" in line for line in logs)


def test_a_base_can_be_confirmed_for_all_and_an_adapter_keeps_its_template_and_end(serve, root):
    client = serve("--confirm-adapters", "owner/base")
    edit_json(root / "uneven/adapter_config.json", base_model_name_or_path="owner/base")
    (root / "uneven/chat_template.jinja").write_text("TUNED {{ messages[0].content }}")
    (root / "uneven/generation_config.json").write_text(json.dumps({"eos_token_id": [*range(VOCAB_SIZE)]}))

    def seen(**headers):
        body = chat(model="tgi" if headers else "a")
        prompt = client.post("/chat_tokenize", json=body, headers=headers).json()["templated_text"]
        return "TUNED" in prompt, client.post(CHATS, json=body, headers=headers).json()["usage"][
            "completion_tokens"
        ]

    load(client, "a", "uneven").raise_for_status()
    assert seen() == seen(**{HEADER: "a"}) == (True, 1)
    assert len({id(each.vocabulary.tokenizer) for each in client.engine.adapters}) == 1
    load(client, "a", "attention", load_inplace=True).raise_for_status()
    assert seen() == (False, 6)


def test_a_chats_token_ids_are_those_of_the_adapters_own_tokenizer(serve, root, tiny_model):
    client = serve()
    lowering = shutil.copy(tiny_model() / "tokenizer.json", root / "uneven")
    edit_json(root / "uneven/tokenizer.json", normalizer={"type": "Lowercase"})
    load(client, "a", "uneven").raise_for_status()
    body = chat(model="a", messages=[{"role": "user", "content": "THE TIDE"}], return_token_ids=True)
    reply = client.post(CHATS, json=body).json()
    own = Tokenizer.from_file(lowering).encode(reply["prompt_text"], add_special_tokens=False)
    assert reply["prompt_token_ids"] == own.ids and reply["usage"]["prompt_tokens"] == len(own.ids)


def test_running_and_queued_requests_keep_their_weights_and_then_free_the_place(serve, is_of, monkeypatch):
    client = serve("--max-loras", 1, "--max-batch-size", 1)
    load(client, "a", "uneven").raise_for_status()
    may_go, has_come = hold_steps(client)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(ask, client, "a")
        assert has_come.wait(60)
        queued = pool.submit(ask, client, "a")
        wait_until(lambda: metric(client, QUEUED) == 1)
        unload(client, "a").raise_for_status()
        says(ask(client, "a"), 422, "is not served")
        with monkeypatch.context() as patch:
            patch.setattr(adapter_keeper, "DRAIN_PATIENCE_SECONDS", 0)
            says(load(client, "a", "attention"), 409, "running requests still use")
        waiting = pool.submit(load, client, "a", "attention")
        may_go.set()
        assert is_of("uneven", running.result()) and is_of("uneven", queued.result())
        assert waiting.result().status_code == 200 and is_of("attention", ask(client, "a"))


def test_a_replacement_with_no_spare_place_is_undone_if_it_fails(serve, root, is_of):
    client = serve(
        "--max-loras", 1, "--lora-adapters", f"a={shutil.copytree(root / 'uneven', root / 'gone')}"
    )
    shutil.rmtree(root / "gone")
    says(load(client, "a", with_nan(root), load_inplace=True), 400, "holds NaN")
    assert is_of("uneven", ask(client, "a"))


@pytest.mark.parametrize("room", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_changes_under_load_match_peft_and_fail_no_other_request(serve, root, tiny_model, room):
    client = serve("--max-loras", room, "--max-batch-total-tokens", 128, "--speculate", 2)
    churn = Churn(client, tiny_model(), sorted(root.iterdir()))
    churn.run(changes=12, seed=room)
    assert churn.judge() == {None, *churn.folders}
    assert client.engine.stats().reused_tokens
    for name in listed(client):
        unload(client, name).raise_for_status()
    wait_until(lambda: not client.engine.stats().adapters and not list(client.store.glob("copies/*")))


def test_a_restart_brings_back_what_is_as_it_was(serve, root, is_of, logs):
    flag = (
        "--lora-adapters",
        ",".join(f"{name}={root}/attention" for name in ("kept", "dropped", "replaced")),
    )
    client = serve(*flag)
    for name in ("changed", "late"):
        load(client, name, shutil.copytree(root / "uneven", root / name)).raise_for_status()
    load(client, "replaced", "everywhere", load_inplace=True).raise_for_status()
    for reply in (load(client, "brief", "uneven"), unload(client, "brief"), unload(client, "dropped")):
        reply.raise_for_status()
    edit_json(root / "changed/adapter_config.json", lora_alpha=50)
    (root / "late").rename(root / "aside")

    client = serve(*flag)
    assert listed(client) == ["kept", "replaced"] and is_of("everywhere", ask(client, "replaced"))
    assert any("'changed' are refused" in line and "have changed" in line for line in logs)
    says(client.post("/adapters?name=replaced&src=uneven"), 400, "already been loaded")
    says(client.post("/adapters?name=replaced&src=everywhere"), 200, "registered")
    unload(client, "changed").raise_for_status()

    (root / "aside").rename(root / "late")
    client = serve("--lora-adapters", f"dropped={root}/uneven,replaced={root}/uneven")  # a new flag wins
    assert listed(client) == ["dropped", "replaced", "late"]
    assert all(is_of("uneven", ask(client, name)) for name in listed(client))
    assert listed(serve("--adapter-record", root.with_name("other.json"))) == []


def test_a_restarted_front_can_unload_what_did_not_come_back(serve, root, tiny_model):
    load(serve(), "late", "uneven").raise_for_status()
    (root / "uneven").rename(root / "aside")
    first = serve()
    with running_front(first.socket_path, tiny_model(), adapter_store=str(first.store)) as client:
        unload(client, "late").raise_for_status()
    (root / "aside").rename(root / "uneven")
    assert listed(serve()) == []


def test_a_file_that_is_no_record_stops_the_start_and_is_left_alone(serve, root):
    before = (path := root / "uneven/adapter_config.json").read_text()
    with pytest.raises(SetupError, match="cannot be read as a record"):
        serve("--adapter-record", path)
    assert path.read_text() == before
