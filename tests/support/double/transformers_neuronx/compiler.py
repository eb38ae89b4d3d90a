"""Where the library calls libneuronxla, which writes under `work_dir` and removes nothing."""

from pathlib import Path


def neuron_xla_compile(module_bytes, work_dir=None):
    assert work_dir, "the real one would litter /tmp/$USER"
    Path(work_dir, "model.hlo").write_bytes(module_bytes)
    return module_bytes
