import subprocess
import sys
from unittest.mock import ANY

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.settings.flags import CommandLine, Typed
from launcher.settings.options import Options
from launcher.settings.resolve import resolve
from launcher.settings.setting import Group
from launcher.settings.table import TABLE
from shard.types import SetupError
from tests.support.servers import ROOT, clean_environment
from tests.support.settings import refusal_of, settings_of


def test_nothing_given_leaves_every_default():
    assert settings_of().options() == Options()


def test_a_tgi_neuron_environment_becomes_options_with_origins():
    environ = {
        "HF_MODEL_ID": "org/model",
        "HF_MODEL_REVISION": "v2",
        "HF_NUM_CORES": "2",
        "HF_AUTO_CAST_TYPE": "fp16",
        "HF_BATCH_SIZE": "4",
        "MAX_INPUT_LENGTH": "2048",
        "HF_SEQUENCE_LENGTH": "4096",
        "MAX_BATCH_TOTAL_TOKENS": "16384",
        "HF_MODEL_QUANTIZE": "int8",
        "HF_MODEL_TRUST_REMOTE_CODE": "True",
    }
    expected = {
        "model_id": "org/model",
        "revision": "v2",
        "num_cores": 2,
        "dtype": "float16",
        "max_batch_size": 4,
        "max_input_tokens": 2048,
        "max_total_tokens": 4096,
        "max_batch_total_tokens": 16384,
        "quantize": "int8",
        "trust_remote_code": True,
    }
    assert settings_of(**environ).options() == Options(
        **expected, origins=dict(zip(expected, environ, strict=True)), given=expected, spellings=ANY
    )


@pytest.mark.parametrize(
    ("variable", "typed", "name", "value"),
    [
        ("TRUST_REMOTE_CODE", "True", "trust_remote_code", True),
        ("TRUST_REMOTE_CODE", '"false"', "trust_remote_code", False),
        ("JSON_OUTPUT", " 1\r", "json_output", True),
        ("DTYPE", "BF16", "dtype", "bfloat16"),
        ("DTYPE", "torch.float32", "dtype", "float32"),
        ("DTYPE", "auto", "dtype", None),
        ("MAX_BATCH_SIZE", ' "4" ', "max_batch_size", 4),
        ("MAX_BATCH_SIZE", "4.0", "max_batch_size", 4),
        ("MAX_BATCH_SIZE", "", "max_batch_size", None),
        ("MAX_BATCH_SIZE", '""', "max_batch_size", None),
        ("MAX_BATCH_SIZE", "null", "max_batch_size", None),
        ("HF_MODEL_QUANTIZE", "None", "quantize", None),
        ("MODEL_ID", "'/models/my model'", "model_id", "/models/my model"),
        ("NEURON_SHARD_ROUTER", "None", "router", "none"),
        ("NEURON_SHARD_ROUTER", "/opt/Router", "router", "/opt/Router"),
        ("LOG_LEVEL", "warn", "log_level", "WARNING"),
        ("LOG_LEVEL", "info,text_generation_router=debug", "log_level", "DEBUG"),
        (
            "CORS_ALLOW_ORIGIN",
            '["https://a.example/", "http://b:1"]',
            "cors_allow_origin",
            ("https://a.example", "http://b:1"),
        ),
        ("HOSTNAME", "[::1]", "hostname", "::1"),
    ],
)
def test_values_as_people_type_them(variable, typed, name, value):
    assert settings_of(**{variable: typed}).value(name) == value


@pytest.mark.parametrize(
    ("variable", "typed", "expected"),
    [
        ("MAX_BATCH_SIZE", "four", "a whole number from 1"),
        ("MAX_BATCH_SIZE", "0", "a whole number from 1"),
        ("MAX_BATCH_SIZE", "4.5", "a whole number from 1"),
        ("PORT", "65536", "a whole number from 0 to 65535"),
        ("WATERMARK_DELTA", "nan", "a number"),
        ("HF_AUTO_CAST_TYPE", "int4", "float32, bfloat16 or float16"),
        ("JSON_OUTPUT", "maybe", "true or false"),
        ("HF_MODEL_QUANTIZE", "bitsandbytes", "int8"),
        ("CORS_ALLOW_ORIGIN", "example.com", "* or origins"),
    ],
)
def test_a_bad_value_is_named_with_what_is_expected(variable, typed, expected):
    assert f"{variable}={typed} is not valid. Fix: set {variable} to {expected}" in refusal_of(
        **{variable: typed}
    )


