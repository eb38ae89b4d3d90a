"""`doctor --recommend`. Its rows are tested by following them."""

import json
import shlex

import pytest

from launcher.commands.recommend import recommend
from launcher.plan.hardware import instance_named
from launcher.plan.layouts import Layout, pick
from launcher.plan.planner import Planner
from launcher.plan.speed import Speed
from shard.config import ShardConfig
from shard.types import SetupError
from tests.support.adapters import three_adapters
from tests.support.checkpoints import LLAMA_2_7B, LLAMA_2_13B, assert_says, config_only, options
from tests.support.published import LLAMA_3_1_8B, LLAMA_3_3_70B, MISTRAL_7B, RECENT
from tests.support.servers import run_command
from tests.support.settings import settings_of

SHAPE = ("num_cores", "max_batch_size", "max_total_tokens", "dtype", "quantize", "neuron_engine")


@pytest.fixture
def advice(machine, tmp_path, capsys):
    def ask(model, flags="", instance=None, as_json=True):
        model = config_only(tmp_path / "my model", model) if isinstance(model, dict) else model
        asked = settings_of("--model-id", str(model), *flags.split()).options(instance_type=instance)
        capsys.readouterr()
        status = recommend(asked, as_json)
        printed = capsys.readouterr().out
        return (json.loads(printed) if as_json else printed), status

    return ask


