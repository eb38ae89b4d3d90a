"""The native engine: our own graphs, compiled by neuronx-cc and run through torch-neuronx or libnrt."""
