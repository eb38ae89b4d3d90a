"""A reply names the model that answered, and an adapter speaks as it was trained to."""

import json
import shutil

import numpy as np
import pytest

from tests.support.fronts import events
from tests.support.http_cases import CHATS, COMPLETIONS, LETTERS, chat, complete, generate
from tests.support.models import VOCAB_SIZE
from tests.support.routers import MODEL_ID

TUNED = {"lora_adapters": (("tuned", ""),)}


def names_in_replies(client, model):
    names = set()
    response = {"input": "Hello", "max_output_tokens": 2}
    for path, body in [
        (CHATS, chat()),
        (COMPLETIONS, complete()),
        ("/v1/responses", response),
        ("/invocations", chat()),
    ]:
        names.add(client.post(path, json=body | {"model": model}).json()["model"])
        for event in events(client.post(path, json=body | {"model": model, "stream": True})):
            names.add(event.get("response", event).get("model") if event != "[DONE]" else None)
    return names - {None}


@pytest.mark.parametrize("asked", ["sql", "tgi", "dummy", "", None, MODEL_ID])
def test_without_adapters_any_name_gets_the_base_and_is_told_so(reusing_front, asked):
    client, _ = reusing_front()
    assert names_in_replies(client, asked) == {MODEL_ID}
    for path in ("/", "/generate", "/generate_stream"):
        assert client.post(path, json=generate() | {"model": asked}).headers["x-served-model"] == MODEL_ID


def test_with_adapters_placeholders_mean_the_base_and_unknown_names_are_refused(reusing_front):
    client, _ = reusing_front(TUNED, served_model_name=("first", "second"))
    for asked, answering in {"tgi": "first", "dummy": "first", "second": "second", "tuned": "tuned"}.items():
        assert names_in_replies(client, asked) == {answering}
        assert client.get(f"/v1/models/{asked}").json()["id"] == answering
        assert (
            client.post("/generate", json=generate(adapter_id=asked)).headers["x-served-model"] == answering
        )
    for path, body in [
        (CHATS, chat()),
        ("/chat_tokenize", chat()),
        (COMPLETIONS, complete()),
        ("/", generate()),
    ]:
        assert client.post(path, json=body | {"model": "tunde"}).status_code == 422


def test_an_adapter_has_its_own_template_ending_and_defaults(reusing_front, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "tuned")
    ending = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["7"]
    template = "{% for each in messages %}TUNED {{ each.content }}{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ending, "do_sample": False}))
    own = {"adapter_tokenizers": (("tuned", str(folder)),)}
    client, backend = reusing_front(TUNED | own, generation_defaults=True, **own)
    backend.logits_for = lambda tokens: np.float32(np.arange(VOCAB_SIZE) == ending)

    def prompt(model):
        return client.post("/chat_tokenize", json=chat(model=model)).json()["templated_text"]

    def answer(**fields):
        [choice] = client.post(CHATS, json=chat(**fields)).json()["choices"]
        return choice["message"]["content"], choice["finish_reason"]

    assert prompt("tuned") == "TUNED Where is Paris?" and "TUNED" not in prompt("tgi")
    assert answer(model="tgi") == ("777777", "length")
    assert answer(model="tuned", temperature=None) == ("", "stop")
    assert answer(model="tuned", response_format=LETTERS) == ("qwxz", "stop")
