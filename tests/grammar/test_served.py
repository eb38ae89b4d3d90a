"""At a high temperature, a model with random weights takes every turn that its grammar allows."""

import json
import re

import jsonschema
import pytest

from tests.support.fronts import running_front
from tests.support.shards import running_shard

STARS = {
    "type": "object",
    "properties": {"stars": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["stars"],
    "additionalProperties": False,
    "patternProperties": {"^stars$": {"type": "integer"}},
}


@pytest.fixture(scope="module")
def generate(tiny_model):
    with running_shard(tiny_model()) as socket_path, running_front(socket_path, tiny_model()) as client:

        def post(kind, value, temperature, seed):
            parameters = {"temperature": temperature, "seed": seed, "max_new_tokens": 40, "details": True}
            parameters["grammar"] = {"type": kind, "value": value}
            return client.post("/generate", json={"inputs": "Answer:", "parameters": parameters})

        yield post


def finished_text(reply):
    assert reply.status_code == 200, reply.text
    assert reply.json()["details"]["finish_reason"] == "eos_token"
    return reply.json()["generated_text"]


def test_no_comma_is_offered_where_no_property_can_follow(generate):
    for seed in range(20):
        jsonschema.validate(json.loads(finished_text(generate("json", STARS, 50, seed))), STARS)


@pytest.mark.parametrize("pattern", ["(yes$|no) please", "(^a|b){3}", r"\W\D\S"])
def test_a_finished_output_passes_fullmatch(generate, pattern):
    for seed in range(8):
        assert re.fullmatch(pattern, finished_text(generate("regex", pattern, 5, seed)))


@pytest.mark.parametrize("pattern", ["[0-9]{1,3}+[0-9]x?", "a?+a"])
def test_a_possessive_quantifier_that_matters_is_refused(generate, pattern):
    reply = generate("regex", pattern, 5, 0)
    assert reply.status_code == 422
    assert "possessive quantifier" in reply.json()["error"]
