"""Fixtures and helpers for tests of the plan: checkpoints to spoil, and the messages that they earn."""

import importlib
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from launcher.plan.planner import Planner
from launcher.plan.preparation import prepare
from launcher.settings.options import Options
from shard.text import Vocabulary
from shard.types import Request, SetupError
from tests.support.hosts import Machine
from tests.support.hub import mock_hub
from tests.support.models import oracle
from tests.support.shards import make_engine, run_alone, token_ids

_LLAMA_2 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "float16",
}
LLAMA_2_7B = {
    **_LLAMA_2,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
LLAMA_2_13B = {
    **_LLAMA_2,
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4943162336\n"

_JOBS = {"compile": "compile_model"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def copy_of(tiny_model, tmp_path, machine):
    """`copy_of(family, **config)` is a tiny model that the test may change."""

    def make(family="llama", name="model", **overrides):
        return Path(shutil.copytree(tiny_model(family, **overrides), tmp_path / name))

    return make


@pytest.fixture
def hub(machine, jobs, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, tmp_path / "hub") as mocked:
        yield mocked


@pytest.fixture
def jobs(monkeypatch):
    """Runs the launcher's jobs in this process, which has torch imported already.

    Lists those that ran, except downloads, which the hub lists, and the reference answers of every export.
    """
    ran = []

    def run(name, argv, env=None):
        module, *arguments = argv[2:]
        job = module.rpartition(".")[2]
        if job not in ("download", "download_s3", "answer"):
            ran.append(job)
        with mock.patch.dict(os.environ, env) if env else nullcontext():
            getattr(importlib.import_module(module), _JOBS.get(job, job))(*arguments)

    for user in ("plan.model_folder", "plan.compile_cache", "commands.export"):
        monkeypatch.setattr(f"launcher.{user}.run_child", run)
    return ran


def options(model=None, **fields):
    return Options(model_id=model and str(model), **fields)


def plan(model, **fields):
    return prepare(options(model, **fields))


def served_dir(model, **fields):
    return Path(plan(model, **fields).config.model_dir)


def refusal(model, **fields):
    with pytest.raises(SetupError) as caught:
        plan(model, **fields)
    return str(caught.value)


def assert_says(message, *parts):
    assert [part for part in parts if part not in message] == [], message


def greedy_tokens(shard, model_dir):
    """What the shard (an engine or a client) answers to a prompt, and what transformers does."""
    text, count = "The capital of France is", 8
    request = Request(0, text, count, ignore_eos_token=True)
    prompt = Vocabulary.load(model_dir).encode(text)
    return token_ids(run_alone(shard, request)), oracle(model_dir).greedy(prompt, count)


def assert_serves_like(config, model_dir):
    """Loads the plan's config in this process."""
    engine, _ = make_engine(**vars(config))
    try:
        ours, expected = greedy_tokens(engine, model_dir)
    finally:
        engine.device.close()
    assert ours == expected


def planner(model=None, purpose="doctor", **fields):
    return Planner(options(model, **fields), purpose)


def finding(name, model=None, **fields):
    """One check's outcome, as `status: text`."""
    found = planner(model, **fields).findings[name]
    return f"{found.status}: {found}"


def config_only(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (content | changes).items() if key not in drop}))


def edit_tensors(folder, change):
    """`change` takes the dict of arrays, and returns another or edits it."""
    tensors = load_file(folder / "model.safetensors")
    changed = change(tensors)
    save_file(
        changed if isinstance(changed, dict) else tensors, folder / "model.safetensors", {"format": "pt"}
    )


def all_tensors(folder):
    """name -> (shape, bytes), over all the folder's safetensors."""
    files = (load_file(path) for path in Path(folder).glob("*.safetensors"))
    return {name: (array.shape, array.tobytes()) for file in files for name, array in file.items()}


def to_pickle(folder, change=lambda tensors: tensors, **save_options):
    """Replaces the safetensors with a pytorch_model.bin of whatever `change` makes of them."""
    import torch

    torch.save(change(take_tensors(folder)), folder / "pytorch_model.bin", **save_options)


def take_tensors(folder):
    from safetensors.torch import load

    tensors = load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    return tensors


def snapshot(folder):
    """Differs after any write, also one by root, whom no mode stops."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def make_read_only(folder):
    for path in [*folder.rglob("*"), folder]:
        path.chmod(0o555 if path.is_dir() else 0o444)
