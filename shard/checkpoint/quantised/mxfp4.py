"""gpt-oss's experts: 4-bit floats, with a power of two for each 32."""

from shard.checkpoint.quantised.keys import Settings, check_keys
from shard.checkpoint.quantised.packed import Grid, Scaled
from shard.checkpoint.quantised.shelf import EXPONENTS, Format, Found, Shelf

_BLOCK = 32


def read(settings: Settings, where: str) -> Format:
    check_keys(settings, where, {})
    return Format("MXFP4", _find)


def _find(shelf: Shelf) -> Found:
    """They are stored as [experts, outputs, inputs], and the model has [experts, inputs, outputs]."""
    for name in shelf.stems("_blocks"):
        packed = f"{name}_blocks"
        experts, rows, blocks, _ = shelf.matrices(packed, ("U8",), axes=(4,))
        shelf.take(packed, ("U8",), (experts, rows, blocks, _BLOCK // 2))
        shape = (experts, rows, blocks * _BLOCK)
        values = Grid(packed, (rows, shape[-1] // 2), code="e2m1")
        scale = shelf.grid(f"{name}_scales", shape, [(1, _BLOCK)], EXPONENTS)
        yield name, shelf.packed(Scaled(shape=shape, values=values, scales=(scale,)), is_turned=True)
