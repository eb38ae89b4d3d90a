"""The newer families through the whole engine, against transformers."""

import itertools
import json
import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.load import load_backend
from shard.checkpoint.spec import ModelSpec
from shard.families.tensors import TensorMap
from shard.types import Request, Sampling
from shard.verify.streamed import StreamedDecoder
from tests.backends.contract import Driver
from tests.support import native
from tests.support.adapters import adapter_oracle, write_adapter
from tests.support.checkpoints import plan
from tests.support.cpu import cpu_backend, stored_as
from tests.support.models import (
    EOS,
    GRANITE4,
    TINY_LLAMA,
    VOCAB_SIZE,
    featured_model,
    longrope,
    oracle,
    real_model,
    write_featured_model,
    write_tokenizer,
)
from tests.support.recent_models import OTHER_FORMS, RECENT, WITH_NEW_BLOCKS
from tests.support.shards import make_engine, run_alone, token_ids

FEATURES = {"prefill_chunk_tokens": 7, "speculate": 3, "block_size": 4, "lookahead": True}
SHAPE = {"max_input_tokens": 63, "max_total_tokens": 64, "max_batch_total_tokens": 64}
REPEATING = Sampling(logit_bias=((9, 4.0), (10, 4.0)), repetition_penalty=1.1)  # so that there are drafts


def engine_of(folder, cores, **fields):
    """0 cores is the CPU."""
    if not cores:
        return make_engine(folder, **SHAPE, **FEATURES, **fields)[0]
    graphs = {**native.FEWEST_GRAPHS, "few_graphs": True, "num_cores": cores, **SHAPE, **FEATURES, **fields}
    return make_engine(folder, lambda _: native.load(folder, **graphs), **SHAPE, **FEATURES)[0]


def crowd(engine):
    """Requests with a common start overfill the pool, and then one comes again. Gives prompts and outputs."""
    chance = random.Random(0)
    common = chance.choices(range(5, 300), k=13)
    prompts = [common + chance.choices(range(5, 300), k=count) + [9, 10, 9] for count in (2, 7, 10)]
    asked = [
        Request(id_, "", 20, sampling=REPEATING, ignore_eos_token=True, input_ids=tuple(prompt))
        for id_, prompt in enumerate(prompts)
    ]
    step, outputs = engine.prefill(0, asked), [[] for _ in asked]
    while True:
        for generation in step.generations:
            outputs[generation.request_id].append(generation)
        if not step.batch:
            break
        step = engine.decode([step.batch])
    return [*zip(prompts, outputs, strict=True), (prompts[2], run_alone(engine, asked[2]))]


def adjusted(logits, earlier):
    """As REPEATING makes them."""
    row, seen = torch.tensor(logits), list(set(earlier))
    row[seen] = torch.where(row[seen] < 0, row[seen] * 1.1, row[seen] / 1.1)
    row[[9, 10]] += 4
    return row


def assert_served_as_transformers_would(folder, cores, rows_of=None):
    engine = engine_of(folder, cores)
    for prompt, output in crowd(engine):
        tokens = prompt + token_ids(output)
        rows = (rows_of or oracle(folder).logits)(tokens)
        for length, generation in enumerate(output, len(prompt)):
            expected = adjusted(rows[length - 1], tokens[:length]).log_softmax(0)
            assert generation.token.id == expected.argmax()
            assert generation.token.logprob == pytest.approx(float(expected.max()), abs=1e-3)
    stats = engine.stats()
    assert stats.reused_tokens and stats.drafted_tokens
    assert stats.preemptions or all(group.window for group in engine.cache.pool.groups)
    engine.device.close()


