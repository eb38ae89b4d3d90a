"""This machine, from its local files only. NEURON_SHARD_HOST_ROOT points at another tree than /."""

import os
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from shard.system.environment import variable
from shard.system.neuron_device import CORES_PER_DEVICE, device_numbers, host_root
from shard.system.processor import control_groups, thread_count
from shard.types import SetupError

# For cgroup v2 and v1: the limit, and the line of memory.stat that cannot be reclaimed.
_CGROUP_FILES = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))


@dataclass(frozen=True)
class Memory:
    total: int
    available: int
    holder: str  # whose memory it is, for messages
    swap: int = 0


@dataclass(frozen=True)
class Host:
    devices: tuple[Path, ...]
    cores: int
    product: str  # the instance type, on EC2
    driver: str | None
    runtime: str | None
    memory: Memory | None
    cpus: int
    lacks_collectives: bool = False  # beside a runtime that is there

    @classmethod
    def read(cls) -> "Host":
        root = host_root()
        devices = tuple(root / f"dev/neuron{number}" for number in device_numbers())
        virtual = root / "sys/devices/virtual"
        counts = (_read(virtual / "neuron_device" / device.name / "core_count") for device in devices)
        runtimes = sorted(path.name for path in root.glob("opt/aws/neuron/lib/libnrt.so.*.*"))
        return cls(
            devices=devices,
            cores=sum(int(count) if count.isdigit() else CORES_PER_DEVICE for count in counts),
            product=_read(virtual / "dmi/id/product_name"),
            driver=_read(root / "sys/module/neuron/version") or None,
            runtime=runtimes[-1].removeprefix("libnrt.so.") if runtimes else None,
            memory=_memory(root),
            lacks_collectives=bool(runtimes) and not any(root.glob("opt/aws/neuron/lib/libnccom.so*")),
            cpus=thread_count(os.cpu_count() or 1),
        )

    @property
    def family(self) -> str:
        """Such as inf2; trn1n counts as trn1."""
        return self.product.partition(".")[0].removesuffix("n")

    def visible_cores(self) -> tuple[int, str]:
        """How many cores the runtime will take, and what makes it so few."""
        # In the runtime's order of precedence.
        for name, count_of in (
            ("NEURON_RT_VISIBLE_CORES", _listed_cores),
            ("NEURON_RT_NUM_CORES", _core_count),
        ):
            value = variable(name)
            try:
                count = count_of(value) if value else 0
            except ValueError as expected:
                raise SetupError(f"{name}={value} is not {expected}", "correct it or unset it.") from None
            # A container's cores may keep the numbers that they have on its host, so only counts compare.
            if count > self.cores:
                raise SetupError(
                    f"{name}={value} asks for {count} cores, and this host has {self.cores}",
                    "correct it or unset it; in a container, pass in every /dev/neuron device that it needs.",
                )
            if count:
                return count, f"{name}={value}"
        return self.cores, ", ".join(f"/dev/{device.name}" for device in self.devices)


def _core_count(value: str) -> int:
    """0, the runtime's default, stands for all of them."""
    if not re.fullmatch(r"[0-9]{1,4}", value):
        raise ValueError("a count such as 2")
    return int(value)


def _listed_cores(value: str) -> int:
    parts = [re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part) for part in value.split(",")]
    ranges = sorted((int(part[1]), int(part[2] or part[1])) for part in parts if part)
    if len(ranges) < len(parts) or any(first > last for first, last in ranges):
        raise ValueError("a range such as 0-1")
    if any(following != last + 1 for (_, last), (following, _) in pairwise(ranges)):
        raise ValueError("a run of consecutive cores, which is all that the runtime takes")
    return ranges[-1][1] - ranges[0][0] + 1


def _memory(root: Path) -> Memory | None:
    info = _table(root / "proc/meminfo")
    if "MemTotal" not in info:
        return None
    total, available = info["MemTotal"] * 1024, info.get("MemAvailable", info["MemTotal"]) * 1024
    memory = Memory(total, available, "this host", info.get("SwapTotal", 0) * 1024)
    for folder in control_groups("memory", root / "sys/fs/cgroup", root / "proc/self/cgroup"):
        for limit_file, used_line in _CGROUP_FILES:
            limit = _read(folder / limit_file)
            if limit.isdigit() and int(limit) < memory.total:
                free = max(0, int(limit) - _table(folder / "memory.stat").get(used_line, 0))
                memory = Memory(int(limit), min(free, memory.available), "this container's cgroup")
    return memory


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _read(path), re.MULTILINE)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
