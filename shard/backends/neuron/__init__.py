"""The two engines for Neuron devices: transformers-neuronx's stock graphs, and our own."""
