"""A key that was meant and did not arrive stops the start, and no message shows one."""

import pytest

from tests.support.servers import run_command
from tests.support.settings import refusal_of, settings_of
from tests.support.stand_ins import FAST_TGI_SERVER

NO_KEYS = [
    *("", " ", "\r\n", '""', "''", '" "', '"', '\\"\\"', "\ufeff", "``"),
    *("$API_KEY", "$my_secret", "${API_KEY}", '"${KEY:-}"', "sk-${SUFFIX}", "$(API_KEY)", "$(cat /run/key)"),
    *("%API_KEY%", "{api_key}", "{{ .Values.key }}", "${{ secrets.KEY }}", "<your key>", "<no value>"),
    *("${API_KEY-}", "${API_KEY?missing}", "$env:API_KEY", "#{API_KEY}#"),
    *("None", "null", "undefined", "arn:aws:secretsmanager:us-east-1:1:secret:k", "op://vault/item/key"),
]
MISNAMED = """
NEURON_SHARD_API_KEY NEURON_SHARD_APIKEY NEURON_SHARD_KEY NEURON_SHARD_API_TOKEN NEURON_SHARD_AUTH_TOKEN
NEURON_SHARD_API_KEY_FILE NEURONSHARD_API_KEY NEURON_SHRAD_API_KEY NEURON_API_KEY neuron_shard_api_key
TGI_API_KEY TEXT_GENERATION_API_KEY HF_API_KEY SM_API_KEY SM_ON_API_KEY OPTION_API_KEY
api_key Api-Key APIKEY API_KEYS API_KYE API_KE API_KEY_FILE \ufeffAPI_KEY
"""
OTHERS = """
OPENAI_API_KEY ANTHROPIC_API_KEY WANDB_API_KEY VLLM_API_KEY X_API_KEY APP_KEY AI_KEY API_TOKEN API_KEY_ID
AWS_SECRET_ACCESS_KEY GPG_KEY KEY HF_AUTH_TOKEN NEURON_SHARD_AUTH_SERVICE_HOST NEURON_SHARD_HF_TOKEN
"""


@pytest.mark.parametrize("typed", NO_KEYS)
def test_what_is_left_of_a_missing_secret_is_refused(typed):
    assert refusal_of(API_KEY=typed).startswith("API_KEY is ")
    assert refusal_of("--api-key", typed, API_KEY="sesame").startswith("--api-key is ")
    assert refusal_of("--api-key", "sesame", "--api-key", typed).startswith("--api-key is ")


def test_a_command_that_took_the_place_of_a_missing_key_is_not_the_key():
    assert refusal_of("--api-key", "serve").startswith("--api-key is ")


@pytest.mark.parametrize(
    "key", ["k", "EMPTY", "$ecret123", "$2b$12$abc/def", "a%b%c", "x<y>z{w}", "dGlkZQ==", "open sesame"]
)
def test_an_odd_key_is_a_key(key):
    assert settings_of(API_KEY=f'"{key}"\n').value("api_key") == key


def test_a_key_in_the_flag_makes_up_for_an_empty_variable():
    assert settings_of("--api-key", "sesame", API_KEY="").value("api_key") == "sesame"


@pytest.mark.parametrize("name", [*MISNAMED.split(), "API_KEY "])
def test_a_key_under_a_name_that_nothing_reads_is_refused(name):
    refusal = refusal_of(**{name: "sesame"})
    assert name.strip("\ufeff") in refusal and "rename it to API_KEY" in refusal
    assert "sesame" not in refusal
    assert settings_of(**{name: "sesame"}, API_KEY="sesame").value("api_key") == "sesame"


def test_a_misnamed_key_that_is_also_empty_is_refused():
    assert "rename it to API_KEY" in refusal_of(NEURON_SHARD_API_KEY="")


def test_the_keys_of_clients_and_other_services_stop_nothing():
    environ = dict.fromkeys(OTHERS.split(), "sesame") | {"HF_API_KEY": "hf_sesame", "OPENAI_API_KEY": ""}
    assert settings_of(**environ).given == {}


@pytest.mark.parametrize(
    ("argv", "env", "said"),
    [
        (["--router", "none"], {"API_KEY": "sesame"}, "Nothing would check API_KEY=(hidden)"),
        (["--router", "none", "--api-key", "sesame"], {}, "Nothing would check --api-key (hidden)"),
        (["API_KEY=sesame"], {}, "Unknown command API_KEY=(hidden)"),
        (["--api-key:sesame"], {}, "came as one argument"),
        (["--api-keysesame"], {}, "Unknown flag --api-key(hidden)"),
        ([], {"PORT": "80 API_KEY=sesame"}, "PORT=80 API_KEY=(hidden) is not valid"),
    ],
)
def test_a_key_that_went_astray_stops_the_start_unseen(argv, env, said):
    done = run_command(*argv, "--model-id", "/no/model", env=env)
    assert said in done.stderr.splitlines()[-1]
    assert (done.returncode != 0, "sesame" in done.stderr + done.stdout) == (True, False)


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        ([], {"API_KEY": "sesame"}, "Nothing would check API_KEY=(hidden)"),
        (["--api-key", "sesame"], {"WORLD_SIZE": 1}, "Nothing would check --api-key (hidden)"),
        ([], {"WORLD_SIZE": 1, "API_KEY": ""}, "API_KEY is empty"),
        ([], {"WORLD_SIZE": 1, "TGI_API_KEY": "sesame"}, "rename it to API_KEY"),
        ([], {"WORLD_SIZE": 1, "NEURON_SHARD_PREFIX_SCOPE": "caller"}, "needs the built-in front"),
        # TGI's launcher hands this one to its router, so the start goes on to the model.
        ([], {"WORLD_SIZE": 1, "API_KEY": "sesame"}, "/no/model"),
    ],
)
def test_a_shard_alone_takes_no_protection_that_nobody_would_enforce(flags, env, said, tmp_path):
    done = run_command("serve", "/no/model", *flags, command=FAST_TGI_SERVER, env={"PATH": tmp_path, **env})
    assert said in done.stderr.splitlines()[-1]
    assert (done.returncode, "sesame" in done.stderr + done.stdout) == (1, False)
