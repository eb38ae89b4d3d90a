"""A model with random weights can only get a schema right because the shard makes it."""

import json
from dataclasses import replace
from functools import partial

import jsonschema
import pytest

from shard.types import FinishReason, GrammarType, Request, Sampling
from shard.wire.client import ShardClient
from tests.end_to_end.record import RECORDED
from tests.end_to_end.schemas import SCHEMAS, validate_call
from tests.support.shards import finish, neuron_shard, run_alone, running_shard, token_ids

pytestmark = pytest.mark.slow

SAMPLES, AT_ONCE = 200, 20
NEIGHBOUR = Request(SAMPLES, "Once upon a time", 30, Sampling(do_sample=True, seed=7), ignore_eos_token=True)
SHARDS = {
    "cpu": running_shard,
    "emulated": partial(neuron_shard, "emulated"),
}


def assorted_grammars():
    """(name, type, text): each schema as older routers send it, and as TGI 3.3.7 compiled it."""
    compiled = json.loads((RECORDED / "grammars.json").read_text())
    assert compiled.keys() == {*SCHEMAS, "tools"}, "record the routers again"
    as_written = [(name, GrammarType.JSON, json.dumps(schema)) for name, schema in SCHEMAS.items()]
    return as_written + [
        (name, GrammarType(sent["type"]), sent["grammar"]) for name, sent in compiled.items()
    ]


def validate(name, value):
    if name != "tools":
        jsonschema.validate(value, SCHEMAS[name])
    elif value != {}:  # the router's schema for tools leaves the call optional
        validate_call(value["function"].pop("_name"), value["function"])


@pytest.mark.parametrize("backend", SHARDS)
def test_seeded_samples_all_validate_and_a_neighbour_is_unaffected(tiny_model, backend):
    grammars, texts = assorted_grammars(), set()
    shape = {"max_batch_size": AT_ONCE + 1, "max_input_tokens": 16}
    with SHARDS[backend](tiny_model(), **shape) as socket_path, ShardClient(socket_path) as client:
        usual = token_ids(run_alone(client, NEIGHBOUR))
        for first in range(0, SAMPLES, AT_ONCE):
            cases = {seed: grammars[seed % len(grammars)] for seed in range(first, first + AT_ONCE)}
            requests = [
                Request(
                    seed,
                    "JSON:",
                    240,
                    replace(NEIGHBOUR.sampling, seed=seed, grammar_type=kind, grammar=text),
                )
                for seed, (_, kind, text) in cases.items()
            ]
            received = finish(client, client.prefill(first, [*requests, NEIGHBOUR]))
            assert token_ids(received[NEIGHBOUR.id]) == usual
            for seed, (name, *_) in cases.items():
                last = received[seed][-1]
                assert (last.generated_text.finish_reason, last.error) == (FinishReason.EOS_TOKEN, None)
                validate(name, json.loads(last.generated_text.text))
                texts.add(last.generated_text.text)
    assert len(texts) > SAMPLES / 2
