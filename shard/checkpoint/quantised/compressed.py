"""compressed-tensors, which llm-compressor writes: integers and floats, packed or not, with any cell."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shard.checkpoint.headers import FLOATS
from shard.checkpoint.quantised.keys import (
    ANY,
    BLOCK,
    GROUP_SIZE,
    OTHER_CHECKPOINT,
    SECTIONS,
    Rules,
    Settings,
    check_keys,
)
from shard.checkpoint.quantised.packed import PER_ROW, PER_TENSOR, WHOLE, Cell, Grid, Scaled, words_for
from shard.checkpoint.quantised.shelf import EXPONENTS, FP8, Format, Found, Shelf
from shard.families.value_types import OBJECT, SWITCH, Kind
from shard.model.weights import Shape
from shard.types import SetupError

_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)
_RULES: Rules = {
    "format": _FORMATS,
    "config_groups": SECTIONS,
    "sparsity_config|transform_config": OBJECT,
    "quantization_status|global_compression_ratio|version|kv_cache_scheme": ANY,
    "run_compressed|use_optimized_inference": ANY,
}
_OF_A_GROUP: Rules = {"format": _FORMATS, "weights": OBJECT, "targets|(input|output)_activations": ANY}
_OF_WEIGHTS: Rules = {
    "type": ("int", "float"),
    "num_bits": (2, 3, 4, 5, 6, 7, 8),
    "strategy": ("tensor", "channel", "group", "tensor_group", "block"),
    "group_size": GROUP_SIZE,
    "block_structure": BLOCK,
    "symmetric": SWITCH,
    "dynamic": (False,),
    "actorder|observer|observer_kwargs|scale_dtype|zp_dtype": ANY,
}
_OF_SPARSITY: Rules = {
    "format": ("dense",),  # whose zeros are stored as any other weight is
    "targets|global_sparsity|sparsity_structure|registry_requires_subclass": ANY,
}
_OF_A_TRANSFORM: Rules = {
    "apply": Kind(lambda v: isinstance(v, list) and all(isinstance(e, dict) for e in v), "a list of objects"),
    "type|head_dim|precision|randomize|requires_grad": ANY,
}
# A rotation there is in the stored weights already. Anywhere else, each forward would have to apply it.
_OF_ITS_PLACE: Rules = {"location": ("weight_input", "weight_output"), "targets|inverse": ANY}


class _Scheme(NamedTuple):
    is_float: bool
    bits: int
    cell: Cell
    has_zeros: bool
    has_divisor: bool
    is_reordered: bool


def read(settings: Settings, where: str) -> Format:
    check_keys(settings, where, _RULES)
    check_keys(settings.get("sparsity_config") or {}, f"sparsity_config in {where}", _OF_SPARSITY)
    _check_transforms(settings.get("transform_config") or {}, f"transform_config in {where}")
    schemes = []
    for name, group in (settings.get("config_groups") or {}).items():
        check_keys(group, f"{name} in {where}", _OF_A_GROUP)
        if not group.get("weights"):
            continue
        if (group.get("format") or settings.get("format")) == "dense":
            raise SetupError(
                f"{where} sets format='dense', so the weights of {name} are yet to be rounded",
                "save the model with save_compressed=True.",
            )
        schemes.append(_scheme(group["weights"], f"{name}.weights in {where}"))
    kinds = dict.fromkeys(f"{'FP' if each.is_float else 'INT'}{each.bits}" for each in schemes)
    return Format(f"compressed-tensors {' and '.join(kinds)}".strip(), partial(_find, schemes=schemes))


def _check_transforms(settings: Settings, where: str) -> None:
    check_keys(settings, where, {"config_groups": SECTIONS})
    for transform in (settings.get("config_groups") or {}).values():
        check_keys(transform, where, _OF_A_TRANSFORM)
        for place in transform.get("apply") or ():
            check_keys(place, where, _OF_ITS_PLACE, required=("location",))


def _scheme(weights: Settings, where: str) -> _Scheme:
    check_keys(weights, where, _OF_WEIGHTS)
    size, bits = weights.get("group_size"), weights.get("num_bits") or 8
    strategy = (weights.get("strategy") or ("group" if size else "tensor")).lower()
    cell = PER_TENSOR if strategy == "tensor" else PER_ROW
    if strategy == "block":
        check_keys(weights, where, _OF_WEIGHTS, required=("block_structure",))
        cell = tuple(weights["block_structure"])
    elif strategy.endswith("group"):
        check_keys(weights, where, _OF_WEIGHTS, required=("group_size",))
        cell = (1, max(weights["group_size"], WHOLE))
    is_float, has_zeros = (weights.get("type") or "").lower() == "float", weights.get("symmetric") is False
    if is_float and (bits not in (4, 8) or (has_zeros and bits == 4)):
        raise SetupError(
            f"{where} sets num_bits={bits} and symmetric={not has_zeros}, which we lack for floats",
            OTHER_CHECKPOINT,
        )
    is_reordered = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
    return _Scheme(is_float, bits, cell, has_zeros, strategy == "tensor_group", is_reordered)


def _find(shelf: Shelf, schemes: Sequence[_Scheme]) -> Found:
    for module in shelf.stems(".weight", ("I8", *FP8)):
        name = f"{module}.weight"
        shape = shelf.matrices(name, ("I8", *FP8))
        is_float = shelf.tensors[name].dtype != "I8"
        fitting = [each for each in schemes if each.is_float == is_float and (each.bits == 8 or not is_float)]
        yield name, shelf.packed(_scaled(shelf, name, shape, Grid(name, (shape[0], shape[1])), fitting))
    for module in shelf.stems(".weight_packed"):
        name, packed = f"{module}.weight", f"{module}.weight_packed"
        rows, width = shelf.matrices(packed, ("I32", "U8"))
        if shelf.tensors[packed].dtype == "U8":
            shape, values = (rows, 2 * width), Grid(packed, (rows, width), code="e2m1")
            fitting = [each for each in schemes if each.is_float and each.bits == 4]
        else:
            shape = _stated_shape(shelf, f"{name}_shape")
            widths: dict[Shape, int] = {
                (shape[0], words_for(shape[1], s.bits)): s.bits for s in schemes if not s.is_float
            }
            bits = widths.get(shelf.take(packed, ("I32",), *widths), 1)
            values = Grid(packed, (rows, width), bits=bits, offset=-(1 << (bits - 1)))
            fitting = [each for each in schemes if not each.is_float and each.bits == bits]
        yield name, shelf.packed(_scaled(shelf, name, shape, values, fitting))


def _stated_shape(shelf: Shelf, name: str) -> Shape:
    shelf.take(name, ("I64", "I32"), (2,))
    return struct.unpack("<2q" if shelf.tensors[name].dtype == "I64" else "<2i", shelf.content(name))


def _scaled(shelf: Shelf, name: str, shape: Shape, values: Grid, schemes: Sequence[_Scheme]) -> Scaled:
    """Of the schemes that give such values, the shape of the scales shows which the module has."""
    if not schemes:
        raise shelf.fault(values.name, "holds values of a kind that quantization_config does not list")
    dtypes = (*FLOATS, "F8_E4M3", *EXPONENTS) if schemes[0].is_float else FLOATS
    scale = shelf.grid(f"{name}_scale", shape, [each.cell for each in schemes], dtypes)
    schemes = [each for each in schemes if each.cell == scale.cell]
    zeros = divisor = None
    if f"{name}_zero_point" in shelf.tensors or all(each.has_zeros for each in schemes):
        zeros = _zeros(shelf, f"{name}_zero_point", shape, values, scale)
    if f"{name}_global_scale" in shelf.tensors or all(each.has_divisor for each in schemes):
        divisor = shelf.grid(f"{name}_global_scale", shape, [PER_TENSOR])
    if all(each.is_reordered for each in schemes):
        shelf.take(f"{name}_g_idx", ("I32", "I64"))
    groups = shelf.groups(f"{name}_g_idx", shape[1])
    return Scaled(shape=shape, values=values, scales=(scale,), zeros=zeros, divisor=divisor, groups=groups)


def _zeros(shelf: Shelf, name: str, shape: Shape, values: Grid, scale: Grid) -> Grid:
    """Early releases did not pack them."""
    if not values.bits or name not in shelf.tensors or shelf.tensors[name].dtype != "I32":
        return shelf.grid(name, shape, [scale.cell], ("I8", *FP8, *FLOATS))
    stored = words_for(scale.stored[0], values.bits), scale.stored[1]
    shelf.take(name, ("I32",), stored)
    return replace(values, name=name, stored=stored, cell=scale.cell, packs_rows=True)
