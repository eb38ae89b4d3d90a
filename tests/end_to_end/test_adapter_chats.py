"""An adapter that was saved with its own chat template and ending keeps them in a real server."""

import json

import pytest

from tests.support.adapters import write_adapter
from tests.support.http_cases import CHATS, chat
from tests.support.models import VOCAB_SIZE
from tests.support.servers import serving


@pytest.mark.slow
def test_a_chat_with_an_adapter_is_laid_out_and_ended_as_it_was_trained(tiny_model, tmp_path):
    adapter = write_adapter(tmp_path / "tuned", tiny_model(), r=4, target_modules=["q_proj"])
    (adapter / "chat_template.jinja").write_text("TUNED {{ messages[0].content }}")
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(VOCAB_SIZE)]}))

    with serving("--model-id", tiny_model(), "--lora-adapters", f"tuned={adapter}") as server:
        prompts, lengths = {}, {}
        for model in ("tuned", "tgi"):
            prompts[model] = server.post("/chat_tokenize", chat(model=model)).json()["templated_text"]
            lengths[model] = server.post(CHATS, chat(model=model)).json()["usage"]["completion_tokens"]

    assert prompts["tuned"] == "TUNED Where is Paris?" and "TUNED" not in prompts["tgi"]
    assert lengths == {"tuned": 1, "tgi": 6}
