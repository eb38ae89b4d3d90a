"""The `neuron-shard` command: settings, child processes and clients of the shard."""
