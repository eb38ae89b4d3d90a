"""Gathered experts and recurrent states in graphs."""

from unittest import mock

import numpy as np
import pytest

from shard.backends.base import ForwardSpan
from shard.backends.by_slot import BySlot
from shard.backends.neuron.native.compiling import trace_graphs
from shard.backends.neuron.native.device import Device
from shard.backends.neuron.native.estimates import call_work
from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.shapes import plan_shapes
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.emulator.hlo import read_hlo
from shard.engine.selfcheck import check_slots
from shard.text import Vocabulary
from shard.types import SetupError
from shard.verify.answers import find_answers
from shard.verify.start_up import check_answers
from tests.backends.contract import Driver
from tests.backends.neuron.native.test_nan import BAD, SoundDriver, spoilt
from tests.support import native
from tests.support.cpu import cpu_backend, edited_model, rewrite
from tests.support.models import featured_model, oracle
from tests.support.published import QWEN3_30B_A3B, useful_bytes

LONG = {**native.PLAIN_GRAPHS, "max_total_tokens": 256, "max_input_tokens": 255, "block_size": 16}
LONG |= {"prompt_buckets": (100,), "decode_buckets": (256,)}


def test_one_row_reads_little_more_than_its_own_experts_and_a_prompt_reads_each_once():
    config = ShardConfig(
        "", max_batch_size=32, max_total_tokens=4096, num_cores=8, dtype="bfloat16", backend="neuron"
    )
    layout = Layout(ModelSpec.from_config(QWEN3_30B_A3B).outline, config)
    shapes = plan_shapes(layout)
    least, head = (min(shape for shape in shapes if shape.kind == kind) for kind in ("trunk", "head"))

    assert 1 < 8 * (call_work(layout, least).moved + call_work(layout, head).moved) / useful_bytes(1000) < 1.3
    assert 1 < call_work(layout, max(shapes)).read / layout.matrix_bytes() < 1.1


@pytest.mark.parametrize("name", ["gpt_oss", "llama4"])
def test_gathered_int8_experts_give_what_all_of_them_do(name):
    backend = native.load(featured_model(name), num_cores=2, quantize="int8", **native.PLAIN_GRAPHS)
    slots, tokens = BySlot(backend), list(range(5, 200, 20))
    with native.recording() as runs:
        together = slots.forward([ForwardSpan(0, 0, tokens, len(tokens))])
        singly = [slots.forward([ForwardSpan(1, at, [token], 1, True)])[0] for at, token in enumerate(tokens)]

    assert {shape.rows for shape, _ in runs if shape.kind == "trunk"} >= {1, 16}
    np.testing.assert_allclose(singly, together, atol=1e-4)
    assert 1e-3 < np.median(np.abs(together - oracle(featured_model(name)).logits(tokens))) < 0.05


def test_no_value_of_the_delta_rule_has_more_than_four_axes():
    config, spec = native.settings(featured_model("qwen3_5"), **LONG)
    modules = (read_hlo(traced.module) for traced in trace_graphs(Layout(spec.outline, config)).values())
    assert max(len(step.shape.dimensions) for module in modules for step in module.instructions) == 4


@pytest.mark.parametrize("name", ["qwen3_5", "granite4-hybrid"])
@pytest.mark.parametrize("load", [cpu_backend, native.load], ids=["cpu", "native"])
def test_spans_of_several_lanes_and_calls_and_a_text_that_repeats_itself(name, load):
    shape = LONG if load is native.load else {"max_total_tokens": 256, "max_input_tokens": 255}
    driver = Driver(load(featured_model(name), **shape), featured_model(name))
    driver.forward(driver.piece(0, 250, wanted=64))
    driver.forward(ForwardSpan(1, 0, [9] * 140, 40), driver.piece(2, 2), driver.piece(3, 150))
    driver.forward(driver.step(0, 3), driver.step(2), driver.piece(1, 70), driver.piece(3, 5))
    driver.verify()


@pytest.mark.parametrize("load", [cpu_backend, native.load], ids=["cpu", "native"])
def test_a_nan_spoils_no_other_state_and_no_earlier_token(tmp_path, load):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][BAD] = np.nan
        return tensors

    sound = featured_model("qwen3_next")
    folder = rewrite(edited_model(sound, tmp_path), spoil)
    driver = SoundDriver(load(folder, **native.PLAIN_GRAPHS) if load is native.load else load(folder), sound)
    driver.forward(driver.piece(0, 9), driver.piece(1, 6))
    drafted = spoilt(driver.step(1, 2))
    expected = oracle(sound).logits([*driver.held[1], *drafted.tokens[:2]])[-2:]

    rows = driver.beside(
        driver.step(0), drafted, spoilt(driver.piece(2, 30)), driver.piece(3, 20), odd={1, 2}
    )
    np.testing.assert_allclose(rows[:2], expected, atol=5e-4)
    assert np.isnan(rows[2:]).all()
    driver.forward(driver.step(0), driver.step(3))
    driver.verify()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "rows"), [("short_targets", 8), ("short_targets", 20), ("long_targets", 20)]
)
def test_the_start_finds_a_trunk_that_loses_its_states(lost, rows):
    shape = {**native.PLAIN_GRAPHS, "decode_buckets": (16, 64), "speculate": 1}
    config, _ = native.settings(featured_model("qwen3_5"), **shape)
    backend, run = native.load(config.model_dir, **shape), Device.run
    faulty = max(each for each in backend.calls.device.by_kind["trunk"] if each.rows == rows)

    def losing(device, shape, feeds, *arguments, **options):
        return run(device, shape, feeds | {lost: 0} if shape == faulty else feeds, *arguments, **options)

    with mock.patch.object(Device, "run", losing), pytest.raises(SetupError):
        check_answers(config, backend, find_answers(config))


def test_a_recurrent_model_starts_with_hardly_a_block_for_each_slot():
    shape = {**native.PLAIN_GRAPHS, "max_batch_size": 4, "block_size": 16, "max_batch_total_tokens": 80}
    config, _ = native.settings(featured_model("qwen3_5"), **shape)
    backend = native.load(config.model_dir, **shape)
    check_slots(backend, Vocabulary.load(config.model_dir))
    assert check_answers(config, backend, find_answers(config)).errors
