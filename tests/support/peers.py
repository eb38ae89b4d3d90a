"""Other projects' software that tests run beside ours, where it is present."""

import os
from pathlib import Path

import pytest

from launcher.settings.values import boolean
from shard.system.environment import tidy

PEERS = Path(os.environ.get("NEURON_SHARD_PEERS", "~/.cache/neuron-shard/peers")).expanduser()

CODEX = "codex/bin/codex"
NEURON_SDK = "aws-neuron-sdk"
RCLONE = "rclone/bin/rclone"
ROUTER_V2 = "bin/text-generation-router-v2"
ROUTER_V3 = "bin/text-generation-router"
TGI_LAUNCHER = "bin/text-generation-launcher"
TRANSFORMERS_NEURONX = "transformers-neuronx/src"


def peer(name):
    """The path of a peer; skips the test where it is absent."""
    path = PEERS / name
    if not path.exists():
        missing_peer(f"needs the peer {name} under NEURON_SHARD_PEERS")
    return path


def missing_peer(reason):
    """Skips the test or, with NEURON_SHARD_REQUIRE_PEERS=1, fails it."""
    if boolean(tidy(os.environ.get("NEURON_SHARD_REQUIRE_PEERS") or "0")):
        pytest.fail(f"{reason}, and NEURON_SHARD_REQUIRE_PEERS is set", pytrace=False)
    pytest.skip(reason)
