from pathlib import Path

import pytest

from launcher.commands.serve import Serving
from launcher.settings import hosting
from launcher.settings.hosting import adapt_to_host, failure_file
from shard.types import SetupError
from tests.support.settings import settings_of

IMAGE = {"NEURON_SHARD_CONTAINER": "1"}


@pytest.fixture(autouse=True)
def opt_ml(tmp_path, monkeypatch):
    """Stands for /opt/ml, and does not exist until a test makes it."""
    monkeypatch.setattr(hosting, "SAGEMAKER_MODEL_DIR", str(tmp_path / "ml/model"))
    monkeypatch.setattr(hosting, "SAGEMAKER_FAILURE_FILE", tmp_path / "ml/output/failure")
    monkeypatch.setattr(hosting, "TERMINATION_LOG", tmp_path / "termination-log")
    return tmp_path / "ml"


@pytest.fixture
def model_data(opt_ml):
    (opt_ml / "model").mkdir(parents=True)
    (opt_ml / "model/config.json").touch()
    return str(opt_ml / "model")


def adapted(*flags, bare=True, **environ):
    settings = settings_of(*flags, **environ)
    adapt_to_host(settings, environ, bare)
    return settings


def address(settings):
    serving = settings.fill(Serving)
    return serving.hostname, serving.port


@pytest.mark.parametrize(
    ("bare", "environ", "expected"),
    [
        (True, {"MODEL_ID": "m"}, ("127.0.0.1", 3000)),
        (True, {"HF_MODEL_ID": "m"}, ("127.0.0.1", 8080)),
        (True, {"SM_NUM_GPUS": "1", "HOSTNAME": "3f2a9c1b7d4e"}, ("127.0.0.1", 8080)),
        (True, {"SM_MODEL_DIR": "/none"}, ("127.0.0.1", 8080)),
        (True, {"SAGEMAKER_SAFE_PORT_RANGE": "9000-9999"}, ("127.0.0.1", 8080)),
        (True, {"NEURON_SHARD_CONTAINER": "1", "HOSTNAME": "::"}, ("::", 8080)),
        (False, {"HOSTNAME": "0.0.0.0", "PORT": "80"}, ("0.0.0.0", 80)),
        (False, {"HOSTNAME": "::"}, ("::", 3000)),
        (False, {"HOSTNAME": "192.0.2.7"}, ("127.0.0.1", 3000)),
        (False, {"HOSTNAME": "[::1]"}, ("::1", 3000)),
        (False, {"HOSTNAME": "192.0.2.7", "NEURON_SHARD_HOSTNAME": "0.0.0.0"}, ("0.0.0.0", 3000)),
        (True, {"SM_NUM_GPUS": ""}, ("127.0.0.1", 3000)),
        (True, {"SAGEMAKER_BIND_TO_PORT": "9001", "PORT": "80"}, ("127.0.0.1", 9001)),
        (True, {"NEURON_SHARD_CONTAINER": "1", "PORT": "80"}, ("0.0.0.0", 8080)),
        (False, {"NEURON_SHARD_CONTAINER": "1", "PORT": "80"}, ("0.0.0.0", 80)),
        (False, {"NEURON_SHARD_CONTAINER": "0"}, ("127.0.0.1", 3000)),
        (False, {"SM_NUM_GPUS": "1", "HF_MODEL_ID": "m"}, ("127.0.0.1", 3000)),
    ],
)
def test_where_the_server_listens(bare, environ, expected):
    assert address(adapted(bare=bare, **environ)) == expected


def test_bare_serve_finds_the_model_data(model_data):
    settings = adapted()
    assert address(settings) == ("127.0.0.1", 8080)  # notebooks and training jobs have that folder too
    assert "NEURON_SHARD_CONTAINER=1" in settings.notes[0]
    assert settings.given["model_id"] == (model_data, "SageMaker")
    assert settings.options().sagemaker


def test_an_empty_model_folder_is_no_model(opt_ml):
    (opt_ml / "model").mkdir(parents=True)
    assert adapted().value("model_id") is None


def test_a_named_model_wins_and_unused_model_data_is_pointed_out(model_data):
    settings = adapted(HF_MODEL_ID="org/model", **IMAGE)
    assert settings.value("model_id") == "org/model"
    assert settings.notes == [f"HF_MODEL_ID=org/model is served, not the model data in {model_data}."]
    assert adapted(HF_MODEL_ID=f"{model_data}/checkpoint", **IMAGE).notes == []


@pytest.mark.parametrize("file", ["model.safetensors", "adapter_model.bin", "tuned/model.safetensors"])
def test_a_named_model_does_not_answer_in_place_of_the_weights_in_the_model_data(model_data, file):
    Path(model_data, "tuned").mkdir()
    Path(model_data, file).touch()
    with pytest.raises(SetupError, match="HF_MODEL_ID=org/base names one model.*holds another"):
        adapted(HF_MODEL_ID="org/base", **IMAGE)
    assert adapted(HF_MODEL_ID="org/base", LORA_ADAPTERS=f"a={model_data}/tuned", **IMAGE).notes == []
    assert adapted(HF_MODEL_ID="org/base", NEURON_SHARD_ADAPTER_ROOT=model_data, **IMAGE).notes == []


def test_draining_is_cut_to_fit_sagemakers_thirty_seconds():
    environ = {**IMAGE, "GRACEFUL_TERMINATION_TIMEOUT": "90"}
    settings = adapted(**environ)
    assert settings.fill(Serving).graceful_termination_timeout == 24
    assert "Ignoring GRACEFUL_TERMINATION_TIMEOUT=90" in settings.notes[-1]
    assert adapted(bare=False, **environ).fill(Serving).graceful_termination_timeout == 90


def test_an_api_key_that_sagemaker_cannot_send_is_pointed_out():
    assert adapted(API_KEY="sesame").notes == []
    assert adapted(API_KEY="sesame", SM_MODEL_DIR="/none").notes[0].startswith("API_KEY=(hidden) will refuse")


def test_where_a_failure_is_written(opt_ml, tmp_path):
    assert failure_file({}, is_bare_serve=True) is None
    (opt_ml / "model").mkdir(parents=True)
    assert failure_file({}, is_bare_serve=True) == opt_ml / "output/failure"
    assert failure_file({}, is_bare_serve=False) is None
    (tmp_path / "termination-log").touch()
    assert failure_file({}, is_bare_serve=False) == tmp_path / "termination-log"
    assert failure_file({"NEURON_SHARD_FAILURE_FILE": str(tmp_path / "f")}, True) == tmp_path / "f"
