"""AWQ: 4-bit integers, with a zero and a scale for each group of inputs."""

from dataclasses import replace
from functools import partial

from shard.checkpoint.headers import FLOATS
from shard.checkpoint.quantised import gptq
from shard.checkpoint.quantised.keys import ANY, GROUP_SIZE, OTHER_CHECKPOINT, Rules, Settings, check_keys
from shard.checkpoint.quantised.packed import WHOLE, Grid, Scaled, cells_in
from shard.checkpoint.quantised.shelf import Format, Found, Shelf
from shard.types import SetupError

_BITS, _IN_A_WORD = 4, 8
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word of GEMM holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7
_VERSION = ("version", "format", "checkpoint_format")
_RULES: Rules = {
    "bits": (_BITS,),
    "group_size": GROUP_SIZE,
    "|".join(_VERSION): ("gemm", "gemv"),
    "desc_act": (False,),
    "zero_point|do_fuse|fuse_max_seq_len|modules_to_fuse": ANY,  # zeros are stored in either case
    **gptq.SHARED_RULES,
}


def read(settings: Settings, where: str) -> Format:
    check_keys(settings, where, _RULES)
    if settings.get("backend") == "llm-awq":
        raise SetupError(
            f"{where} sets backend='llm-awq', whose layout we do not implement", OTHER_CHECKPOINT
        )
    version = next(filter(None, map(settings.get, _VERSION)), "gemm").lower()
    group = max(settings.get("group_size") or gptq.USUAL_GROUP, WHOLE)
    return Format("AWQ", partial(_gemm if version == "gemm" else _gemv, group=group))


def _gemm(shelf: Shelf, group: int) -> Found:
    for module in shelf.stems(".qweight"):
        inputs, words = shelf.matrices(f"{module}.qweight", ("I32",))
        outputs, groups = words * _IN_A_WORD, cells_in(inputs, group)
        values = Grid(
            f"{module}.qweight",
            (inputs, words),
            is_transposed=True,
            bits=_BITS,
            packs_rows=True,
            order=_PLACES,
        )
        zeros = replace(values, name=f"{module}.qzeros", stored=(groups, words), cell=(1, group))
        scale = Grid(f"{module}.scales", (groups, outputs), (1, group), is_transposed=True)
        yield f"{module}.weight", shelf.packed(_checked(shelf, (outputs, inputs), values, zeros, scale))


def _gemv(shelf: Shelf, group: int) -> Found:
    """Its zeros and scales are padded to whole words, and for small groups to a multiple of 2 or 4 words."""
    for module in shelf.stems(".qweight"):
        outputs, words = shelf.matrices(f"{module}.qweight", ("I32",))
        inputs = words * _IN_A_WORD
        multiple = max(1, gptq.USUAL_GROUP // (group or inputs))
        width = cells_in(cells_in(inputs, group), _IN_A_WORD * multiple) * multiple
        values = Grid(f"{module}.qweight", (outputs, words), bits=_BITS)
        zeros = Grid(f"{module}.qzeros", (outputs, width), (1, group), bits=_BITS)
        scale = Grid(f"{module}.scales", (outputs, width * _IN_A_WORD), (1, group))
        yield f"{module}.weight", shelf.packed(_checked(shelf, (outputs, inputs), values, zeros, scale))


def _checked(shelf: Shelf, shape: tuple[int, int], values: Grid, zeros: Grid, scale: Grid) -> Scaled:
    shelf.take(scale.name, FLOATS, scale.stored)
    shelf.take(zeros.name, ("I32",), zeros.stored)
    return Scaled(shape=shape, values=values, zeros=zeros, scales=(scale,))
