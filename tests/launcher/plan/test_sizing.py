"""doctor's figures for real models, and its advice, which is tested by following it."""

import functools
import re

import pytest

from launcher.plan.planner import Planner
from shard.checkpoint.tensors import parameter_count
from tests.support.checkpoints import LLAMA_2_7B, LLAMA_2_13B, assert_says, config_only, finding, planner
from tests.support.published import LLAMA_3_1_8B, LLAMA_3_3_70B, MISTRAL_7B, RECENT
from tests.support.settings import settings_of

NEEDS_MORE_THAN_ONE_CHIP = ("Mistral-Small-24B", "Phi-4")


@pytest.fixture
def folder(machine, tmp_path):
    return lambda config: config_only(tmp_path / "model", config)


def doctor(model, instance, *flags):
    options = settings_of("--model-id", str(model), *flags).options(instance_type=instance)
    return Planner(options, "doctor")


@pytest.mark.parametrize("name", RECENT)
def test_a_recent_model_is_accepted_on_an_instance_that_fits_it(name, folder):
    instance = "inf2.24xlarge" if name in NEEDS_MORE_THAN_ONE_CHIP else "inf2.xlarge"
    made = doctor(folder(RECENT[name]), instance)

    assert (made.failures, made.config.neuron_engine) == ([], "native")
    assert made.findings["device memory"].status == "ok"


@pytest.mark.parametrize("name", RECENT)
def test_parameters_are_counted_as_transformers_counts_them(name, folder):
    import torch
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    text = {
        key: value
        for key, value in RECENT[name].get("text_config", RECENT[name]).items()
        if key != "auto_map"
    }
    if text["model_type"] not in CONFIG_MAPPING:
        pytest.skip("this transformers is older than the family")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[text["model_type"]](**text))
    made, count = planner(folder(RECENT[name])), model.num_parameters()

    assert parameter_count(made.checkpoint.spec) == count
    assert_says(made.findings["model"].detail, f"{count / 1e9:.1f} B parameters")


def test_a_family_whose_size_is_unknown_gets_no_figure(folder):
    made = planner(folder(LLAMA_2_7B | {"model_type": "olmoe"}))

    assert "parameters" not in made.findings["model"].detail
    assert made.findings["host memory"].status == "skip"


def test_qwen3_8b_does_not_pass_on_a_host_that_is_too_small_for_it(folder, machine):
    machine.set_memory(14)

    assert_says(
        finding("host memory", folder(RECENT["Qwen3-8B"]), dtype="bfloat16"), "fail", "weights 15.3 GiB"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "instance", "flags", "offered"),
    [
        (LLAMA_3_3_70B, "inf2.xlarge", "", "on inf2.24xlarge"),
        (LLAMA_3_3_70B, "inf2.24xlarge", "--max-batch-size 64", "on inf2.48xlarge"),
        (LLAMA_3_3_70B, "trn1.2xlarge", "", "on trn1.32xlarge"),
        (LLAMA_2_13B, "inf2.8xlarge", "--max-total-tokens 4096", "--quantize int8"),
        (LLAMA_2_7B, "inf2.8xlarge", "--dtype float32", "--dtype bfloat16"),
        (LLAMA_2_7B, "inf2.8xlarge", "--max-batch-size 16 --max-input-tokens 4000", "--max-input-tokens"),
        (LLAMA_2_7B, "inf2.24xlarge", "--num-cores 1", "--num-cores 2"),
        (MISTRAL_7B, "inf2.8xlarge", "--max-total-tokens 32768 --max-batch-size 1", "--neuron-engine native"),
        (RECENT["Mistral-Small-24B"], "inf2.xlarge", "", "--quantize int8"),
        (RECENT["Qwen3-8B"], "inf2.8xlarge", "--max-batch-total-tokens 500000", "--max-batch-total-tokens"),
        (RECENT["Qwen3-8B"], "inf2.8xlarge", "--max-batch-size 65536", "use --max-batch-size"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_every_way_that_is_advised_passes_when_followed(config, instance, flags, offered, folder):
    model, given = folder(config), dict(re.findall(r"(--\S+) (\S+)", flags))
    found = doctor(model, instance, *flags.split()).findings["device memory"]
    assert found.status != "ok" and offered in found.fix

    for way in found.fix.rstrip(".").split(", or "):
        changed = given | dict(re.findall(r"(--\S+) (\S+)", way))
        words = [word for pair in changed.items() for word in pair]
        after = doctor(model, way.partition(" on ")[2] or instance, *words)
        assert (after.failures, after.findings["device memory"].status) == ([], "ok"), way


def test_the_largest_batch_size_is_the_last_with_headroom(folder):
    def memory(size):
        flags = ("--neuron-engine", "library", "--max-batch-size", str(size))
        return doctor(folder(LLAMA_3_1_8B), "inf2.8xlarge", *flags).findings["device memory"]

    largest, most = map(int, re.search(r"would fit is (\d+) .* full at (\d+)", memory(1).detail).groups())

    assert [memory(size).status for size in (largest, largest + 1, most, most + 1)] == [
        "ok",
        "warn",
        "warn",
        "fail",
    ]


def test_prompt_logits_and_attention_scores_are_counted(folder):
    def scratch(config, flags):
        found = doctor(folder(config), "inf2.8xlarge", "--max-batch-size", "1", *flags.split())
        return float(re.search(r"scratchpad ([\d.]+) GiB", found.findings["device memory"].detail)[1])

    # 32 heads of 8,192 x 8,192 scores in float32. Llama's flash kernel leaves only the bucket of 2,048.
    # Each core has 96 MiB of microcode, and whole pages of 512 MiB.
    assert scratch(MISTRAL_7B, "--max-total-tokens 8192") == 9.2
    assert scratch(LLAMA_3_1_8B, "--max-total-tokens 8192") == 1.2
    # 8,192 rows of 128,256 logits in 16 bits are 2.0 GiB more.
    assert scratch(LLAMA_3_1_8B, "--max-total-tokens 8192 --enable-prefill-logprobs") == 3.2


def test_fewer_cores_are_the_default_where_they_hold_more_and_are_named_otherwise(folder):
    default = doctor(folder(LLAMA_3_1_8B), "inf2.24xlarge")
    assert (default.config.num_cores, default.findings["cores"].status) == (8, "ok")
    assert "full at 453" in default.findings["device memory"].detail

    twelve = doctor(folder(LLAMA_3_1_8B), "inf2.24xlarge", "--num-cores", "12").findings["device memory"]
    assert re.search(r"full at 157\); on 8 cores, .* full at 453", twelve.detail)
    assert doctor(folder(LLAMA_3_3_70B), "inf2.24xlarge").config.num_cores == 12


@pytest.mark.parametrize(
    ("engine", "cache", "usual", "few"),
    [
        ("native", "--max-batch-size 32 --max-batch-total-tokens 40960", 4, 2),
        ("library", "--max-batch-size 2", 10, 2),
    ],
)
def test_each_graph_is_charged_and_few_graphs_makes_room_for_a_70b_on_12_cores(
    folder, engine, cache, usual, few
):
    @functools.cache
    def memory(*more):
        flags = ("--neuron-engine", engine, "--max-total-tokens", "4096", *cache.split(), *more)
        return doctor(folder(LLAMA_3_3_70B), "inf2.24xlarge", *flags).findings["device memory"]

    assert (memory().status, memory("--few-graphs").status) == ("warn", "ok")
    assert f"+ {usual} graphs" in memory().detail and f"+ {few} graphs" in memory("--few-graphs").detail
    assert "use --few-graphs" in memory().fix
