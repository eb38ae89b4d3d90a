import json

import pytest

from shard.artifact.manifest import MANIFEST
from shard.lora.base_model import check_base
from shard.types import SetupError


def test_an_artifact_counts_as_the_model_that_it_was_exported_from(tmp_path):
    folder = tmp_path / "models--team--compiled-for-inf2/snapshots/abc"
    folder.mkdir(parents=True)
    (folder / MANIFEST).write_text(json.dumps({"model_id": "org/base"}))
    check_base("org/base", "team/compiled-for-inf2", folder)
    with pytest.raises(SetupError, match="made for 'org/other', and the served model is org/base"):
        check_base("org/other", "team/compiled-for-inf2", folder)
