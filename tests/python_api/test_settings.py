import subprocess
import sys
from pathlib import Path

import pytest

from launcher.settings.private import NAMES
from launcher.settings.resolve import resolve
from neuron_shard import LLM, LoadError
from neuron_shard._settings import launch_of
from tests.support.servers import ROOT


def test_keywords_are_the_commands_settings_under_either_name():
    keywords = {
        "tensor_parallel_size": 2,
        "max_model_len": 512,
        "max_input_length": 100,
        "enable_prefix_caching": False,
        "dtype": "torch.bfloat16",
        "task": "generate",
        "revision": None,
        "lora_adapters": {"sql": Path("a b"), "chat": "owner/name"},
        "served_model_name": ["a", "b"],
        "hf_token": "hf_sesame",
        "device": "cpu",
        "enable_lora": True,
        "enforce_eager": True,
    }
    launch = launch_of(Path("model"), keywords)
    assert launch.notes == ["Ignoring enforce_eager. It concerns GPUs."]
    given = resolve(launch.flags, launch.variables, NAMES).given
    assert {name: each.value for name, each in given.items()} == {
        "model_id": "model",
        "num_cores": 2,
        "max_total_tokens": 512,
        "max_input_tokens": 100,
        "prefix_caching": False,
        "dtype": "bfloat16",
        "task": "text-generation",
        "lora_adapters": (("sql", "a b", None), ("chat", "owner/name", None)),
        "served_model_name": ("a", "b"),
        "token": "hf_sesame",
        "backend": "cpu",
        "adapter_root": "/",
    }


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        ("", {}, "No model was given"),
        ("m", {"max_batch_size": 0}, "^max_batch_size 0 is not valid. Fix: set max_batch_size to a whole"),
        ("m", {"max_model_len": 9, "max_total_tokens": 8}, "max_total_tokens 9 conflicts with"),
        ("m", {"max_batchsize": 1}, "not a setting. Fix: use `max_batch_size`"),
        ("m", {"seed": 0}, "give it to SamplingParams"),
        ("m", {"port": 80}, "opens no port"),
        ("m", {"kv_cache_dtype": "fp8"}, "is not supported"),
    ],
)
def test_a_mistaken_setting_is_refused_by_its_keyword(model, keywords, message):
    with pytest.raises(LoadError, match=message):
        LLM(model, **keywords)


def test_the_launchers_own_refusal_is_the_exception(tmp_path, capsys):
    with pytest.raises(LoadError, match=f"{tmp_path}.*Fix: "):
        LLM(tmp_path, log_level="error")
    assert not capsys.readouterr().err


def test_importing_it_imports_nothing_slow():
    code = "import sys; from neuron_shard import LLM; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    assert "neuron_shard.llm" in imported
    assert not imported & {"torch", "numpy", "grpc", "aiohttp", "asyncio", "loguru", "launcher"}