@pytest.mark.slow
@given(st.sampled_from([name for row in TABLE for name in row.variables + row.fallbacks]), st.text())
def test_any_text_is_either_taken_or_refused_by_name(variable, text):
    try:
        settings_of(**{variable: text})
    except SetupError as refusal:
        assert variable in refusal.cause


def test_two_names_that_disagree_are_both_shown():
    refusal = refusal_of(MAX_INPUT_TOKENS="1024", MAX_INPUT_LENGTH="2048")
    assert "MAX_INPUT_TOKENS=1024 conflicts with MAX_INPUT_LENGTH=2048" in refusal
    assert "--port 1 conflicts with -p 2" in refusal_of("--port", "1", "-p", "2")
    assert "--lookahead conflicts with --no-lookahead" in refusal_of("--lookahead", "--no-lookahead")


def test_two_names_that_agree_are_no_conflict():
    settings = settings_of("--dtype=bfloat16", DTYPE="bfloat16", HF_AUTO_CAST_TYPE="bf16")
    assert (settings.value("dtype"), settings.notes) == ("bfloat16", [])


def test_a_word_for_unset_is_no_conflict():
    settings = settings_of(DTYPE="auto", HF_AUTO_CAST_TYPE="bf16", REVISION="v2", HF_MODEL_REVISION="None")
    assert settings.given == {"dtype": ("bfloat16", "HF_AUTO_CAST_TYPE"), "revision": ("v2", "REVISION")}


def test_a_flag_overrides_variables_and_says_so():
    settings = settings_of("--max-batch-size", "8", MAX_BATCH_SIZE="4", HF_BATCH_SIZE="junk")
    assert settings.given["max_batch_size"] == (8, "--max-batch-size")
    assert settings.notes == [
        "--max-batch-size 8 overrides MAX_BATCH_SIZE=4.",
        "--max-batch-size 8 overrides HF_BATCH_SIZE=junk.",
    ]


def test_every_mistake_is_reported_at_once():
    refusal = refusal_of(SPECULATE="17", DTYPE="int4", NUM_SHARD="4")
    assert all(each in refusal for each in ("SPECULATE=17", "DTYPE=int4", "NUM_SHARD=4", "HF_NUM_CORES"))


@pytest.mark.parametrize(
    "row", [row for row in TABLE if row.group is Group.REFUSED and row.flags], ids=lambda row: row.name
)
def test_a_refused_setting_is_named_unless_it_asks_for_nothing(row):
    asking = "true" if row.is_switch else "2"
    assert f"{row.variables[0]}={asking} is not supported" in refusal_of(**{row.variables[0]: asking})
    assert row.flags[0] in refusal_of(row.flags[0], asking)
    for harmless in row.harmless:
        assert settings_of(row.flags[0], harmless).notes == [f"Ignoring {row.flags[0]}. {row.help}"]


@pytest.mark.parametrize("row", [row for row in TABLE if row.group is Group.NOTED], ids=lambda row: row.name)
def test_a_setting_without_meaning_is_noted_once_and_changes_nothing(row):
    settings = settings_of(**dict.fromkeys(row.variables, "8"))
    assert settings.given == {}
    assert settings.notes == [f"Ignoring {', '.join(row.variables)}. {row.help}"]


def test_names_that_a_container_host_sets_are_not_addresses():
    settings = settings_of(HOSTNAME="3f2a9c1b7d4e", PROMETHEUS_PORT="tcp://10.0.0.7:9090")
    assert settings.given == {}
    assert [note.partition("=")[0] for note in settings.notes] == ["HOSTNAME", "PROMETHEUS_PORT"]
    assert settings_of(NEURON_SHARD_PORT="tcp://10.0.0.7:80").notes == []
    assert settings_of("--hostname", "localhost").value("hostname") == "localhost"


def test_stray_variables_do_not_reach_our_own_settings():
    assert settings_of(BACKEND="neuron", ROUTER="none", EMULATE="1", ENV="production").given == {}


def test_the_api_token_comes_before_the_other_tokens():
    assert settings_of(HF_TOKEN="b", HUGGING_FACE_HUB_TOKEN="c", HF_API_TOKEN="a").options().token == "a"
    assert settings_of(HF_TOKEN="b", HUGGING_FACE_HUB_TOKEN="c", HF_API_TOKEN="").options().token == "b"


