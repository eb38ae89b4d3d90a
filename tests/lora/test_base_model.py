import json

import pytest

from shard.artifact.manifest import MANIFEST
from shard.lora.base_model import check_base
from shard.types import SetupError


def test_an_artifact_counts_as_the_model_that_it_was_exported_from(tmp_path):
    folder = tmp_path / "models--team--compiled-for-inf2/snapshots/abc"
    folder.mkdir(parents=True)
    (folder / MANIFEST).write_text(json.dumps({"model_id": "org/base", "model_sha": "abc"}))
    check_base("org/base", "team/compiled-for-inf2", folder)
    with pytest.raises(SetupError, match="made for 'org/other', and the served model is org/base"):
        check_base("org/other", "team/compiled-for-inf2", folder)


def test_a_relative_path_that_an_artifact_was_exported_from_is_no_hub_id(tmp_path):
    (tmp_path / MANIFEST).write_text(json.dumps({"model_id": "models/base", "model_sha": None}))
    assert check_base("org/large", str(tmp_path), tmp_path) is False
