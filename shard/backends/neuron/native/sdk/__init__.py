"""All that the native engine asks of the Neuron SDK: `hlo` writes a graph, and `opening` gives a compiler
and a runtime for it, which are AWS's or the emulator's.
"""