def follow(row):
    made = Planner(settings_of(*row["flags"]).options(instance_type=row["instance_type"]), "doctor")
    assert (made.failures, made.findings["device memory"].status) == ([], "ok"), row
    assert [getattr(made.config, name) for name in SHAPE] == [row[name] for name in SHAPE]
    assert made.replicas == row["replicas"]
    assert made.config.max_batch_total_tokens == row["max_batch_total_tokens"] * (
        made.config.engine == "native"
    )
    assert f"an estimated {row['estimated_tokens_per_second']['instance']} " in made.findings["speed"].detail
    return made


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags", "smallest"),
    [
        (LLAMA_3_1_8B, "--max-total-tokens 8192", "inf2.xlarge"),
        (LLAMA_3_1_8B, "--max-total-tokens 131072", "inf2.xlarge"),
        (LLAMA_3_1_8B, "--max-total-tokens 4096 --speculate 3 --max-input-tokens 100", "inf2.xlarge"),
        (LLAMA_3_1_8B, "--replicas 3 --max-batch-size 48", "inf2.24xlarge"),
        (LLAMA_3_1_8B, "--max-batch-total-tokens 20000 --num-cores 8", "inf2.24xlarge"),
        (LLAMA_3_3_70B, "--max-total-tokens 8192", "inf2.24xlarge"),
        (LLAMA_2_13B, "--max-total-tokens 4096 --neuron-engine library", "trn1.2xlarge"),
        (MISTRAL_7B, "--max-total-tokens 32768", "inf2.xlarge"),
        (RECENT["Qwen2.5-7B"], "--dtype float32", "inf2.xlarge"),
        (RECENT["Gemma-3-1B"], "", "inf2.xlarge"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_every_row_passes_doctor_and_keeps_what_was_given(config, flags, smallest, advice):
    answer, status = advice(config, flags)
    rows, given = answer["layouts"], settings_of(*flags.split()).given
    sizes = [instance_named(row["instance_type"])[2:4] for row in rows]

    assert (status, rows[0]["instance_type"], sizes) == (0, smallest, sorted(sizes))
    assert answer["pick"] in rows
    # Instances of one kind of chip repeat their layouts, with other numbers of replicas.
    layouts = {(row["instance_type"][:4], *(row[name] for name in SHAPE)): row for row in rows}
    for row in (rows[0], answer["pick"], *layouts.values()):
        follow(row)
        by_flag, by_variable = settings_of(*row["flags"]), settings_of(**row["variables"])
        assert all(by_flag.value(name) == each.value for name, each in given.items())
        assert all(by_variable.value(name) == each.value for name, each in by_flag.given.items())


def test_a_row_has_the_warnings_that_following_it_gives(advice):
    flags = "--speculate 3 --max-batch-size 4 --max-total-tokens 2048 --max-batch-total-tokens 4096"
    [row, *_] = advice(LLAMA_3_1_8B, f"--neuron-engine library {flags}", "inf2.8xlarge")[0]["layouts"]

    for said in (follow(row).findings, row["warnings"]):
        assert_says(str(said), "cannot honour --speculate", "(4096) has no effect")


def test_an_8b_model_fills_the_largest_instance_in_several_ways(advice):
    answer, _ = advice(LLAMA_3_1_8B, "--max-total-tokens 4096", "ml.inf2.48xlarge")
    rows, picked = answer["layouts"], answer["pick"]

    assert [(row["replicas"], row["num_cores"], row["quantize"]) for row in rows] == [
        (12, 2, None),
        (6, 4, None),
        (3, 8, None),
        (1, 24, None),
        (24, 1, "int8"),
    ]
    speeds = [row["estimated_tokens_per_second"] for row in rows]
    for row, speed in zip(rows, speeds, strict=True):
        # No step is faster than reading 15.0 GB of weights, or half of that, at 410 GB/s a core.
        assert speed["request"] < row["num_cores"] * 410 / (7.5 if row["quantize"] else 15.0)
        price = 12.98 / (3600 * speed["instance"]) * 1e6
        assert row["estimated_dollars_per_million_tokens"] == pytest.approx(price, rel=0.1)
    assert picked["replicas"] > 1 and follow(picked).config.quantize is None
    assert picked["estimated_tokens_per_second"]["instance"] == max(each["instance"] for each in speeds[:-1])


def test_the_pick_changes_no_answer_and_outruns_a_reader_before_it_is_cheap():
    def layout(quantize, request, in_all):
        config = ShardConfig("", quantize=quantize)
        return Layout(instance_named("inf2.xlarge"), config, 1, 1, Speed(request, in_all), ())

    best_first = [layout(None, 12, 200), layout(None, 40, 100), layout(None, 9, 300), layout("int8", 40, 900)]
    assert [pick(best_first[start:][::-1]) for start in range(4)] == best_first


@pytest.mark.slow
def test_the_text_has_a_command_for_each_row_and_calls_its_speeds_estimates(advice):
    (answer, _), (text, _) = advice(LLAMA_3_3_70B), advice(LLAMA_3_3_70B, as_json=False)
    rows, picked = answer["layouts"], answer["pick"]
    commands = [shlex.split(line)[3:] for line in text.splitlines() if "neuron-shard serve" in line]

    assert [["--model-id", *words] for words in commands] == [row["flags"] for row in rows]
    assert_says(text, "est. tokens/s", "Speeds and costs are estimates", "AWS does not list that count")
    assert_says(
        " ".join(text.split()),
        f"Pick {rows.index(picked) + 1}: {picked['instance_type']} with {picked['replicas']} replica(s)",
        f"an estimated {picked['estimated_tokens_per_second']['instance']} tokens/s",
        f"an estimated ${picked['estimated_dollars_per_million_tokens']} for a million",
    )


def test_an_artifact_keeps_its_shape_and_only_replicas_vary(advice, exported):
    rows = advice(exported(max_batch_size=3, max_total_tokens=64, num_cores=2))[0]["layouts"]

    assert {(row["num_cores"], row["max_batch_size"], row["max_total_tokens"]) for row in rows} == {
        (2, 3, 64)
    }
    assert {follow(row).replicas for row in rows} == {1, 6, 12, 16}


def test_adapters_are_in_every_row(advice, tiny_model):
    listed = ",".join(map("=".join, three_adapters(tiny_model())))
    rows = advice(tiny_model(), f"--lora-adapters {listed}", "inf2.24xlarge")[0]["layouts"]

    assert {(len(made.config.lora_adapters), made.config.max_loras) for made in map(follow, rows)} == {(3, 3)}


@pytest.mark.parametrize(
    ("config", "flags", "instance", "cause"),
    [
        (LLAMA_3_3_70B, "", "inf2.xlarge", "does not fit in device memory"),
        (LLAMA_2_7B, "--max-total-tokens 8192", None, "the model has 4096 positions"),
        (LLAMA_2_7B | {"model_type": "olmoe"}, "", None, "olmoe"),
        (LLAMA_2_7B, "--replicas 40", None, "40 replicas"),
        (
            LLAMA_2_7B,
            "--max-batch-size 17 --dtype float16 --quantize int8 --replicas 2 --neuron-engine library",
            "inf2.8xlarge",
            "memory",
        ),
    ],
)
def test_where_nothing_fits_it_says_why(config, flags, instance, cause, advice):
    answer, status = advice(config, flags, instance)

    assert (status, answer["ok"], answer["layouts"]) == (1, False, [])
    assert cause in str(answer["checks"]) and cause in advice(config, flags, instance, as_json=False)[0]


def test_it_needs_a_model_and_the_neuron_back_end(machine):
    with pytest.raises(SetupError, match="needs a model"):
        recommend(options())
    with pytest.raises(SetupError, match="sizes Neuron instances"):
        recommend(options("any", backend="cpu"))


def test_the_command_prints_json_and_no_secret(tmp_path):
    flags = ("--model-id", config_only(tmp_path / "model", LLAMA_3_1_8B), "--max-total-tokens", 4096)
    done = run_command(
        "doctor", "--recommend", "--json", *flags, env={"HF_TOKEN": "hf_secret", "API_KEY": "secret"}
    )

    assert json.loads(done.stdout)["layouts"][0]["instance_type"] == "inf2.xlarge"
    assert done.returncode == 0 and "secret" not in done.stdout
