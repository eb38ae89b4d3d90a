"""The profile of the engine that a config names."""

from shard.backends.cpu import profile as cpu
from shard.backends.neuron.library import profile as library
from shard.backends.neuron.native import profile as native
from shard.backends.profile import Profile
from shard.checkpoint.spec import ModelSpec
from shard.config import Engine, ShardConfig
from shard.types import SetupError

PROFILES: dict[Engine, Profile] = {"cpu": cpu.PROFILE, "library": library.PROFILE, "native": native.PROFILE}


def profile_of(config: ShardConfig) -> Profile:
    return PROFILES[config.engine]


def is_supported(spec: ModelSpec, config: ShardConfig) -> bool:
    try:
        profile_of(config).check(spec, config)
    except SetupError:
        return False
    return True
