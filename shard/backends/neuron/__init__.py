"""The back end on transformers-neuronx. Only `library` and `compiling` touch the library's own objects."""

from shard.backends.neuron.compiling import compile_graphs, missing_neffs
from shard.backends.neuron.loading import load_neuron

__all__ = ["compile_graphs", "load_neuron", "missing_neffs"]
