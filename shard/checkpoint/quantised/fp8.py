"""8-bit floats with a scale for each block, row or tensor, as Qwen, Mistral and Meta publish them."""

from collections.abc import Collection
from functools import partial

from shard.checkpoint.headers import FLOATS
from shard.checkpoint.quantised.keys import ANY, BLOCK, Rules, Settings, check_keys
from shard.checkpoint.quantised.packed import PER_ROW, PER_TENSOR, Cell, Grid, Scaled
from shard.checkpoint.quantised.shelf import EXPONENTS, FP8, Format, Found, Shelf

_RULES: Rules = {
    "weight_block_size": BLOCK,
    "fmt": ("e4m3", "e5m2"),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8",),
    "activation_scheme|activation_scale_ub|kv_cache_scheme": ANY,
}
_USUAL_BLOCK = (128, 128)


def read(settings: Settings, where: str) -> Format:
    check_keys(settings, where, _RULES)
    block = settings.get("weight_block_size")
    cells = [(block[0], block[1])] if block else [PER_TENSOR, PER_ROW]
    if "weight_block_size" not in settings:
        cells.append(_USUAL_BLOCK)
    return Format("FP8", partial(find, cells=cells))


def find(shelf: Shelf, cells: Collection[Cell]) -> Found:
    """A stack of experts has no `.weight` in its name. Both spellings of a scale multiply."""
    for name in shelf.stems("", FP8):
        if name.endswith(("_scale", "_zero_point")):
            continue
        shape = shelf.matrices(name, FP8, axes=(2, 3))
        spelt = f"{name}_scale" if f"{name}_scale" in shelf.tensors else f"{name}_scale_inv"
        scale = shelf.grid(spelt, shape, cells, (*FLOATS, *EXPONENTS))
        yield (
            name,
            shelf.packed(Scaled(shape=shape, values=Grid(name, (shape[-2], shape[-1])), scales=(scale,))),
        )