@pytest.mark.parametrize("name", RECENT)
def test_on_the_cpu_with_reuse_chunks_drafts_and_a_full_pool(name):
    assert_served_as_transformers_would(featured_model(name), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cores"), [*zip(WITH_NEW_BLOCKS, itertools.cycle([2, 1]))])
def test_so_on_the_emulator(name, cores):
    assert_served_as_transformers_would(featured_model(name), cores)


@pytest.mark.parametrize("cores", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_phi_goes_on_past_its_short_length(tiny_model, tmp_path, cores, stored):
    folder = stored_as(stored, tiny_model("phi3", **longrope(6, trained=24)), tmp_path)

    def rows_of(tokens):
        return np.concatenate([oracle(folder).logits(tokens[:24]), oracle(folder).logits(tokens)[24:]])

    assert_served_as_transformers_would(folder, cores, rows_of)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cores", "settings"), OTHER_FORMS)
def test_other_sizes_and_switches(tmp_path, name, cores, settings):
    folder = write_featured_model(tmp_path / "exact", name, **settings)
    native.exercise(Driver(native.load(folder, num_cores=cores, **native.PLAIN_GRAPHS), folder))
    halved = stored_as(torch.bfloat16, folder, tmp_path)
    native.exercise(Driver(cpu_backend(halved), halved))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_next", "gemma4", "gemma4-experts", "glm4_moe_lite", "nemotron_h", "llama4"]
)
def test_an_adapter_gives_pefts_logits(tmp_path, name):
    folder, tokens = featured_model(name), list(range(5, 200, 9))
    linears = (path for path, each in oracle(folder).model.named_modules() if type(each) is torch.nn.Linear)
    # peft refuses Mamba's output, and takes the last names for the experts.
    left_out = r"lm_head|router|mixer\.out_proj|(gate|up|down)_proj"
    targets = [path for path in linears if not re.search(left_out, path)]
    adapter = write_adapter(tmp_path / "adapter", folder, 0.03, r=3, target_modules=targets)
    fields = {"lora_adapters": (("tuned", str(adapter)),), "max_loras": 1, "max_lora_rank": 3}
    expected = adapter_oracle(folder, adapter).logits(tokens)

    assert np.abs(expected - oracle(folder).logits(tokens)).max() > 0.1
    for backend in (
        cpu_backend(folder, **fields),
        native.load(folder, num_cores=2, **native.PLAIN_GRAPHS, **fields),
    ):
        rows = BySlot(backend).forward([ForwardSpan(0, 0, tokens, len(tokens), adapter=1)])
        np.testing.assert_allclose(rows, expected, atol=5e-4)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "gpt_oss", "nemotron_h"])
def test_a_family_needs_nothing_of_transformers(tmp_path, name):
    """So this runs on the Neuron image's too, with the reference that the other stack has checked."""
    family, settings = RECENT[name]
    config = {"model_type": family, "vocab_size": VOCAB_SIZE, "eos_token_id": EOS, **TINY_LLAMA, **settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, chance = ModelSpec.read(tmp_path).outline, torch.Generator().manual_seed(0)
    shapes = TensorMap(model).shapes().items()
    tensors = {key: 0.2 * torch.randn(shape, generator=chance) + (len(shape) == 1) for key, shape in shapes}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    write_tokenizer(tmp_path)
    served = plan(tmp_path, backend="cpu", dtype="float32", max_total_tokens=64).config
    tokens, reference = tuple(range(5, 200, 9)), StreamedDecoder(model, tmp_path)

    rows = BySlot(load_backend(served)).forward([ForwardSpan(0, 0, tokens, len(tokens))])
    np.testing.assert_allclose(rows, reference.logits(reference.final_states([tokens])[0]), atol=5e-4)


@pytest.mark.slow
def test_granite_4_gives_transformers_tokens():
    pytest.importorskip("transformers.models.granitemoehybrid", reason="this transformers lacks Granite 4")
    folder, prompt = real_model(GRANITE4), [791, 6864, 315, 9822, 374]
    asked, expected = Request(1, "", 6, input_ids=tuple(prompt)), oracle(folder).greedy(prompt, 6)
    shape = {"max_batch_size": 1, "max_input_tokens": 15, "max_total_tokens": 16, "speculate": 0}

    for load in (load_backend, lambda _: native.load(folder, num_cores=2, **native.PLAIN_GRAPHS, **shape)):
        engine, _ = make_engine(folder, load, **shape)
        assert token_ids(run_alone(engine, asked)) == expected
        engine.device.close()
