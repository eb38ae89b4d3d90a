import json

import pytest

from launcher.http_config import HttpConfig
from launcher.router.binary import RouterBinary
from launcher.router.command import RouterTuning, check_router_can_honour, router_command
from launcher.settings.front import BUILT_IN_ONLY
from launcher.settings.setting import Group
from launcher.settings.table import TABLE
from shard.config import ShardConfig
from shard.types import SetupError
from tests.support.settings import settings_of
from tests.support.stand_in_router import FLAGS

ROUTER = RouterBinary("/bin/router", "text-generation-router-v3 3.3.7", frozenset(FLAGS.split()))
OLD_FLAGS = ROUTER.flags - {"--max-input-tokens", "--api-key", "--prometheus-port", "--usage-stats"}
OLD_ROUTER = RouterBinary("/bin/router", "router 1.4.5", OLD_FLAGS | {"--max-input-length"})
SHARD = ShardConfig("", max_batch_size=4, max_input_tokens=100, max_total_tokens=256, socket_path="/run/s-0")


@pytest.fixture
def command_for(tmp_path):
    tokenizer = tmp_path / "tokenizer"
    tokenizer.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        (tokenizer / name).write_text(name)

    def make(*flags, router=ROUTER, model_id="org/model", environ=None):
        settings = settings_of(*flags)
        http = settings.fill(HttpConfig, socket_path="", model_id=model_id, tokenizer_dir=str(tokenizer))
        (tmp_path / "private").mkdir()
        return router_command(
            router, SHARD, http, settings.fill(RouterTuning), tmp_path / "private", environ or {}
        )

    return make


def flags_of(command):
    return dict(argument.partition("=")[::2] for argument in command.argv[1:])


def test_limits_come_from_the_shards_shape_and_defaults_are_private(command_for):
    expected = {
        "--master-shard-uds-path": "/run/s-0",
        "--max-batch-size": "4",
        "--max-input-tokens": "100",
        "--max-total-tokens": "256",
        "--max-batch-total-tokens": "1024",
        "--max-batch-prefill-tokens": "400",
        "--waiting-served-ratio": "0.0",
        "--hostname": "127.0.0.1",
        "--prometheus-port": "0",
        "--usage-stats": "off",
    }
    assert expected.items() <= flags_of(command_for()).items()


@pytest.mark.parametrize(("asked", "passed"), [("4096", "1024"), ("150", "150"), ("10", "100")])
def test_the_prefill_budget_stays_within_what_the_router_accepts(command_for, asked, passed):
    assert flags_of(command_for("--max-batch-prefill-tokens", asked))["--max-batch-prefill-tokens"] == passed


@pytest.mark.parametrize(
    "row",
    [
        row
        for row in TABLE
        if row.group in (Group.HTTP, Group.ROUTER)
        and row.flags
        and not row.secret
        and row.name not in (*BUILT_IN_ONLY, "prefix_scope")
    ][1:],
    ids=lambda row: row.name,
)
def test_each_http_setting_reaches_the_router(command_for, row):
    typed = {
        "cors_allow_origin": "https://a.example",
        "usage_stats": "no-stack",
        "waiting_served_ratio": "1.5",
    }
    value = "true" if row.is_switch else typed.get(row.name, "77")
    assert flags_of(command_for(row.flags[0], value))[row.flags[0]] == ("" if row.is_switch else value)


def test_a_wildcard_origin_is_left_to_the_routers_default(command_for):
    assert "--cors-allow-origin" not in flags_of(command_for("--cors-allow-origin", "https://a.example,*"))


def test_with_no_origin_named_the_router_gets_one_that_no_browser_sends(command_for):
    assert flags_of(command_for())["--cors-allow-origin"] == "no-origin"


def test_with_a_key_the_router_is_not_told_the_models_name(command_for):
    command = command_for("--api-key", "sesame", model_id="acme/private-project")
    assert "private-project" not in " ".join(command.argv)
    assert (command.cwd / flags_of(command)["--tokenizer-name"] / "tokenizer.json").exists()


