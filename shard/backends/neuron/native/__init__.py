"""The native engine: our own graphs, compiled and run through torch-neuronx and libneuronxla alone."""
