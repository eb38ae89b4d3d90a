"""The SDK's failures are explained in shard.backends.neuron.failures, for both engines."""
