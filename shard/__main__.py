"""`python -m shard CONFIG_JSON`: how the launcher starts a shard."""

import sys

from shard.config import ShardConfig
from shard.main import main

if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].startswith("{"):
        sys.exit("This is the launcher's child process. Run `neuron-shard serve --router none` instead.")
    main(ShardConfig.from_json(sys.argv[1]))
