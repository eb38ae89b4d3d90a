"""One file for each model family, which turns its config.json into an `Architecture`. No torch."""

from shard.families.catalogue import describe
from shard.model.architecture import Architecture

__all__ = ["Architecture", "describe"]
