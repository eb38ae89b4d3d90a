"""NVIDIA's ModelOpt: NVFP4, which is 4-bit floats with an 8-bit scale for each 16, and FP8."""

from shard.checkpoint.quantised import fp8
from shard.checkpoint.quantised.keys import ANY, SECTIONS, Rules, Settings, check_keys
from shard.checkpoint.quantised.packed import PER_ROW, PER_TENSOR, Grid, Scaled
from shard.checkpoint.quantised.shelf import Format, Found, Shelf

_BLOCK = 16
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_OF_A_LAYER: Rules = {"quant_algo": _ALGORITHMS, "group_size": (_BLOCK,)}
_RULES: Rules = {
    **_OF_A_LAYER,
    "quant_algo": (*_ALGORITHMS, "MIXED_PRECISION"),
    "quantized_layers": SECTIONS,
    "config_groups|producer|quant_library|kv_cache_.*": ANY,  # the groups repeat what the algorithm says
}


def read(settings: Settings, where: str) -> Format:
    check_keys(settings, where, _RULES, required=("quant_algo",))
    for module, layer in (settings.get("quantized_layers") or {}).items():
        check_keys(layer, f"{module} in {where}", _OF_A_LAYER)
    return Format(f"ModelOpt's {settings['quant_algo']}", _find)


def _find(shelf: Shelf) -> Found:
    yield from fp8.find(shelf, [PER_TENSOR, PER_ROW])
    for module in shelf.stems(".weight", ("U8",)):
        name = f"{module}.weight"
        rows, pairs = shelf.matrices(name, ("U8",))
        shape = (rows, 2 * pairs)
        scales = (
            shelf.grid(f"{name}_scale", shape, [(1, _BLOCK)], ("F8_E4M3",)),
            shelf.grid(f"{name}_scale_2", shape, [PER_TENSOR]),
        )
        values = Grid(name, (rows, pairs), code="e2m1")
        yield name, shelf.packed(Scaled(shape=shape, values=values, scales=scales))
