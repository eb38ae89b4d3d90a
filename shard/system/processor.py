"""What this host's processor can do, found without importing torch."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from shard.config import DType

_CPUINFO = Path("/proc/cpuinfo")
# x86 names, then Arm's. Without one of them a product in that dtype is emulated, and slower than in float32.
_PRODUCT_FLAGS = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "float16": {"amx_fp16"}}


def cpu_features(cpuinfo: Path = _CPUINFO) -> set[str]:
    for line in _read(cpuinfo).splitlines():
        name, _, flags = line.partition(":")
        if name.strip() in ("flags", "Features"):
            return set(flags.split())
    return set()


def has_instructions(dtype: str, cpuinfo: Path = _CPUINFO) -> bool:
    """Whether this processor multiplies matrices of a 16-bit dtype without widening them."""
    return bool(_PRODUCT_FLAGS[dtype] & cpu_features(cpuinfo))


def has_only_dot_products(cpuinfo: Path = _CPUINFO) -> bool:
    """Whether its bfloat16 instructions are AVX-512's, without AMX's products of whole tiles."""
    return cpu_features(cpuinfo) & _PRODUCT_FLAGS["bfloat16"] == {"avx512_bf16"}


def default_dtype(cpuinfo: Path = _CPUINFO) -> DType:
    """The dtype that this processor computes in fastest."""
    return "bfloat16" if has_instructions("bfloat16", cpuinfo) else "float32"


def cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float | None:
    """How many cores' worth of time this process's control groups allow; None if they set no limit."""
    return min(filter(None, map(_quota, control_groups("cpu", root, membership))), default=None)


def control_groups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """The folders whose limits bind this process: those of cgroup v2, and v1's for this controller."""
    for line in _read(membership).splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            # A parent's limit binds too, and a container sees its own group as the root.
            yield from (root / controllers / folder for folder in (path, *path.parents))


def thread_count(cores: int) -> int:
    """Threads to compute with. More than the quota allows would spend it on waiting for each other."""
    quota = cpu_quota()
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, min(cores, math.floor(quota or cores)))


def _quota(group: Path) -> float | None:
    version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
    fields = (_read(group / "cpu.max") or version_1).split()
    if len(fields) != 2 or not all(field.isdigit() for field in fields):  # "max" and -1 mean no limit
        return None
    return int(fields[0]) / int(fields[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
