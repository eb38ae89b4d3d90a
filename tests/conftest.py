import json
import os

import pytest
from hypothesis import settings
from loguru import logger

from tests.support.models import write_tiny_model
from tests.support.stand_in_sdk import StandInSdk

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Test models are tiny, and spinning thread pools only slow the other workers down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family, **config)` is the folder of a random model. It is shared: copy it to edit it."""
    made = {}

    def make(family="llama", **overrides):
        key = json.dumps([family, overrides], sort_keys=True)
        if key not in made:
            made[key] = write_tiny_model(tmp_path_factory.mktemp(f"tiny-{family}"), family, **overrides)
        return made[key]

    return make


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NEURON_SHARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def stand_in_sdk(tmp_path_factory):
    return StandInSdk(tmp_path_factory.mktemp("sdk"))


@pytest.fixture
def logs():
    """The messages logged in this process during the test."""
    messages = []
    handler = logger.add(lambda entry: messages.append(entry.record["message"]), level="DEBUG")
    yield messages
    logger.remove(handler)
