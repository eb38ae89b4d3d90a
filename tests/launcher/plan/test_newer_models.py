"""What doctor says of experts and recurrent layers, from a config alone."""

import json
import re
import subprocess

import pytest

from tests.support.checkpoints import planner
from tests.support.servers import NEURON_SHARD, clean_environment

QWEN3_8_27B = {
    "model_type": "qwen3_5",
    "text_config": {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
}


@pytest.fixture
def findings(machine, tmp_path):
    def findings(config, instance_type="inf2.48xlarge", **settings):
        (folder := tmp_path / "model").mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        return planner(folder, "doctor", instance_type=instance_type, **settings).findings

    return findings


def test_states_are_counted_apart_from_the_pool(findings):
    found = findings(
        QWEN3_8_27B, num_cores=8, max_batch_size=8, max_total_tokens=2048, max_batch_total_tokens=10240
    )
    gib = float(re.search(r"recurrent states ([\d.]+) GiB \(52 of them\)", found["device memory"].detail)[1])

    assert "26.9 B parameters" in found["model"].detail
    assert gib == pytest.approx((52 + 4) * 147 / 1024, abs=0.06)  # 4 for each slot, and 1 for each usual text


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("qwen3_next", "gated delta rule"),
        ("nemotron_h", "Mamba-2"),
        ("gpt_oss", "attention sinks"),
        ("glm4_moe_lite", "latent attention"),
        ("qwen3_moe", None),
    ],
)
def test_blocks_without_precedent_are_named(findings, family, named):
    found = findings({"model_type": family}, max_batch_size=4, num_cores=24)
    assert [str(each) for each in found.values() if each.status == "fail"] == []
    assert named in str(found["precedent"]) if named else "precedent" not in found


def test_the_cpu_needs_no_precedent(findings):
    found = findings({"model_type": "lfm2", "full_attn_idxs": []}, None, backend="cpu")
    assert found["family"].status == "ok" and "precedent" not in found


@pytest.mark.slow
def test_instances_are_recommended_for_a_model_whose_first_layer_is_recurrent(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8_27B))
    command = [*NEURON_SHARD, "doctor", "--model-id", tmp_path, "--recommend"]
    assert "inf2.24xlarge" in subprocess.check_output(command, text=True, env=clean_environment())