def test_secrets_appear_in_no_message():
    settings = settings_of(
        "--api-key", "sesame1", API_KEY="sesame2", HF_TOKEN="sesame3", HF_API_TOKEN="sesame4"
    )
    messages = [
        *settings.notes,
        repr(settings),
        repr(settings.options()),
        refusal_of("--api-key", "sesame1", "--api-key", "sesame2"),
        refusal_of(API_KEY="sesame\u00e9"),
        refusal_of("--apikey=sesame"),
        refusal_of("--apikey", "sesame"),
        refusal_of("--apikey sesame"),
        refusal_of("--port 80 --api-key sesame"),
        refusal_of("--api-key", "open", "sesame"),
    ]
    assert len(settings.notes) == 2
    assert not [message for message in messages if "sesame" in message]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("NEURON_SHARD_REVISION", "REVISION"),
        ("HF_REVISION", "REVISION"),
        ("MODEL_REVISION", "REVISION"),
        ("NEURON_SHARD_LORA_ADAPTERS", "LORA_ADAPTERS"),
        ("LORA_ADAPTER", "LORA_ADAPTERS"),
        ("TGI_TOKENIZER_CONFIG_PATH", "TOKENIZER_CONFIG_PATH"),
    ],
)
def test_a_misnamed_choice_of_what_answers_is_refused_unless_that_choice_is_made(name, meant):
    assert f"rename {name} to {meant}" in refusal_of(**{name: "tuned"})
    assert len(settings_of(**{name: "tuned", meant: "tuned"}).given) == 1
    assert settings_of(**{name: ""}).given == {}


@pytest.mark.parametrize(("operators", "is_on"), [({"PREFIX_CACHING": "0"}, "False"), ({}, "True")])
def test_under_tgis_launcher_only_the_operator_turns_prefix_reuse_off(operators, is_on):
    shard = (
        "import os; from launcher.settings.resolve import Group, resolve; "
        "print(resolve([], os.environ, [Group.SHARD]).options().prefix_caching)"
    )
    launcher = ["sh", "-c", 'WORLD_SIZE=1 PREFIX_CACHING=0 "$@"; exit', "sh", sys.executable, "-c", shard]
    said = subprocess.check_output(launcher, env=clean_environment(**operators), cwd=ROOT, text=True)
    assert said.strip() == (is_on if sys.platform == "linux" else "False")


def test_origins_add_up():
    settings = settings_of(
        "--cors-allow-origin", "https://a.example", "--cors-allow-origin=https://b.example"
    )
    assert settings.value("cors_allow_origin") == ("https://a.example", "https://b.example")


@pytest.mark.parametrize(
    ("argv", "value"),
    [
        (["--lookahead"], True),
        (["--no-lookahead"], False),
        (["--lookahead", "False"], False),
        (["--lookahead=0"], False),
        (["--lookahead", "on"], True),
        (["--lookahead", "0"], False),
        (["--lookahead", '"No"'], False),
        (["--lookahead", ""], None),
        (["--lookahead", "null"], None),
        ([], None),
    ],
)
def test_switches(argv, value):
    assert settings_of(*argv, "--port", "1").options().lookahead is value


def test_a_switch_names_a_bad_value_but_swallows_no_operand():
    assert refusal_of("--lookahead", "maybe").startswith("--lookahead maybe is not valid")
    line = CommandLine("neuron-shard", "")
    line.add_settings(())
    assert line.read(["--lookahead", "serve"], spare=["serve"]).spare == ["serve"]
    line.add_argument("prompt")
    assert line.read(["--lookahead", "maybe"]).prompt == "maybe"
    assert line.read(["--lookahead", "off", "maybe"]).typed == (("--lookahead", "off"),)


@pytest.mark.parametrize("word", ["--model-id org/model", "--model-id,org/model"])
def test_a_flag_and_its_value_in_one_argument_are_explained(word):
    assert refusal_of(word).startswith("--model-id and what follows it came as one argument")


def test_a_misspelling_gets_a_suggestion():
    assert refusal_of("--max-batchsize", "4") == "Unknown flag --max-batchsize. Fix: use --max-batch-size"
    notes = settings_of(
        MAX_TOTAL_TOKEN="9", NEURON_SHARD_DTYPE="bf16", NEURON_SHARD_CACHE="/c", MAX_JOBS="2"
    ).notes
    assert notes == [
        "MAX_TOTAL_TOKEN is not a setting. Did you mean MAX_TOTAL_TOKENS?",
        "NEURON_SHARD_DTYPE is not a setting. Did you mean DTYPE?",
    ]


def test_a_command_reads_only_its_own_groups():
    settings = resolve([Typed("--port", "1")], {"PORT": "junk", "MODEL_ID": "m"}, [Group.MODEL])
    assert (list(settings.given), settings.notes) == (["model_id"], ["--port has no effect on this command."])
