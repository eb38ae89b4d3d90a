"""bitsandbytes: NF4 and FP4, whose scales may be quantised in turn, and LLM.int8()."""

import json
import math
from typing import Any

from shard.checkpoint.headers import FLOATS, ITEM_BYTES
from shard.checkpoint.quantised.keys import ANY, Rules, Settings, check_keys
from shard.checkpoint.quantised.packed import PER_ROW, Coded, Grid, Scaled, cells_in
from shard.checkpoint.quantised.shelf import Format, Found, Shelf
from shard.families.value_types import COUNT, NUMBER

_TYPES = ("nf4", "fp4")
_RULES: Rules = {
    "bnb_4bit_quant_type": _TYPES,
    "_?load_in_[48]bit|bnb_4bit_(compute_dtype|quant_storage|use_double_quant)|llm_int8_.*": ANY,
}
_INT8_MAX = 127


def read(settings: Settings, where: str) -> Format:
    check_keys(settings, where, _RULES)
    kind = "int8" if settings.get("load_in_8bit") else (settings.get("bnb_4bit_quant_type") or "fp4").upper()
    return Format(f"bitsandbytes {kind}", _find)


def _find(shelf: Shelf) -> Found:
    for name in shelf.stems(".absmax"):
        yield name, shelf.packed(_coded(shelf, name))
    for module in shelf.stems(".weight", ("I8",)):
        name, layout = f"{module}.weight", f"{module}.weight_format"
        rows, columns = shape = shelf.matrices(name, ("I8",))
        if layout in shelf.tensors:
            shelf.take(layout, ("U8",), ())
            if any(shelf.content(layout)):
                raise shelf.fault(layout, "says that the weight is in a GPU's tiles, and not in rows")
        scale = shelf.grid(f"{module}.SCB", shape, [PER_ROW])
        form = Scaled(shape=shape, values=Grid(name, (rows, columns)), scales=(scale,), factor=1 / _INT8_MAX)
        yield name, shelf.packed(form)


def _coded(shelf: Shelf, name: str) -> Coded:
    state = _state(shelf, name)
    shape, block = tuple(state["shape"]), state["blocksize"]
    count = math.prod(shape)
    # For FSDP the bytes pose as floats.
    stored = math.prod(shelf.take(name, ("U8", *FLOATS))) * ITEM_BYTES[shelf.tensors[name].dtype]
    if stored != cells_in(count, 2):
        raise shelf.fault(name, f"has {stored} bytes, which are not the {list(shape)} of its quant_state")
    blocks, is_nested = cells_in(count, block), "nested_blocksize" in state
    shelf.take(f"{name}.quant_map", FLOATS, (16,))
    shelf.take(f"{name}.absmax", ("U8",) if is_nested else FLOATS, (blocks,))
    scales: str | Coded = f"{name}.absmax"
    if is_nested:
        shelf.take(f"{name}.nested_quant_map", FLOATS, (256,))
        shelf.take(f"{name}.nested_absmax", FLOATS, (cells_in(blocks, state["nested_blocksize"]),))
        scales = Coded(
            indices=f"{name}.absmax",
            bits=8,
            table=f"{name}.nested_quant_map",
            block=state["nested_blocksize"],
            scales=f"{name}.nested_absmax",
            offset=state["nested_offset"],
            shape=(blocks,),
        )
    return Coded(indices=name, bits=4, table=f"{name}.quant_map", block=block, scales=scales, shape=shape)


def _state(shelf: Shelf, weight: str) -> dict[str, Any]:
    """The rest of what describes a weight, as JSON in a tensor of bytes."""
    names = [f"{weight}.quant_state.bitsandbytes__{kind}" for kind in _TYPES]
    name = next(filter(shelf.tensors.__contains__, names), names[0])
    shelf.take(name, ("U8",))
    content = shelf.content(name)
    try:
        state = json.loads(content)
        rows, columns = state["shape"]
        counts = [rows, columns, state["blocksize"], state.get("nested_blocksize", 1)]
        offset = state["nested_offset"] if "nested_blocksize" in state else 0
        if all(map(COUNT.accepts, counts)) and NUMBER.accepts(offset):
            return state
    except (ValueError, TypeError, KeyError):
        pass
    raise shelf.fault(name, f"does not describe a matrix: it holds {content[:200]!r}")
