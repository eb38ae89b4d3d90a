"""Which graphs a config needs, as a manifest records them."""

import os
from dataclasses import replace
from typing import Any

from launcher.preflight.graphs import COMPILER_FLAGS
from launcher.preflight.sdk import installed_packages
from shard.artifact.manifest import Graphs
from shard.backends.profile import GraphPlan
from shard.backends.profiles import profile_of
from shard.checkpoint.spec import ModelSpec
from shard.config import GRAPH_SETTINGS, ShardConfig


def graphs_for(spec: ModelSpec, config: ShardConfig) -> Graphs:
    return graphs_of_plan(profile_of(config).graphs(spec, config), config)


def graphs_of_plan(plan: GraphPlan, config: ShardConfig) -> Graphs:
    return Graphs.of(
        config,
        prompt_buckets=list(plan.prompt_buckets),
        decode_buckets=list(plan.decode_buckets),
        parameters=dict(plan.parameters),
        compiler_flags=" ".join(os.environ.get(COMPILER_FLAGS, "").split()),
        packages=installed_packages(config.emulate, config.neuron_engine),
    )


def with_stored_buckets(config: ShardConfig, stored: Graphs) -> ShardConfig:
    """An artifact has NEFFs for the lengths that it was exported with, whichever this release would pick."""
    return replace(
        config, prompt_buckets=tuple(stored.prompt_buckets), decode_buckets=tuple(stored.decode_buckets)
    )


def graphs_wanted_of(stored: Graphs, spec: ModelSpec, config: ShardConfig) -> Graphs:
    """What the artifact must hold to serve the config. Graphs for a higher bound serve a lower one too."""
    bounds = [name for name, setting in GRAPH_SETTINGS.items() if setting.is_bound]
    raised: dict[str, Any] = {name: max(getattr(config, name), stored.setting(name) or 0) for name in bounds}
    return graphs_for(spec, replace(with_stored_buckets(config, stored), **raised))
