import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shard.backends.cpu import loading as cpu
from tests.support.cpu import cpu_backend


@pytest.mark.parametrize(("variable", "chosen"), [("", [5]), ("3", [])])
def test_threads_follow_the_quota_unless_they_are_set(tiny_model, monkeypatch, variable, chosen):
    folder, calls = tiny_model(), []
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(cpu, "thread_count", lambda cores: 5)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    cpu_backend(folder)
    assert calls == chosen


@pytest.mark.parametrize(
    ("family", "dtype", "native", "warned"),
    [
        ("gpt2", "bfloat16", False, True),
        ("gpt2", "bfloat16", True, False),
        ("gpt2", "float32", False, False),
        ("llama", "bfloat16", False, False),
    ],
)
def test_emulated_products_are_pointed_out(tiny_model, monkeypatch, logs, family, dtype, native, warned):
    monkeypatch.setattr(cpu, "has_instructions", lambda _: native)
    cpu_backend(tiny_model(family), dtype=dtype)
    assert any("--dtype float32" in message for message in logs) == warned


@pytest.mark.slow
def test_the_batched_decoder_never_imports_transformers(tiny_model):
    program = (
        "import sys; from shard.backends.cpu.loading import ModelSpec, ShardConfig, load_cpu;"
        "load_cpu(ShardConfig(sys.argv[1]), ModelSpec.read(sys.argv[1])).warmup();"
        "assert 'transformers' not in sys.modules"
    )
    checkout = Path(cpu.__file__).parents[3]
    subprocess.run([sys.executable, "-c", program, tiny_model()], cwd=checkout, check=True, timeout=120)
