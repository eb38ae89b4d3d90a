"""The Neuron engine on transformers-neuronx's stock graphs."""
