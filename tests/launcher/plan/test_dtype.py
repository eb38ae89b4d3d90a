"""The dtype that Neuron computes in when none is given."""

import numpy as np
import pytest

from tests.support.checkpoints import edit_json, edit_tensors, greedy_tokens, plan, planner
from tests.support.shards import make_engine


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", "float16"), ("gpt2", "float16"), ("gemma2", "bfloat16"), ("qwen2", "bfloat16")],
)
def test_float16_is_kept_only_for_families_that_fit_it(copy_of, family, dtype):
    edit_json((folder := copy_of(family)) / "config.json", dtype="float16")

    assert planner(folder, instance_type="inf2.xlarge").config.dtype == dtype
    assert planner(folder, instance_type="inf2.xlarge", dtype="float16").config.dtype == "float16"


def test_a_gemma_whose_activations_pass_float16_serves(copy_of, jobs):
    def loud(tensors):
        for name, tensor in tensors.items():
            tensor = np.full_like(tensor, 30000) if "post_feedforward_layernorm" in name else tensor
            tensors[name] = tensor.astype(np.float16)

    edit_tensors(folder := copy_of("gemma3_text", num_hidden_layers=2), loud)
    edit_json(folder / "config.json", dtype="float16")
    engine, _ = make_engine(**vars(plan(folder, emulate=True, max_total_tokens=32, max_batch_size=1).config))
    try:
        ours, expected = greedy_tokens(engine, folder)
    finally:
        engine.device.close()

    assert ours[0] == expected[0]
