"""The command that each command names last, read as a shell would read it."""

import json
import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from launcher.bench.load import Level
from launcher.commands import bench, verify
from launcher.commands.doctor import doctor
from launcher.commands.export import export
from launcher.commands.next_step import (
    OF_A_SERVER,
    SMALL_MODEL,
    after_generate,
    command_line,
    export_line,
    given_settings,
)
from launcher.commands.recommend import recommend
from launcher.settings.flags import CommandLine
from launcher.settings.resolve import resolve
from shard.config import ShardConfig
from shard.verify.report import Report
from tests.support.checkpoints import LLAMA_2_13B, config_only, to_pickle
from tests.support.servers import run_command
from tests.support.settings import settings_of
from tests.support.terminal import on_terminal


def read(command):
    """The command's name, its own flags and its options."""
    program, name, *words = shlex.split(command)
    line = CommandLine(program, "")
    line.add_model()
    line.add_settings(())
    for flag in ("--instance-type", "--output"):
        line.add_argument(flag)
    line.add_argument("--recommend", action="store_true")
    args = line.read(words)
    return name, args, resolve(args.typed, {}).options(instance_type=args.instance_type)


def asking(model, *flags, instance_type=None, **environ):
    return settings_of("--model-id", str(model), *flags, **environ).options(instance_type=instance_type)


def test_doctor_leads_to_export_and_that_to_verify(inf2, copy_of, logs, tmp_path, monkeypatch):
    model = copy_of(name="it's $mine")
    monkeypatch.chdir(tmp_path)
    assert doctor(asking(model, "--max-batch-size", "2", "--port", "1", MAX_TOTAL_TOKENS="64")) == 0
    name, args, options = read(logs[-1])
    assert (name, args.output) == ("export", "it's $mine-neuron")
    assert options.given == {"model_id": str(model), "max_batch_size": 2, "max_total_tokens": 64}

    assert export(options, Path(args.output)) == 0
    name, _, options = read(logs[-1])
    assert (name, options.given) == ("verify", {"model_id": str(tmp_path / args.output)})

    assert doctor(options) == 0
    assert read(logs[-1])[0] == "verify"
    assert doctor(asking(model)) == 0
    assert read(logs[-1])[1].output == "it's $mine-neuron-2"


def test_export_is_told_the_engine_that_a_setting_of_the_server_chose(machine, tiny_model, logs):
    assert doctor(asking(tiny_model(), "--prefill-chunk-tokens", "64", instance_type="inf2.xlarge")) == 0
    name, _, options = read(logs[-1])
    assert (name, options.given) == (
        "export",
        asking(tiny_model(), "--neuron-engine", "native").given,
    )


def test_what_an_artifact_does_not_hold_is_given_again(inf2, tiny_model, logs, tmp_path):
    flags = ["--emulate", "--adapter-root", str(tmp_path), "--max-batch-prefill-tokens", "40"]
    shape = ["--max-total-tokens", "16", "--max-batch-size", "1", "--few-graphs", "--no-check-answers"]
    assert export(asking(tiny_model(), *flags, *shape), tmp_path / "artifact") == 0
    assert read(logs[-1])[2].given == asking(tmp_path / "artifact", *flags).given


def test_without_a_model_the_instance_and_the_settings_are_kept(machine, logs):
    assert doctor(settings_of("--max-batch-size", "2").options(instance_type="inf2.xlarge")) == 0
    assert logs[-1] == f"neuron-shard doctor {SMALL_MODEL} --max-batch-size 2 --instance-type inf2.xlarge"


def test_a_model_that_does_not_fit_leads_to_the_layouts_that_do(machine, logs, tmp_path):
    model = config_only(tmp_path / "big", LLAMA_2_13B | {"num_hidden_layers": 60})
    options = asking(model, "--num-cores", "2", "--max-total-tokens", "512", instance_type="inf2.xlarge")
    assert doctor(options) == 1
    name, args, options = read(logs[-1])
    assert (name, args.recommend, options.num_cores, options.max_total_tokens) == ("doctor", True, None, 512)

    assert recommend(options) == 0
    name, args, options = read(logs[-1])
    assert name == "export" and "add the weights" in logs[-2]
    assert doctor(options) == 0


def test_another_failure_leads_to_the_same_check(copy_of, logs):
    (model := copy_of()).joinpath("tokenizer.json").write_text("{")
    assert doctor(asking(model, "--no-prefix-caching")) == 1
    name, _, options = read(logs[-1])
    assert (name, options.given) == ("doctor", {"model_id": str(model), "prefix_caching": False})


