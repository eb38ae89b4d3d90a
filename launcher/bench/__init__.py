"""`neuron-shard bench`: latency and throughput of a server, and the host's cost over a simulated device."""
