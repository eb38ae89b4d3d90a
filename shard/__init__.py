"""A gRPC shard that speaks Text Generation Inference's protocol."""

from shard import moved

__version__ = "0.1.0"

moved.install()
