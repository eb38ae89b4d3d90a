"""A Neuron SDK with neither torch-neuronx nor a device: stand-ins for neuronx-cc and libnrt."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NEFF_MARKER = b"stand-in NEFF\n"
COMPILER_VERSION, RUNTIME_VERSION = "2.27.5334.0", "2.34.10.0"  # those of SDK 2.32


def compile_c(*arguments):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    done = subprocess.run(["cc", "-Wall", "-Werror", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class StandInSdk:
    def __init__(self, folder):
        self.folder, self.library = folder, folder / "libnrt.so.1"
        compile_c("-shared", "-fPIC", "-pthread", HERE / "libnrt.c", "-o", self.library)
        compiler = folder / "neuronx-cc"
        compiler.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "{HERE / "neuronx_cc.py"}" "$@"\n')
        compiler.chmod(0o755)
        (package := folder / f"neuronx_cc-{COMPILER_VERSION}.dist-info").mkdir()
        (package / "METADATA").write_text(f"Name: neuronx-cc\nVersion: {COMPILER_VERSION}\n")
        self.path = f"{folder}{os.pathsep}{os.environ['PATH']}"

    def environment(self, root):
        """For a command on an inf2.24xlarge with two chips, whose files go under `root`."""
        usage = "sys/devices/virtual/neuron_device/neuron0/neuron_core1/stats/memory_usage/device_mem/total"
        files = {
            "dev/neuron0": "",
            "dev/neuron1": "",
            "sys/devices/virtual/dmi/id/product_name": "inf2.24xlarge",
            "sys/module/neuron/version": "2.30.2.0",
            f"opt/aws/neuron/lib/libnrt.so.{RUNTIME_VERSION}": "",
            "opt/aws/neuron/lib/libnccom.so": "",
            usage: f"{3 << 30}\n",
        }
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return {
            "PATH": self.path,
            "PYTHONPATH": self.folder,
            "LD_LIBRARY_PATH": os.pathsep.join(
                filter(None, [str(self.folder), os.getenv("LD_LIBRARY_PATH")])
            ),
            "NEURON_SHARD_HOST_ROOT": root,
            "NEURON_SHARD_CACHE": root / "cache",
        }
