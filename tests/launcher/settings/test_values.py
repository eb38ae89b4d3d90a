"""A value means what its author meant, or is refused by name."""

import os
from pathlib import Path

import pytest

from launcher.settings.strays import tidy_environment
from shard.artifact.cache import preferred_root
from shard.types import SetupError
from tests.support.settings import refusal_of, settings_of


@pytest.mark.parametrize(
    ("variable", "typed", "words"),
    [
        ("MAX_TOTAL_TOKENS", "4.000", "no point or comma"),
        ("PAYLOAD_LIMIT", "200.000", "no point or comma"),
        ("MAX_TOTAL_TOKENS", "4,096", "no point or comma"),
        ("NEURON_SHARD_DEVICE_TIMEOUT", "1.200", "1.2 or 1200"),
        ("GRACEFUL_TERMINATION_TIMEOUT", "3.600", "3.6 or 3600"),
        ("CORS_ALLOW_ORIGIN", "null", "any web page can take"),
        ("CORS_ALLOW_ORIGIN", "https://*.example.com", "list each one"),
        ("CORS_ALLOW_ORIGIN", "http://localhost:*", "list each one"),
        ("CORS_ALLOW_ORIGIN", "https://example.com/app", "no path"),
        ("CORS_ALLOW_ORIGIN", "https://a.example;https://b.example", "separated by commas"),
        ("CORS_ALLOW_ORIGIN", "[1]", "separated by commas"),
        ("HF_HUB_CACHE", '"/data', "no stray quote"),
        ("HF_HUB_CACHE", "$NO_SUCH_VARIABLE/hub", "no unknown variable"),
    ],
)
def test_what_is_ambiguous_or_cannot_be_honoured_is_refused(variable, typed, words):
    refusal = refusal_of(**{variable: typed})

    assert refusal.startswith(f"{variable}={typed} is not valid") and words in refusal


@pytest.mark.parametrize(
    ("variable", "typed", "value"),
    [
        ("MAX_TOTAL_TOKENS", "4096.000", 4096),
        ("MAX_TOTAL_TOKENS", "\ufeff\u201c4096\u201d", 4096),
        ("CORS_ALLOW_ORIGIN", "HTTPS://Example.com:443/", ("https://example.com",)),
        ("CORS_ALLOW_ORIGIN", "http://[::1]:443,http://a:80", ("http://[::1]:443", "http://a")),
        (
            "CORS_ALLOW_ORIGIN",
            '"https://a.example","https://b.example"',
            ("https://a.example", "https://b.example"),
        ),
        ("HF_HUB_CACHE", "$HOME/hub", "/home/me/hub"),
        ("SHARD_UDS_PATH", "~/socket", "/home/me/socket"),
        ("TOKENIZER_CONFIG_PATH", "None", None),
        *(("CORS_ALLOW_ORIGIN", nothing, None) for nothing in ("[]", '[""]', ",", "None")),
        ("CORS_ALLOW_ORIGIN", '["null"]', ("null",)),
        ("HF_TOKEN", "null", None),
    ],
)
def test_what_is_clear_gives_the_meant_value(variable, typed, value, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    given = settings_of(**{variable: typed}).given

    assert [each.value for each in given.values()] == ([value] if value else [])


@pytest.mark.parametrize("typed", ['"/home/me/c"', " '/home/me/c'\r", "~/c", '"${HOME}/c"'])
def test_the_cache_is_where_its_variable_meant(typed, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("NEURON_SHARD_CACHE", typed)

    assert preferred_root() == Path("/home/me/c")


@pytest.mark.parametrize(
    ("typed", "meant"), [('"-O1 --verbose 1"', "-O1 --verbose 1"), ("'-a' '-b'", "'-a' '-b'")]
)
def test_only_quotes_around_all_the_compilers_flags_are_removed(typed, meant, monkeypatch):
    monkeypatch.setattr(os, "environ", {"NEURON_CC_FLAGS": typed})
    tidy_environment()

    assert os.environ["NEURON_CC_FLAGS"] == meant


def test_variables_that_others_read_reach_them_clean(monkeypatch):
    typed = {
        "HF_HUB_OFFLINE": '"1"',
        "NEURON_RT_VISIBLE_CORES": "'0-1' ",
        "HF_HOME": '"/hf"',
        "HF_ENDPOINT": '""',
    }
    monkeypatch.setattr(os, "environ", dict(typed))
    tidy_environment()
    assert os.environ == {"HF_HUB_OFFLINE": "1", "NEURON_RT_VISIBLE_CORES": "0-1", "HF_HOME": "/hf"}

    os.environ["NEURON_SHARD_CACHE"] = "'/cache"
    with pytest.raises(SetupError, match="NEURON_SHARD_CACHE='/cache is not valid"):
        tidy_environment()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("HF_MAX_BATCH_SIZE", "MAX_BATCH_SIZE"),
        ("HF_MAX_TOTAL_TOKENS", "MAX_TOTAL_TOKENS"),
        ("HF_MAX_INPUT_LENGTH", "MAX_INPUT_LENGTH"),
        ("HF_TRUST_REMOTE_CODE", "TRUST_REMOTE_CODE"),
        ("SM_ON_MAX_BATCH_SIZE", "MAX_BATCH_SIZE"),
        ("HF_NUM_CORE", "HF_NUM_CORES"),
        ("NUM_CORES", "HF_NUM_CORES"),
        ("PREFILL_CHUNK_TOKENS", "NEURON_SHARD_PREFILL_CHUNK_TOKENS"),
        ("max_batch_size", "MAX_BATCH_SIZE"),
        ("\ufeffMODEL_ID", "MODEL_ID"),
    ],
)
def test_a_variable_that_nothing_reads_gets_the_right_name(typed, meant):
    settings = settings_of(**{typed: "2"})

    assert settings.given == {}
    assert [note.partition(" is not a setting. ")[2] for note in settings.notes] == [f"Did you mean {meant}?"]


def test_other_programs_variables_get_no_note():
    names = (
        "HF_HOME HF_HUB_OFFLINE HF_TOKEN_PATH HF_DATASETS_CACHE SM_NUM_CPUS MAX_JOBS port NEURON_SHARD_PEERS"
    )

    assert settings_of(**dict.fromkeys(names.split(), "1")).notes == []


def test_names_that_tgi_does_not_read_give_way_to_those_that_it_does():
    settings = settings_of(
        HF_BATCH_SIZE="1", MAX_BATCH_SIZE="4", HF_SEQUENCE_LENGTH="512", MAX_TOTAL_TOKENS="null"
    )

    assert (settings.value("max_batch_size"), settings.value("max_total_tokens")) == (4, 512)
    assert settings.notes == ["MAX_BATCH_SIZE=4 overrides HF_BATCH_SIZE=1."]


def test_only_the_sdks_own_cache_may_be_at_a_url(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NEURON_COMPILE_CACHE_URL": "s3://bucket/cache"})
    tidy_environment()
    assert os.environ["NEURON_COMPILE_CACHE_URL"] == "s3://bucket/cache"
    os.environ["NEURON_SHARD_CACHE"] = "s3://bucket/cache"
    with pytest.raises(SetupError, match="NEURON_SHARD_CACHE to a path on this machine"):
        tidy_environment()
