"""Which back end serves, and why. Once Neuron is chosen, no failure leads back to the CPU."""

from typing import NamedTuple

from launcher.preflight.finding import Finding, ok, warn
from launcher.preflight.host import Host
from launcher.settings.options import Options, origin_of
from shard.checkpoint.opening import Checkpoint
from shard.config import GRAPH_SETTINGS, BackendName
from shard.types import SetupError


class BackendChoice(NamedTuple):
    backend: BackendName
    origin: str
    finding: Finding


def choose_backend(
    options: Options, checkpoint: Checkpoint | None, host: Host, exporting: bool
) -> BackendChoice:
    demands = (
        (options.backend == "neuron", origin_of(options, "backend")),
        (options.emulate, origin_of(options, "emulate")),
        (exporting, "export"),
        (options.instance_type, origin_of(options, "instance_type")),
    )
    origin = next((name for applies, name in demands if applies), None)
    if options.backend == "cpu":
        if origin:
            raise SetupError(
                f"{origin_of(options, 'backend')} is cpu, and {origin} is for the Neuron back end",
                "leave one of them out.",
            )
        return _cpu(options, checkpoint, origin_of(options, "backend"))
    if not origin and checkpoint and checkpoint.manifest:
        origin = "the artifact"
    if not origin and not host.devices:
        return _cpu(options, checkpoint, "the lack of a Neuron device")
    origin = origin or f"/dev/{host.devices[0].name}"
    return BackendChoice("neuron", origin, ok(f"neuron (from {origin})"))


def _cpu(options: Options, checkpoint: Checkpoint | None, origin: str) -> BackendChoice:
    chosen = f"cpu (from {origin})"
    if options.quantize:
        raise SetupError(
            f"{origin_of(options, 'quantize')} is for the Neuron back end, and the back end is {chosen}",
            "leave it out, or rehearse it with --emulate.",
        )
    notes = [
        f"{origin_of(options, name)} has no meaning there"
        for name, setting in GRAPH_SETTINGS.items()
        if "cpu" not in setting.engines and options.asked(name) and name != "enable_prefill_logprobs"
    ]
    if options.enable_prefill_logprobs is False:
        notes.append(f"{origin_of(options, 'enable_prefill_logprobs')} cannot turn prompt logprobs off there")
    if checkpoint and (checkpoint.manifest or checkpoint.optimum):
        notes.append("the export supplies weights and limits, and its NEFFs are not used")
    return BackendChoice("cpu", origin, warn("; ".join([chosen, *notes])) if notes else ok(chosen))
