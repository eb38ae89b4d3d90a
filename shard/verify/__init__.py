"""`neuron-shard verify`: runs every graph of a Neuron engine, and compares its logits with a reference."""
