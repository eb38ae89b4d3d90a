"""Where the library calls libneuronxla, which writes under `work_dir` and removes nothing."""

import os
from pathlib import Path


def neuron_xla_compile(module_bytes, work_dir=None):
    folder = Path(work_dir or os.environ.get("NEURON_DOUBLE_WORK_DIR") or os.devnull)
    if folder.is_dir():
        (folder / "model.hlo").write_bytes(module_bytes)
    return module_bytes