def test_the_command_has_a_line_to_itself_outside_the_json_and_no_secret(tiny_model):
    env = {"HF_TOKEN": "hf", "SHARD_UDS_PATH": ""}
    done = run_command("doctor", tiny_model(), "--json", "--api-key", "key", "--port", "81", env=env)
    assert json.loads(done.stdout)["ok"]
    assert done.stderr.splitlines()[-1] == f'API_KEY="$API_KEY" neuron-shard serve {tiny_model()} --port 81'


@pytest.mark.parametrize(
    ("verdict", "flags", "expected"),
    [
        ("match", "--model-id m --dtype bf16", "serve m --dtype bfloat16 --backend neuron"),
        ("match", "--model-id m --emulate --router tgi", "serve m --emulate --router tgi"),
        ("match", "--emulate", "doctor HuggingFaceTB/SmolLM2-135M-Instruct --emulate"),
        ("mismatch", "--model-id m --emulate", "doctor m --emulate"),
        ("failure", "--emulate", "verify --emulate --neuron-engine library"),
    ],
)
def test_only_a_match_leads_to_serve(verdict, flags, expected):
    options = settings_of(*flags.split()).options()
    config = ShardConfig("", backend="neuron", neuron_engine="native", emulate=options.emulate)
    assert verify._next_step(Report(verdict=verdict), config, options)[1] == f"neuron-shard {expected}"


def test_generate_leads_to_serve_or_to_bench(logs):
    options = asking("m", "--shard-uds-path", "/run/a b")
    after_generate(options, has_own_shard=False)
    assert logs[-1] == "neuron-shard bench --shard-uds-path '/run/a b'"
    after_generate(options, has_own_shard=True)
    assert logs[-1] == "neuron-shard serve m --shard-uds-path '/run/a b'"


@pytest.mark.parametrize(("rate", "flag"), [(180, "--concurrency 2,4"), (101, "--workload chat")])
def test_bench_asks_for_more_clients_while_they_raise_the_rate(rate, flag):
    lengths = {"prompt_tokens": 8, "new_tokens": 4, "system_tokens": None, "turns": None}
    args = Namespace(url="http://h", api_key="sesame", workload="single", sampling="greedy", **lengths)
    levels = [Level(clients, 1, 1, 1, 1, 1, 1, each) for clients, each in ((2, rate), (1, 100))]
    command = bench._next_step(args, levels, None)[1]
    assert command.startswith("neuron-shard bench --url http://h --prompt-tokens 8 --new-tokens 4")
    assert command.endswith(f'{flag} --api-key "$API_KEY"')


@pytest.mark.parametrize("folder", ["serve", "-x"])
def test_a_folder_that_looks_like_a_command_or_a_flag_is_spelt_as_a_path(folder):
    assert read(command_line("verify", {"model_id": folder}))[2].model_id == f"./{folder}"


def test_values_come_back_as_they_were_given():
    http = "--no-reasoning --hostname :: --cors-allow-origin * --served-model-name a,b --usage-stats on -g 5"
    shard = ["--lora-adapters", "a=./x y,o/b@v2", "--emulate", "--watermark-gamma", "0.123456789"]
    options = asking("m", *shard, *http.split())
    assert read(command_line("serve", given_settings(options, OF_A_SERVER)))[2].given == options.given


def test_the_artifact_is_not_put_inside_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in (".", "config.json"):
        assert read(export_line({"model_id": model}, None))[1].output == f"{tmp_path}-neuron"


@pytest.mark.slow
def test_verify_on_a_terminal_draws_bars_and_ends_with_serve(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    to_pickle(model)
    flags = "--emulate --neuron-engine native --max-batch-size 2 --max-total-tokens 32"
    argv = [sys.executable, "-m", "launcher", "verify", model, "--json", *flags.split()]
    session = on_terminal(argv, {"NEURON_SHARD_CACHE": str(tmp_path / "cache")}, columns=400)
    assert json.loads(session.stdout)["verdict"] == "match"
    assert {"Converting", "Compiling"} <= {bar.split()[0] for bar in session.bars}
    assert not [line for line in session.screen if "so far" in line]
    name, _, options = read(session.screen[-1])
    assert (name, options.model_id, options.max_total_tokens) == ("serve", str(model), 32)
