import pytest

from shard.backends.cpu.profile import PROFILE
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.types import SetupError


@pytest.mark.parametrize(("length", "is_batched"), [(128, True), (129, False)])
def test_the_launcher_is_told_which_path_the_shard_will_take(tiny_model, length, is_batched):
    folder = tiny_model(max_position_embeddings=128, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    spec = ModelSpec.read(folder)
    config = ShardConfig(str(folder), max_total_tokens=length, speculate=3, lora_adapters=(("poet", "/a"),))
    features = PROFILE.capabilities(spec, config)
    assert (features.appends, features.max_drafts) == (is_batched, 3 * is_batched)
    if is_batched:
        PROFILE.check(spec, config)
    else:
        with pytest.raises(SetupError, match="poet cannot be served.*dynamic"):
            PROFILE.check(spec, config)
