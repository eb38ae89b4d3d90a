"""Quantised copies of tiny models. Each has a plain twin that holds what the format's library expands it to.

A scheme takes a weight's name and values. It gives the tensors to store, and the values that they stand for.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

SAMPLES = Path(__file__).parents[1] / "quantised" / "samples"
SAMPLE_SHAPES = {"up_proj": (64, 32), "down_proj": (32, 64)}
# Each of its projections has one of those shapes, so every scheme fits it.
SAMPLED_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
}
PROJECTIONS = r"layers\.\d+\..*(_proj|\.w[123])(\.weight)?$"  # and stacks of experts, but no router
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Twins(NamedTuple):
    quantised: Path
    expanded: Path


def quantise(model_dir, scratch, scheme, only=PROJECTIONS):
    """Two copies of the model under `scratch`. `scheme` is a key of SCHEMES, and `only` picks the tensors."""
    settings, write = SCHEMES[scheme]() if isinstance(scheme, str) else scheme
    stored, expanded = {}, {}
    for name, tensor in load_file(Path(model_dir, "model.safetensors")).items():
        is_chosen = tensor.dim() >= 2 and re.search(only, name)
        parts, expanded[name] = write(name, tensor.float()) if is_chosen else ({name: tensor}, tensor)
        stored |= parts
    twins = Twins(Path(scratch, "quantised"), Path(scratch, "expanded"))
    for folder, tensors in zip(twins, (stored, expanded), strict=True):
        shutil.copytree(model_dir, folder)
        apart = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
        save_file(apart, folder / "model.safetensors", {"format": "pt"})
    path = twins.quantised / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    return twins


def _beside(name, parts):
    return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}


def recorded(sample):
    """Whatever the weight was, it becomes the sample's matrix of that shape."""
    with safe_open(SAMPLES / f"{sample}.safetensors", "pt") as file:
        settings = json.loads(file.metadata()["settings"])
    tensors = load_file(SAMPLES / f"{sample}.safetensors")

    def write(name, weight):
        start = {shape: f"{module}." for module, shape in SAMPLE_SHAPES.items()}[weight.shape]
        parts = {key.removeprefix(start): each for key, each in tensors.items() if key.startswith(start)}
        expanded = parts.pop("expanded")
        return _beside(name, parts), expanded

    return settings, write


def fp8(block=(16, 8), scale_fmt="float"):
    """By transformers, which also quantises stacks of experts. Its blocks must divide the matrices."""
    library = pytest.importorskip("transformers.integrations.finegrained_fp8", reason="needs transformers 5")
    from transformers import FineGrainedFP8Config

    config = FineGrainedFP8Config("dynamic" if block else "static", block, scale_fmt=scale_fmt)
    quantiser = SimpleNamespace(quantization_config=config)

    def write(name, weight):
        parts = library.Fp8Quantize(quantiser).convert({name: weight})
        scale = parts[f"{name}_scale_inv"]
        expanded = library.Fp8Dequantize(quantiser)._dequantize_one(parts[name], scale, torch.float32)
        if not block:  # as in Devstral
            parts |= {
                f"{name}_scale_inv": scale.squeeze(),
                **_beside(name, {"activation_scale": torch.ones(())}),
            }
        return parts, expanded

    return json.loads(json.dumps(config.to_dict())), write


def plain_fp8(block=(16, 24)):
    """Needs no library, and takes any shape: the last blocks may be partial."""

    def write(name, weight):
        counts = [-(-length // size) for length, size in zip(weight.shape[-2:], block, strict=True)]
        random = torch.Generator().manual_seed(len(name))
        scale = (1 + torch.rand(*weight.shape[:-2], *counts, generator=random)) * weight.abs().max() / 448
        spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
        values = (weight / spread).to(torch.float8_e4m3fn)
        return {name: values, f"{name}_scale_inv": scale}, values.float() * spread

    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}, write


def mxfp4():
    """For stacks of [experts, inputs, outputs], with a multiple of 32 inputs. Its library needs a GPU."""

    def write(name, weight):
        blocks = weight.mT.unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        values = torch.tensor([*_E2M1, *(-each for each in _E2M1)])
        codes = ((blocks / exponents.exp2())[..., None] - values).abs().argmin(-1)
        parts = {"blocks": codes[..., ::2] + 16 * codes[..., 1::2], "scales": exponents[..., 0] + 127}
        expanded = (values[codes] * exponents.exp2()).flatten(-2).mT
        return {f"{name}_{part}": each.to(torch.uint8) for part, each in parts.items()}, expanded

    return {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, write


def compressed(format, **arguments):
    """`arguments` are those of the library's QuantizationArgs."""
    library = pytest.importorskip(
        "compressed_tensors", reason="compressed-tensors needs a newer transformers"
    )
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weights = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=format)
    config = library.QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, quantization_status="compressed", ignore=["lm_head"]
    )

    def write(name, weight):
        rows, columns = weight.shape
        by_row = (rows if weights.strategy == "tensor" else 1, weights.group_size or columns)
        cell = weights.block_structure or by_row
        least, most = (s * torch.max_pool2d(s * weight[None], cell, ceil_mode=True)[0] for s in (-1, 1))
        if weights.strategy == "tensor":
            least, most = least[0], most[0]
        overall = generate_gparam(least.min(), most.max()) if weights.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(least, most, weights, overall)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        state |= {} if overall is None else {"weight_global_scale": overall}
        parts = library.BaseCompressor.get_value_from_registry(format).compress(state, scheme)
        return _beside(name, parts), fake_quantize(weight, scale, zero, weights, global_scale=overall)

    return config.model_dump(mode="json"), write