@pytest.mark.parametrize("model_id", ["org/model", "{folder}"])
def test_the_router_is_not_told_that_a_model_takes_images(command_for, tmp_path, model_id):
    (tmp_path / "tokenizer/config.json").write_text('{"model_type": "gemma3", "vision_config": {}}')
    command = command_for(model_id=model_id.format(folder=tmp_path / "tokenizer"))
    read_by_router = command.cwd / flags_of(command)["--tokenizer-name"]
    assert {file.name for file in read_by_router.iterdir()} == {"tokenizer.json", "tokenizer_config.json"}


def test_only_harmless_variables_are_inherited(command_for):
    harmless = {"PATH": "/bin", "LD_LIBRARY_PATH": "/lib", "OTEL_EXPORTER_OTLP_HEADERS": "a=b"}
    stray = [
        "HOSTNAME",
        "PORT",
        "MAX_BATCH_SIZE",
        "REVISION",
        "NGROK",
        "API_KEY",
        "HF_TOKEN",
        "A_FUTURE_FLAG",
    ]
    env = command_for(environ={**harmless, **dict.fromkeys(stray, "1"), "LOG_LEVEL": "debug"}).env
    assert harmless.items() <= env.items()
    assert not set(stray) & set(env)
    assert env["LOG_LEVEL"] == "info"


def test_the_api_key_travels_in_the_environment(command_for):
    command = command_for("--api-key", "sesame")
    assert command.env["API_KEY"] == "sesame"
    assert "sesame" not in " ".join(command.argv)


def test_an_older_router_gets_only_flags_that_it_has(command_for):
    flags = flags_of(command_for(router=OLD_ROUTER))
    assert flags["--max-input-length"] == "100"
    assert set(flags) <= OLD_ROUTER.flags


def test_a_setting_that_an_older_router_lacks_is_refused():
    check_router_can_honour(OLD_ROUTER, settings_of("--router", "auto", PORT="1", COMPUTE_TYPE="x"))
    with pytest.raises(SetupError, match=r"router 1\.4\.5 has no such setting as API_KEY=\(hidden\)"):
        check_router_can_honour(OLD_ROUTER, settings_of(API_KEY="sesame"))


@pytest.mark.parametrize("model_id", ["org/model", "gpt2", "./here", ".", "out", "transformers.py"])
def test_the_tokenizer_is_staged_under_the_models_name(command_for, model_id):
    command = command_for(model_id=model_id)
    assert flags_of(command)["--tokenizer-name"] == model_id
    assert (command.cwd / model_id / "config.json").read_text() == "config.json"
    assert (command.cwd / "out/tokenizer.json").read_text() == "tokenizer.json"


@pytest.mark.parametrize("model_id", ["{parent}/model", "../model"])
def test_a_users_folder_is_named_but_never_written(command_for, tmp_path, monkeypatch, model_id):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path / "tokenizer")
    command = command_for(model_id=model_id.format(parent=tmp_path))
    assert flags_of(command)["--tokenizer-name"] == str(tmp_path / "model")
    assert flags_of(command)["--tokenizer-config-path"] == str(command.cwd / "out/tokenizer_config.json")
    assert list((tmp_path / "model").iterdir()) == []


def test_a_folder_that_is_gone_keeps_its_name_and_a_private_tokenizer_its_mode(command_for, tmp_path):
    (tmp_path / "tokenizer/tokenizer.json").chmod(0o600)
    command = command_for(model_id=str(tmp_path / "gone"))
    assert flags_of(command)["--tokenizer-name"] == str(tmp_path / "gone")
    assert (command.cwd / "out/tokenizer.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("is_listed", [False, True])
def test_the_router_gets_templates_that_it_can_read(command_for, tmp_path, is_listed):
    def settings(text):
        return {
            "eos_token": "e",
            "chat_template": [{"name": "default", "template": text}] if is_listed else text,
        }

    (tmp_path / "tokenizer/tokenizer_config.json").write_text(json.dumps(settings("{# a #}\nb")))
    with open(flags_of(command_for())["--tokenizer-config-path"]) as staged:
        assert json.load(staged) == settings("{{ 'b' }}")


def test_a_second_chat_template_in_the_users_folder_is_kept_from_the_router(command_for, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/chat_template.json").touch()
    command = command_for(model_id=str(tmp_path / "model"))
    read_by_router = command.cwd / flags_of(command)["--tokenizer-name"]
    assert {file.name for file in read_by_router.iterdir()} == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
