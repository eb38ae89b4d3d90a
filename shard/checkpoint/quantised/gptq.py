"""GPTQ: integers of 2 to 8 bits, with a zero and a scale for each group of inputs, in any order."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from shard.checkpoint.headers import FLOATS
from shard.checkpoint.quantised.keys import ANY, GROUP_SIZE, SECTIONS, Rules, Settings, check_keys
from shard.checkpoint.quantised.packed import WHOLE, WORD_BITS, Grid, Scaled, cells_in, words_for
from shard.checkpoint.quantised.shelf import Format, Found, Shelf
from shard.families.value_types import OBJECT, SWITCH

USUAL_GROUP = 128
# What transformers, GPTQModel and AutoRound write beside AWQ's settings too.
SHARED_RULES: Rules = {
    "pack_dtype": ("int32",),
    "meta": OBJECT,
    "method|sym|lm_head|backend|(use|disable)_exllama|exllama_config|use_cuda_fp16|max_input_length": ANY,
    "damp_.*|static_groups|true_sequential|act_group_aware|hyb_act|mse|dataset|tokenizer|batch_size": ANY,
    "model_(name_or_path|file_base_name|seqlen)|pad_token_id|cache_block_outputs|block_name_to_quantize": ANY,
    "module_name_preceding_first_block|modules_in_block_to_quantize|to_quant_block_names": ANY,
    "autoround_version|provider|iters|lr|minmax_lr|n_?samples|seqlen|amp|scale_dtype|low_gpu_mem_usage": ANY,
    "enable_(minmax_tuning|quanted_input|norm_bias_tuning)|gradient_accumulate_steps|train_bs": ANY,
    "data_type": ("int",),
}
_OF_A_MODULE: Rules = {"bits": (2, 3, 4, 8), "group_size": GROUP_SIZE, "desc_act": SWITCH, **SHARED_RULES}
_RULES: Rules = {**_OF_A_MODULE, "(checkpoint_)?format": ("gptq", "gptq_v2"), "dynamic": SECTIONS}


class _Scheme(NamedTuple):
    bits: int
    group: int
    is_reordered: bool


def read(settings: Settings, where: str) -> Format:
    check_keys(settings, where, _RULES, required=("bits",))
    schemes = [_scheme(settings)]
    for pattern, changes in (settings.get("dynamic") or {}).items():
        check_keys(changes, f"{pattern} in {where}", _OF_A_MODULE)
        schemes.append(_scheme({**settings, **{k: v for k, v in changes.items() if v is not None}}))
    lowered: Literal["", "singly", "by word"] = "singly"
    if (settings.get("checkpoint_format") or settings.get("format") or "").lower() == "gptq_v2":
        lowered = ""
    elif "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")):
        lowered = "by word"
    return Format(f"{settings['bits']}-bit GPTQ", partial(_find, schemes=schemes, lowered=lowered))


def _scheme(settings: Settings) -> _Scheme:
    group = max(settings.get("group_size") or USUAL_GROUP, WHOLE)
    return _Scheme(settings["bits"], group, bool(settings.get("desc_act")) and group != WHOLE)


def _find(shelf: Shelf, schemes: Sequence[_Scheme], lowered: Literal["", "singly", "by word"]) -> Found:
    for module in shelf.stems(".qweight"):
        words, outputs = shelf.matrices(f"{module}.qweight", ("I32",))
        # The shape of its zeros shows which scheme a module has.
        fitting: dict[tuple[int, ...], _Scheme] = {}
        for each in schemes:
            groups = cells_in(words * WORD_BITS // each.bits, each.group)
            fitting.setdefault((groups, words_for(outputs, each.bits)), each)
        groups, zero_words = shelf.take(f"{module}.qzeros", ("I32",), *fitting)
        bits, group, is_reordered = fitting[groups, zero_words]
        inputs = words * WORD_BITS // bits
        shelf.take(f"{module}.scales", FLOATS, (groups, outputs))
        if is_reordered:
            shelf.take(f"{module}.g_idx", ("I32", "I64"))
        zeros = Grid(
            f"{module}.qzeros",
            (groups, zero_words),
            (1, group),
            is_transposed=True,
            bits=bits,
            packs_rows=True,
            lowered="singly" if lowered and WORD_BITS % bits else lowered,
        )
        form = Scaled(
            shape=(outputs, inputs),
            values=Grid(f"{module}.qweight", (words, outputs), is_transposed=True, bits=bits),
            zeros=zeros,
            scales=(Grid(f"{module}.scales", (groups, outputs), (1, group), is_transposed=True),),
            groups=shelf.groups(f"{module}.g_idx", inputs),
        )
        yield f"{module}.weight", shelf.packed(form)
