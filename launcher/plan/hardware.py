"""The instance types, a host's devices and their driver, and the number of cores."""

import os
from dataclasses import dataclass
from typing import Literal, NamedTuple

from launcher.plan.finding import Finding, ok, skip, warn
from launcher.plan.host import Host, Memory
from launcher.plan.sdk import numbers
from shard.system.files import GIB
from shard.system.neuron_device import device_numbers
from shard.types import SetupError

Chip = Literal["inf2", "trn1"]

_FAILED_DRIVER, _SAGEMAKER_DRIVER = (2, 10), (2, 19)
_NEW_DRIVER, _RUNTIME_FOR_NEW_DRIVER = (2, 29), (2, 33)
_LAST_OLD_DRIVER, _RUNTIME_WITHOUT_OLD_DRIVERS = (2, 26), (2, 32)
_NEWER_HOST = (
    "on SageMaker, set InferenceAmiVersion=al2-ami-sagemaker-inference-neuron-2 in the production "
    "variant; elsewhere, upgrade aws-neuronx-dkms on the host to 2.23."
)
_PASS_DEVICES = "give the container its devices (docker run --device /dev/neuron0, or linuxParameters on ECS)"


class Instance(NamedTuple):
    name: str
    chip: Chip
    cores: int
    memory: int
    hourly_price: float  # US dollars, on demand on EC2 in us-east-1 as of 2025


INSTANCES = (
    Instance("inf2.xlarge", "inf2", 2, 16 * GIB, 0.76),
    Instance("inf2.8xlarge", "inf2", 2, 128 * GIB, 1.97),
    Instance("inf2.24xlarge", "inf2", 12, 384 * GIB, 6.49),
    Instance("inf2.48xlarge", "inf2", 24, 768 * GIB, 12.98),
    Instance("trn1.2xlarge", "trn1", 2, 32 * GIB, 1.34),
    Instance("trn1.32xlarge", "trn1", 32, 512 * GIB, 21.50),
    Instance("trn1n.32xlarge", "trn1", 32, 512 * GIB, 24.78),
)

# Core counts that AWS documents or its runtime names as valid.
DEGREES: dict[Chip, tuple[int, ...]] = {"inf2": (1, 2, 4, 8, 24), "trn1": (1, 2, 8, 16, 32)}


def instance_named(name: str) -> Instance:
    """Takes SageMaker's spelling, with `ml.` in front, too."""
    wanted = name.strip().lower().removeprefix("ml.")
    for instance in INSTANCES:
        if instance.name == wanted:
            return instance
    raise SetupError(
        f"{name} is not an instance type that the Neuron back end runs on",
        f"choose one of {', '.join(instance.name for instance in INSTANCES)}.",
    )


def can_load(chip: Chip, cores: int) -> bool:
    """Inf2 is said to take other even counts, so only what is known to fail is ruled out."""
    return cores in DEGREES[chip] or (chip == "inf2" and cores % 2 == 0 and cores <= max(DEGREES[chip]))


def instances_with(cores: int) -> str:
    fitting = [each.name for each in INSTANCES if each.cores >= cores and can_load(each.chip, cores)]
    return ", ".join(fitting)


@dataclass(frozen=True)
class Target:
    """The machine that is to serve. None stands for what is not known."""

    chip: Chip | None = None
    cores: int | None = None
    name: str = "the target"
    memory: Memory | None = None

    @classmethod
    def of_instance(cls, instance: Instance) -> "Target":
        memory = Memory(instance.memory, instance.memory, instance.name)
        return cls(instance.chip, instance.cores, instance.name, memory)

    @classmethod
    def of_host(cls, host: Host) -> "Target":
        if not host.devices:
            return cls(memory=host.memory)
        cores, reason = host.visible_cores()
        chip = next((chip for chip in DEGREES if chip == host.family), None)
        return cls(chip, cores, f"this host ({reason})", host.memory)


