"""Made-up machines: a tree of /dev, /sys and /proc files, and Neuron packages that exist only as metadata."""

from importlib import metadata

from launcher.plan.sdk import PACKAGES

GIB = 1 << 30
SDK_2_25 = {
    "transformers-neuronx": "0.13.1216",
    "torch-neuronx": "2.7.0.2.9.9357+08e1f40d",
    "neuronx-cc": "2.20.9961.0+0acef03a",
    "libneuronxla": "2.2.8201.0+f46ac1ef",
    "torch": "2.7.0",
}


class Machine:
    """Until told otherwise it has 64 GiB of memory, no device and no Neuron package. Its cache is empty."""

    def __init__(self, folder, monkeypatch):
        self.root, self.cache = folder / "root", folder / "cache"
        self._monkeypatch = monkeypatch
        self._versions = {}
        monkeypatch.setenv("NEURON_SHARD_HOST_ROOT", str(self.root))
        monkeypatch.setenv("NEURON_SHARD_CACHE", str(self.cache))
        for name in ("NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES", "NEURON_CC_FLAGS"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("launcher.plan.sdk.metadata", self)
        self.set_memory(64)

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def set_memory(self, total, available=None):
        total, available = (int(gib * GIB) // 1024 for gib in (total, available or total))
        self.write("proc/meminfo", f"MemTotal:  {total} kB\nMemFree: 1 kB\nMemAvailable:  {available} kB")

    def become(self, instance_type="inf2.xlarge", devices=1, driver="2.23.9.0"):
        """An instance with its devices, its driver and a sound SDK."""
        self.write("sys/devices/virtual/dmi/id/product_name", instance_type)
        self.write("sys/module/neuron/version", driver)
        for index in range(devices):
            self.write(f"dev/neuron{index}")
        self.install(SDK_2_25)

    def install(self, versions):
        self._versions |= versions

    # The part of importlib.metadata that the checks use.
    PackageNotFoundError = metadata.PackageNotFoundError

    def version(self, name):
        if name in PACKAGES and name not in self._versions:
            raise metadata.PackageNotFoundError(name)
        return self._versions.get(name) or metadata.version(name)
