"""What a name alone says about an adapter's base. The plan's tests compare weights."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from shard.checkpoint.base_model import is_base
from shard.checkpoint.source import Source

ADAPTER = Source("adapter", Path("/nowhere/adapter"))
CACHED = "/hub/models--meta-llama--Llama-3.1-8B/snapshots/0a1b"


@pytest.mark.parametrize(
    ("named", "served", "verdict"),
    [
        ("meta-llama/Llama-3.1-8B", CACHED, True),
        ("unsloth/meta-llama-3.1-8b-bnb-4bit", CACHED, True),
        ("mirror/Llama-3.1-8B", CACHED, True),
        ("/scratch/Llama-3.1-8B/", CACHED, True),
        ("gpt2", "/hub/models--openai-community--gpt2/snapshots/0a1b", True),
        (CACHED, "/models/llama-3.1-8b", True),
        ("/scratch/tides-bnb-4bit", "/models/tides", True),
        ("meta-llama/Llama-3.1-8B-Instruct", CACHED, False),
        ("/hub/models--meta-llama--Llama-3-8B/snapshots/0a1b", CACHED, False),
        ("meta-llama/Llama-3.1-8B-Instruct", "/models/Llama-3.1-8B", None),
        ("one-team/tuned", "/hub/models--another-team--tuned/snapshots/0a1b", None),
        ("/scratch/run-7/final", "/models/run-9/final", None),
        ("run-7/final", "/models/run-9/final", None),  # a relative path, though it is spelt as a hub id
        ("run-7/checkpoint-500", "/models/run-9/checkpoint-500", None),
        ("outputs/model", "/opt/ml/model", None),
        ("", CACHED, None),
    ],
)
def test_a_name_counts_where_it_tells(named, served, verdict):
    assert is_base(named, ADAPTER, Source(served, Path(served))) is verdict


@pytest.mark.parametrize(
    ("exported", "commit", "named", "verdict"),
    [
        ("org/base", "abc", "org/base", True),
        ("org/base", "abc", "org/other", False),
        ("/exporter/base", None, "/exporter/base/", True),
        ("models/base", None, "org/large", None),  # a relative path is no hub id
        ("/exporter/tuned", None, "team/compiled", None),  # the artifact's own name says nothing
        (".", None, "", None),
    ],
)
def test_an_artifact_counts_as_the_model_that_it_was_exported_from(exported, commit, named, verdict):
    artifact = Source("team/compiled", Path("/hub/models--team--compiled/snapshots/0a1b"))
    assert is_base(named, ADAPTER, artifact, SimpleNamespace(model_id=exported, model_sha=commit)) is verdict
