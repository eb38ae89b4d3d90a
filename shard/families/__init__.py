"""The model families that our own decoders run, as plain data. Nothing here needs torch or transformers.

`describe` turns a config.json into an `Architecture`, and `TensorMap` finds its weights in a checkpoint.
"""

from shard.families.architecture import Architecture, Layer, Rope
from shard.families.catalogue import FAMILIES, describe, outline
from shard.families.multimodal import text_config
from shard.families.tensors import Piece, TensorMap, parameter_count

__all__ = [
    "FAMILIES",
    "Architecture",
    "Layer",
    "Piece",
    "Rope",
    "TensorMap",
    "describe",
    "outline",
    "parameter_count",
    "text_config",
]