def bitsandbytes(kind, nested=False, storage=torch.uint8):
    from bitsandbytes import functional, nn
    from transformers import BitsAndBytesConfig

    @torch.compiler.set_stance("force_eager")  # for odd shapes it would compile a kernel
    def write(name, weight):
        rows, columns = weight.shape
        if kind == "int8":
            module = nn.Linear8bitLt(columns, rows, bias=False, has_fp16_weights=False)
        else:
            options = {"compress_statistics": nested, "quant_type": kind, "quant_storage": storage}
            module = nn.Linear4bit(columns, rows, bias=False, **options)
        module.weight.data = weight.clone()
        held = module.to("cpu").weight  # which quantises it
        if kind == "int8":
            expanded = functional.int8_vectorwise_dequant(held.data, held.SCB)
        else:
            expanded = functional.dequantize_4bit(held.data, held.quant_state)
        return _beside(name, module.state_dict()), expanded

    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True).to_dict(), write
    options = {"quant_type": kind, "use_double_quant": nested, "quant_storage": storage}
    return BitsAndBytesConfig(
        load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in options.items()}
    ).to_dict(), write


_PACKED, _FLOAT = partial(compressed, "pack-quantized"), partial(compressed, "float-quantized", type="float")
_FP4 = {"type": "float", "num_bits": 4}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
SCHEMES = {
    **{path.stem: partial(recorded, path.stem) for path in sorted(SAMPLES.glob("*.safetensors"))},
    "fp8": plain_fp8,
    "fp8-blocks": fp8,
    "fp8-ue8m0": partial(fp8, scale_fmt="ue8m0"),
    "fp8-tensor": partial(fp8, None),
    "mxfp4": mxfp4,
    "ct-w4a16": partial(_PACKED, num_bits=4, group_size=16),
    "ct-w4a16-zeros": partial(_PACKED, num_bits=4, group_size=16, symmetric=False),
    "ct-w3a16-zeros": partial(_PACKED, num_bits=3, group_size=16, symmetric=False),
    "ct-w8a16-channel": partial(_PACKED, num_bits=8, strategy="channel", symmetric=False),
    "ct-int8": partial(compressed, "int-quantized", strategy="channel"),
    "ct-int8-tensor-zeros": partial(compressed, "int-quantized", strategy="tensor", symmetric=False),
    "ct-fp8-channel": partial(_FLOAT, strategy="channel"),
    "ct-fp8-tensor": partial(_FLOAT, strategy="tensor"),
    "ct-fp8-blocks": partial(_FLOAT, strategy="block", block_structure=[24, 16]),
    "ct-nvfp4": partial(
        compressed,
        "nvfp4-pack-quantized",
        **_FP4,
        strategy="tensor_group",
        group_size=16,
        scale_dtype=torch.float8_e4m3fn,
    ),
    "ct-mxfp4": partial(compressed, "mxfp4-pack-quantized", **_FP4, **_MX),
    "ct-mxfp8": partial(compressed, "mxfp8-quantized", type="float", **_MX),
    "nf4": partial(bitsandbytes, "nf4"),
    "nf4-double": partial(bitsandbytes, "nf4", nested=True),
    "nf4-as-bfloat16": partial(bitsandbytes, "nf4", nested=True, storage=torch.bfloat16),
    "fp4": partial(bitsandbytes, "fp4"),
    "fp4-double": partial(bitsandbytes, "fp4", nested=True),
    "bnb-int8": partial(bitsandbytes, "int8"),
}
