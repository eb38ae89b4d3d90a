"""Whether an artifact or an optimum-neuron export has the graphs that a config needs."""

from collections.abc import Mapping
from dataclasses import replace

from launcher.preflight.finding import Finding, ok, warn
from launcher.preflight.sdk import COMPANIONS, install_command
from shard import __version__
from shard.artifact.manifest import MANIFEST, Difference, Graphs, Manifest, differences
from shard.checkpoint.optimum import OptimumExport
from shard.checkpoint.spec import ModelSpec
from shard.config import GRAPH_SETTINGS
from shard.types import SetupError

COMPILER_FLAGS = "NEURON_CC_FLAGS"
_HARMLESS = {f"packages.{name}" for name in COMPANIONS}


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
    found = differences(wanted, exported)
    if wanted.neuron_engine != exported.neuron_engine:  # the rest is a mere consequence
        found = [change for change in found if change.field == "neuron_engine"]
    elif any(change.field.startswith("settings.") for change in found):
        found = [change for change in found if not change.field.startswith("parameters.")]

    def describe(change: Difference) -> str:
        origin = {**origins, "compiler_flags": COMPILER_FLAGS}.get(change.field.removeprefix("settings."))
        return change.describe(f"(from {origin})" if origin else "here", f"in {MANIFEST}")

    if serious := [
        change for change in found if change.field not in _HARMLESS and "emulator" not in change.field
    ]:
        raise SetupError(
            f"The artifact was compiled for something else: {'; '.join(map(describe, serious))}",
            _artifact_fix(serious, exported),
        )
    if manifest.created_by != __version__:
        found.append(Difference("created_by", __version__, manifest.created_by))
    if found:
        return warn("; ".join(map(describe, found)), "if its NEFFs do not match, export it again.")
    return ok(f"{exported.max_batch_size} x {exported.max_total_tokens} tokens, as {MANIFEST} says")


def _artifact_fix(found: list[Difference], exported: Graphs) -> str:
    steps = []
    if any(not change.field.startswith(("packages.", "parameters.")) for change in found):
        steps.append("leave those settings unset, since the artifact supplies them")
    if any(change.field.startswith("packages.") for change in found) and not exported.emulated:
        steps.append(f"install its packages ({install_command(exported.packages)})")
    again = "make a new one with `neuron-shard export --model-id THIS_ARTIFACT` and your settings."
    return f"{' and '.join(steps)}; or {again}" if steps else again


def optimum_obstacles(
    export: OptimumExport, spec: ModelSpec, wanted: Graphs, origins: Mapping[str, str]
) -> list[str]:
    """Why the export's NEFFs cannot serve; empty where they may."""
    reasons = export.obstacles(spec.model_type)
    for name, setting in GRAPH_SETTINGS.items():
        if setting.is_bound:
            continue
        ours = wanted.setting(name)
        theirs = getattr(export, name, setting.default)
        change = Difference(name, setting.default if ours is None else ours, theirs)
        if change.left != change.right:
            reasons.append(change.describe(f"(from {origins.get(name)})", "in the export"))
    return reasons
