"""A gRPC shard that speaks Text Generation Inference's protocol."""

__version__ = "0.2.0"
