"""Which graphs a config needs, and whether an artifact or an optimum-neuron export has them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from launcher.plan.choices import POOL
from launcher.plan.finding import Finding, ok, warn
from launcher.plan.sdk import COMPANIONS, COMPILER, install_command, installed_packages
from shard.artifact.manifest import MANIFEST, Difference, Graphs, Manifest, differences
from shard.backends.neuron.runtime import COMPILER_FLAGS
from shard.backends.profiles import profile_of
from shard.checkpoint.optimum import OptimumExport
from shard.checkpoint.spec import ModelSpec
from shard.config import GRAPH_SETTINGS, ShardConfig
from shard.types import SetupError

if TYPE_CHECKING:
    from shard.backends.neuron.native.record import RecordFormat

_COMPANIONS = {f"packages.{name}" for name in COMPANIONS}


def graphs_for(spec: ModelSpec, config: ShardConfig) -> Graphs:
    plan = profile_of(config).graphs(spec, config)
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
    raised: dict[str, Any] = {}
    for name, setting in GRAPH_SETTINGS.items():
        if setting.is_bound:
            exported = stored.setting(name)
            raised[name] = max(getattr(config, name), setting.default if exported is None else exported)
    return graphs_for(spec, replace(with_stored_buckets(config, stored), **raised))


def check_emulation(manifest: Manifest, emulate: bool, has_device: bool) -> None:
    if manifest.graphs.emulated and not emulate:
        raise SetupError(
            f"emulated is true in {MANIFEST}: the artifact was exported with --emulate, and "
            + ("a Neuron device cannot run its NEFFs" if has_device else "only the emulator runs its NEFFs"),
            "export again without --emulate, where the Neuron SDK is installed; to rehearse, pass --emulate.",
        )
    if emulate and not manifest.graphs.emulated:
        raise SetupError(
            f"emulated is false in {MANIFEST}: the artifact has real NEFFs, which the emulator cannot run",
            "leave --emulate out. Without a device, --backend cpu serves its weights.",
        )


def check_artifact(manifest: Manifest, wanted: Graphs, origins: Mapping[str, str], packages: bool) -> Finding:
    """`packages`: whether those installed here are the ones that will load it."""
    exported = manifest.graphs
    wanted = replace(
        wanted,
        compiler_flags=wanted.compiler_flags or exported.compiler_flags,  # they matter only while compiling
        packages=wanted.packages if packages else exported.packages,
    )
    found = [change for change in differences(wanted, exported) if _matters(change, exported)]
    if wanted.neuron_engine != exported.neuron_engine:  # the rest is a mere consequence
        found = [change for change in found if change.field == "neuron_engine"]
    elif revisions := [change for change in found if change.field.endswith("_revision")]:
        found = revisions
    elif any(change.field.startswith("settings.") for change in found):
        found = [change for change in found if not change.field.startswith("parameters.")]
    if any(change.field.removeprefix("settings.") in GRAPH_SETTINGS.keys() - {POOL} for change in found):
        found = [change for change in found if change.field != f"settings.{POOL}"]  # it follows from them

    def describe(change: Difference) -> str:
        origin = {**origins, "compiler_flags": COMPILER_FLAGS}.get(change.field.removeprefix("settings."))
        return change.describe(f"(from {origin})" if origin else "here", f"in {MANIFEST}")

    if serious := [change for change in found if change.field not in _COMPANIONS]:
        raise SetupError(
            f"The artifact was compiled for something else: {'; '.join(map(describe, serious))}",
            _artifact_fix(serious, exported),
        )
    if found:
        return warn("; ".join(map(describe, found)), "if its NEFFs do not match, export it again.")
    pooled = f" in a pool of {exported.setting(POOL)}" if exported.setting(POOL) else ""
    return ok(f"{exported.max_batch_size} x {exported.max_total_tokens} tokens{pooled}, as {MANIFEST} says")


def is_outdated(manifest: Manifest) -> bool:
    """Whether this release can no longer feed the artifact's NEFFs, and so compiles its graphs anew."""
    return any(
        manifest.graphs.parameters.get(each.revision_key, each.oldest) < each.oldest
        for each in _record_formats()
    )


def _record_formats() -> "tuple[RecordFormat, ...]":
    # They import pydantic, which is slow, and most models have no manifest.
    from shard.backends.neuron.native.record import ENCODER_FORMAT, GRAPHS_FORMAT

    return GRAPHS_FORMAT, ENCODER_FORMAT


def _matters(change: Difference, exported: Graphs) -> bool:
    group, _, name = change.field.partition(".")
    if group in ("packages", "parameters") and change.right is None:
        return False  # the artifact is older than this entry, and its engine checks what its NEFFs need
    if group == "packages":
        # The emulator's version is ours. Only the library builds its graphs again, to find their names.
        return name != "emulator" if exported.neuron_engine == "library" else name == COMPILER
    if group == "parameters" and change.left is not None:
        formats = (each for each in _record_formats() if each.revision_key == name)
        return not any(each.oldest <= exported.parameters[name] <= each.newest for each in formats)
    return True


def _artifact_fix(found: list[Difference], exported: Graphs) -> str:
    steps = []
    if any(not change.field.startswith(("packages.", "parameters.")) for change in found):
        steps.append("leave those settings unset, since the artifact supplies them")
    if any(change.field.startswith("packages.") for change in found) and not exported.emulated:
        steps.append(f"install its packages ({install_command(exported.packages, exported.neuron_engine)})")
    if any(change.field.endswith("_revision") for change in found):
        steps.append("serve it with the release that exported it")
    again = "make a new one with `neuron-shard export THIS_ARTIFACT` and your settings."
    return f"{' and '.join(steps)}; or {again}" if steps else again


def optimum_obstacles(
    export: OptimumExport, spec: ModelSpec, wanted: Graphs, origins: Mapping[str, str]
) -> list[str]:
    """Why the export's NEFFs cannot serve; empty where they may."""
    reasons = export.obstacles(spec.model_type)
    for name, setting in GRAPH_SETTINGS.items():
        if setting.is_bound or "library" not in setting.engines:  # another engine is reason enough
            continue
        ours = wanted.setting(name)
        theirs = getattr(export, name, setting.default)
        change = Difference(name, setting.default if ours is None else ours, theirs)
        if change.left != change.right:
            reasons.append(change.describe(f"(from {origins.get(name)})", "in the export"))
    return reasons
