"""The `neuron-shard` command: settings, child processes and clients of the shard."""

import shard  # noqa: F401  (it keeps the old names of both packages importable)