def check_device(host: Host, required: bool) -> Finding:
    if not host.devices:
        if required:
            raise SetupError(
                "The Neuron back end was chosen, and there is no /dev/neuron device",
                f"{_PASS_DEVICES}. Without one, use --emulate or --backend cpu, or `neuron-shard export`.",
            )
        return warn("no /dev/neuron device: this host can export, not serve", "plan with --instance-type.")
    if host.family in ("inf1", "trn2", "trn2u", "trn3"):
        raise SetupError(
            f"This host is {host.product}, and the Neuron back end compiles only for Inf2 and Trn1",
            "use an inf2 or trn1 instance.",
        )
    if closed := [device.name for device in host.devices if not os.access(device, os.R_OK | os.W_OK)]:
        raise SetupError(
            f"This user may not open /dev/{closed[0]}",
            "join the group that owns it, run as root, or change its mode.",
        )
    cores, reason = host.visible_cores()
    visible, numbered = f"{cores} of {host.cores} cores visible ({reason})", device_numbers()
    if numbered[-1] - numbered[0] >= len(numbered):
        return warn(
            f"{visible}; the devices' numbers have gaps, and collectives need chips that are neighbours",
            "give the container consecutive devices; on Kubernetes, use AWS's Neuron scheduler extension.",
        )
    return ok(visible)


def check_unused_device(host: Host) -> Finding:
    """For the CPU back end, chosen because no device is there."""
    if host.family in DEGREES:
        return warn(f"this is {host.product}, but with no /dev/neuron the CPU serves", f"{_PASS_DEVICES}.")
    return skip("no Neuron device, so the CPU serves")


def check_driver(host: Host) -> Finding:
    if host.driver is None:
        return warn("/sys/module/neuron/version is not readable, so the driver's version is unknown")
    version = numbers(host.driver)[:2]
    if version <= _FAILED_DRIVER:
        raise SetupError(f"The host's Neuron driver {host.driver} is too old for this SDK", _NEWER_HOST)
    runtime = numbers(host.runtime or "")[:2]
    if runtime >= _RUNTIME_WITHOUT_OLD_DRIVERS and version <= _LAST_OLD_DRIVER:
        fix = "upgrade aws-neuronx-dkms on the host, or use the image for SDK 2.25, as SageMaker needs."
        if runtime == _RUNTIME_WITHOUT_OLD_DRIVERS:
            raise SetupError(f"The host has driver {host.driver}, which runtime {host.runtime} refuses", fix)
        return warn(
            f"the host has driver {host.driver}, which runtime 2.32 refuses, and a later one may", fix
        )
    if version < _SAGEMAKER_DRIVER:
        return warn(f"driver {host.driver} is older than any SDK that we support", _NEWER_HOST)
    if version >= _NEW_DRIVER and runtime < _RUNTIME_FOR_NEW_DRIVER:
        cause = "Neuron driver 2.29 needs runtime 2.33, newer than any SDK with transformers-neuronx"
        fix = "use the native engine on SDK 2.32, or pin the host's aws-neuronx-dkms to driver 2.23."
        if version == _NEW_DRIVER:
            raise SetupError(f"The host has driver {host.driver}. {cause}", fix)
        return warn(f"the host has driver {host.driver}, which may not start. {cause}", fix)
    return ok(host.driver)


def collectives_warning(host: Host, cores: int) -> Finding | None:
    if cores == 1 or not host.lacks_collectives:
        return None
    return warn(
        f"there is no libnccom.so beside the runtime, and {cores} cores need it",
        "install the aws-neuronx-collectives of your SDK release.",
    )


def check_cores(cores: int, origin: str, target: Target, emulate: bool, replicas: int = 1) -> Finding:
    asked = f"{cores} cores ({origin})" if cores > 1 else f"1 core ({origin})"
    if target.cores is not None and cores > target.cores:
        larger = f", or use one of {fitting}" if (fitting := instances_with(cores)) else ""
        raise SetupError(
            f"The model is to run on {asked}, and {target.cores} are visible on {target.name}",
            f"set --num-cores to {target.cores} or less{larger}.",
        )
    if target.cores is not None and cores * replicas > target.cores:
        raise SetupError(
            f"{replicas} replicas of {asked} need {cores * replicas} cores, and {target.cores} are visible "
            f"on {target.name}",
            f"set --replicas to {target.cores // cores} or to auto, or lower --num-cores.",
        )
    asked += " for each replica" if replicas > 1 else ""
    chips = [target.chip] if target.chip else list(DEGREES)
    valid = "; ".join(f"{chip} takes {', '.join(map(str, DEGREES[chip]))}" for chip in chips)
    able = [chip for chip in chips if can_load(chip, cores)]
    if not able:
        cause = f"A model compiled for {asked} cannot be loaded on {' or '.join(chips)}"
        if emulate and target.chip is None:
            return warn(cause, f"{valid}.")
        raise SetupError(cause, f"change --num-cores: {valid}.")
    if not any(cores in DEGREES[chip] for chip in able):
        return warn(f"{asked} should load, but AWS does not list that count", f"if it does not, {valid}.")
    return ok(asked if able == chips else f"{asked}, for {able[0]} only")
