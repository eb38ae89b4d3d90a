"""--lora-adapters, from the flag to the shard's config."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from launcher import tgi_server
from launcher.commands.doctor import doctor
from launcher.commands.export import export
from launcher.plan.planner import Planner
from launcher.plan.preparation import download, prepare
from shard.config import ShardConfig
from shard.types import SetupError
from tests.support.adapters import three_adapters
from tests.support.checkpoints import assert_says, edit_json
from tests.support.settings import refusal_of, settings_of

EMULATED = "--emulate --max-total-tokens 32 --max-batch-size 1"


@pytest.fixture
def folders(machine, jobs, tiny_model):
    """Of rank 8, 4 and 5."""
    return dict(three_adapters(tiny_model()))


@pytest.fixture
def asking(folders, tiny_model):
    def make(adapters, flags="", model=None):
        listed = ",".join(f"{name}={folders[name]}" if name in folders else name for name in adapters.split())
        argv = ("--model-id", str(model or tiny_model()), "--lora-adapters", listed, *flags.split())
        return settings_of(*argv).options()

    return make


def refused(options):
    with pytest.raises(SetupError) as caught:
        prepare(options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("team/sql", [("team/sql", "team/sql", None)]),
        ("team/sql@v2, b = /x/y ,", [("team/sql", "team/sql", "v2"), ("b", "/x/y", None)]),
        ('"a=team/sql@refs/pr/1","b=/x"', [("a", "team/sql", "refs/pr/1"), ("b", "/x", None)]),
        ("\ufeffa='/x'\r\n\nb=/y\n", [("a", "/x", None), ("b", "/y", None)]),
        ("None", []),
    ],
)
def test_tgis_spellings_are_read(typed, meant):
    assert list(settings_of(LORA_ADAPTERS=typed).options().lora_adapters) == meant


@pytest.mark.parametrize(
    "typed", ["a=b=c", "a@1@2", "=x", "a=", "a= ,b", "a@", "a@1=b", '["a=b"]', "a\x1b=b", f"{'a' * 257}=b"]
)
def test_a_malformed_list_is_refused(typed):
    assert "set LORA_ADAPTERS to" in refusal_of(LORA_ADAPTERS=typed)


def test_the_flag_may_be_repeated():
    settings = settings_of("--lora-adapters", "a=/x", "--lora-adapters", "t/b@1")
    assert settings.spell("lora_adapters") == "--lora-adapters a=/x,t/b@1"


def test_the_cpu_gets_the_folders_in_order_and_doctor_reports_them(asking, folders, capsys):
    config = prepare(asking("uneven attention")).config
    assert config.lora_adapters == (("uneven", folders["uneven"]), ("attention", folders["attention"]))
    assert ShardConfig.from_json(config.to_json()) == config

    assert doctor(asking("uneven attention"), as_json=True) == 0
    report = json.loads(capsys.readouterr().out)
    checks = {check["name"]: (check["status"], check["detail"]) for check in report["checks"]}
    assert (checks["adapters"], checks["back end"][0]) == (
        ("ok", "uneven (rank 5), attention (rank 4)"),
        "ok",
    )
    assert report["plan"]["lora_adapters"]["value"] == dict(config.lora_adapters)


def test_auto_takes_the_native_engine_with_room_for_the_adapters(asking):
    def room(flags):
        made = Planner(replace(asking("uneven attention", flags), instance_type="inf2.xlarge"), "doctor")
        assert made.failures == []
        return made.config.neuron_engine, made.config.max_loras, made.config.max_lora_rank

    assert room("") == ("native", 2, 5)
    assert room("--max-loras 8") == ("native", 8, 5)


@pytest.mark.parametrize(
    ("adapters", "flags", "parts"),
    [
        ("uneven", f"{EMULATED} --neuron-engine library", ["--lora-adapters needs the native engine"]),
        ("uneven attention", f"{EMULATED} --max-loras 1", ["names 2 adapter(s), and --max-loras is 1"]),
        (
            "uneven attention",
            f"{EMULATED} --max-lora-rank 4",
            ["'uneven' has rank 5", "--max-lora-rank is 4"],
        ),
        ("", f"{EMULATED} --max-loras 2", ["give both --max-loras and --max-lora-rank"]),
        ("uneven uneven=/other", "", ["2 adapters in --lora-adapters are named 'uneven'"]),
        ("tgi=/any", "", ["is named 'tgi'"]),
        ("dummy=/any", "", ["is named 'dummy'"]),
        ("uneven", "--served-model-name base,uneven", ["'uneven', which is also in --served-model-name"]),
        ("lost=/no/such/folder", "", ["The adapter 'lost'", "There is no folder /no/such/folder"]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(asking, adapters, flags, parts, jobs):
    assert_says(refused(asking(adapters, flags)), *parts)
    assert jobs == []


def test_an_adapter_that_does_not_suit_the_model_is_refused(asking, folders, tiny_model, tmp_path):
    for family in ("gpt2", "bloom"):
        assert_says(
            refused(asking("uneven", model=tiny_model(family))), "--lora-adapters", family, "--model-id"
        )
    assert_says(refused(asking(f"whole={tiny_model()}")), "'whole'", "has no adapter_config.json")
    edit_json(shutil.copytree(folders["uneven"], tmp_path / "dora") / "adapter_config.json", use_dora=True)
    assert_says(refused(asking(f"d={tmp_path / 'dora'}")), "The adapter 'd'", "use_dora")


def test_a_revision_of_a_local_folder_is_refused(asking, folders):
    assert_says(refused(asking(f"a={folders['uneven']}@v2")), "has no revision 'v2'")


def test_an_artifact_takes_any_adapters_within_its_room_with_no_compile(asking, tmp_path, jobs):
    artifact = tmp_path / "artifact"
    export(asking("uneven attention", EMULATED), artifact)
    for adapters in ("", "attention", "attention uneven"):
        config = prepare(asking(adapters, "--emulate", artifact)).config
        assert (config.max_loras, config.max_lora_rank, len(config.lora_adapters)) == (
            2,
            5,
            len(adapters.split()),
        )
    assert jobs == ["compile"]

    assert_says(
        refused(asking("everywhere", "--emulate", artifact)), "rank 8", "exported with max_lora_rank 5"
    )
    assert_says(
        refused(asking("uneven attention everywhere", "--emulate", artifact)), "3 adapter(s)", "max_loras 2"
    )
    export(asking("everywhere", "--emulate", artifact), tmp_path / "larger")
    config = prepare(asking("", "--emulate", tmp_path / "larger")).config
    assert (config.max_loras, config.max_lora_rank) == (2, 8)


def test_hub_adapters_are_fetched_at_their_revision_but_not_by_doctor(asking, folders, hub, monkeypatch):
    hub.publish("team/tuned", Path(folders["everywhere"]))
    sha = hub.publish("team/tuned", Path(folders["uneven"]), revision="v2")
    options = asking("team/tuned old=team/tuned@v2")

    found = Planner(options, "doctor").findings["adapters"]
    assert_says(found.detail, "team/tuned (rank 8), old (rank 5)", "once they are downloaded")
    assert "adapter_model.safetensors" not in hub.downloads

    download(options)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    adapters = dict(prepare(options).config.lora_adapters)
    assert list(adapters) == ["team/tuned", "old"] and adapters["old"].endswith(sha)


def test_tgis_launcher_downloads_an_adapter_without_the_base_that_it_names(folders, hub, tmp_path):
    folder = shutil.copytree(folders["uneven"], tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="team/out-of-reach")
    hub.publish("team/tuned", folder)
    settings = settings_of("--model-id", "team/tuned", REVISION="of-the-model")

    args = tgi_server._read(["download-weights", "team/tuned", "--extension", ".safetensors"])
    assert tgi_server._download(settings, args) == 0
    assert sorted(hub.downloads) == ["adapter_config.json", "adapter_model.safetensors"]
