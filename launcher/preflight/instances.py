"""The EC2 instance types that the Neuron back end runs on."""

from typing import Literal, NamedTuple

from launcher.preflight.finding import GIB
from shard.types import SetupError

Chip = Literal["inf2", "trn1"]

CORE_MEMORY = 16 * GIB
CORE_BANDWIDTH = 820e9 / 2  # bytes a second from device memory; AWS gives the figure for a chip


class Instance(NamedTuple):
    name: str
    chip: Chip
    cores: int
    memory: int


INSTANCES = (
    Instance("inf2.xlarge", "inf2", 2, 16 * GIB),
    Instance("inf2.8xlarge", "inf2", 2, 128 * GIB),
    Instance("inf2.24xlarge", "inf2", 12, 384 * GIB),
    Instance("inf2.48xlarge", "inf2", 24, 768 * GIB),
    Instance("trn1.2xlarge", "trn1", 2, 32 * GIB),
    Instance("trn1.32xlarge", "trn1", 32, 512 * GIB),
    Instance("trn1n.32xlarge", "trn1", 32, 512 * GIB),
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
