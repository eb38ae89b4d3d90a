"""MODEL as a word of its own, through each command's real command line."""

import os

import pytest

from launcher import cli
from launcher.commands.invocation import Invocation
from launcher.settings.flags import UsageError
from launcher.settings.resolve import resolve


class Accepted(Exception):
    pass


@pytest.fixture
def read(monkeypatch):
    """The settings that a command would run with."""

    def stop_there(_, flags, groups, **__):
        raise Accepted(resolve(flags, os.environ, groups))

    monkeypatch.setattr(Invocation, "__init__", lambda *_: None)
    monkeypatch.setattr(Invocation, "run", lambda self, command: command(self))
    monkeypatch.setattr(Invocation, "read_settings", stop_there)
    for name in ("MODEL_ID", "HF_MODEL_ID"):
        monkeypatch.delenv(name, raising=False)

    def run(*argv):
        with pytest.raises(Accepted) as accepted:
            cli.main(argv)
        return accepted.value.args[0]

    return run


@pytest.mark.parametrize(
    "line",
    [
        "serve gpt2",
        "doctor gpt2 --json",
        "doctor --recommend gpt2",
        "verify --emulate gpt2",
        "export --output out gpt2",
        "export gpt2 --output out",
        "serve --emulate false gpt2",
        "serve --emulate none gpt2",
        "serve --emulate -- gpt2",
        "serve gpt2 --model-id gpt2",
        "serve gpt2 --emulate serve",
        "serve gpt2 --api-key sesame",
        "--port 80 serve gpt2",
        "--model-id gpt2 serve",
    ],
)
def test_the_model_may_stand_anywhere_after_the_command(read, line):
    assert read(*line.split()).value("model_id") == "gpt2"


def test_a_switch_before_the_model_keeps_its_meaning(read):
    assert read("serve", "--trust-remote-code", "gpt2").value("trust_remote_code") is True
    assert read("serve", "--trust-remote-code", "no", "gpt2").value("trust_remote_code") is False


def test_a_typed_model_beats_the_variable_and_an_empty_one_does_not(read, monkeypatch):
    monkeypatch.setenv("MODEL_ID", "other")
    settings = read("serve", "gpt2")
    assert settings.value("model_id") == "gpt2"
    assert "--model-id gpt2 overrides MODEL_ID=other." in settings.notes
    assert read("serve", "").value("model_id") == read("serve", "serve").value("model_id") == "other"


def test_a_path_or_a_hub_id_may_follow_a_key(read):
    assert read("serve", "--api-key", "open", "org/model").value("model_id") == "org/model"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve sesame --model-id gpt2", "--model-id names another model. Fix: name the model once"),
        ("serve gpt2 --api-key open sesame", "2 of the arguments belong to no flag, and only one can be"),
        ("serve --api-key open sesame", "put MODEL before --api-key, or quote a value"),
        ("doctor --api-key=open sesame", "put MODEL before --api-key, or quote a value"),
        ("verify gpt2 --emulate sesame", "give --emulate no value but true or false"),
        ("--port 80 sesame", "belong to no flag"),
        ("--port 80 sesame serve", "belong to no flag"),
    ],
)
def test_a_word_in_doubt_is_refused_and_not_repeated(read, line, message):
    with pytest.raises(UsageError, match=message) as refused:
        read(*line.split())
    assert "sesame" not in str(refused.value)
