"""Records two matrices in each format whose library cannot share an environment with ours.

    python -m tests.quantised.record

It needs gptqmodel, autoawq and nvidia-modelopt, in an environment of their own: peft imports the first two if
it finds them. A sample has the tensors that the library wrote, what it makes of them, and its settings.
"""

import json
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.support.quantised import SAMPLE_SHAPES, SAMPLED_LLAMA, SAMPLES


def _linear(shape):
    linear = torch.nn.Linear(shape[1], shape[0], bias=False).requires_grad_(False)
    linear.weight.normal_(std=0.2)
    return linear


def gptq(bits, group_size, format="gptq", desc_act=False):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(bits=bits, group_size=group_size, format=format, desc_act=desc_act, sym=False)
    config.meta_set_versionable("quantizer", [f"gptqmodel:{version('gptqmodel')}"])
    tensors = {}
    for name, (rows, columns) in SAMPLE_SHAPES.items():
        size = columns if group_size == -1 else group_size
        groups = (torch.randperm(columns) if desc_act else torch.arange(columns)).int() // size
        # Any zero can occur, and so 0, which the first format cannot store as it does the others.
        zeros = torch.randint(2**bits, (rows, columns // size)).float()
        scales = ((1 + torch.rand_like(zeros)) * 0.35 / 2**bits).half().float()
        linear = _linear((rows, columns))
        linear.weight.copy_((torch.randint(2**bits, (rows, columns)) - zeros[:, groups]) * scales[:, groups])
        module = TorchLinear(bits, group_size, False, desc_act, columns, rows)
        module.pack_original(linear, scales, zeros, groups)
        stored_scales, module.scales = module.scales, module.scales.float()
        module.post_init()
        tensors[f"{name}.expanded"] = module.dequantize_weight().T.float()
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(module, config)
        parts = {part: getattr(module, part) for part in ("qweight", "qzeros", "g_idx")}
        tensors |= {f"{name}.{part}": each for part, each in (parts | {"scales": stored_scales}).items()}
    settings = config.to_dict()
    return "gptqmodel", settings | {"meta": {"quantizer": settings["meta"]["quantizer"]}}, tensors


def awq(layout, group_size):
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM, WQLinear_GEMV
    from awq.quantize.quantizer import AwqQuantizer

    quantiser, tensors = SimpleNamespace(group_size=group_size, zero_point=True, w_bit=4), {}
    for name, shape in SAMPLE_SHAPES.items():
        linear = _linear(shape).half()
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantiser, linear.weight)
        linear.weight.copy_(rounded)
        spread = scales.float().repeat_interleave(group_size, 1)  # to undo the rounding to float16
        tensors[f"{name}.expanded"] = (rounded / spread).round() * spread
        if layout == "gemm":
            module = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
        else:
            module = WQLinear_GEMV.from_linear(linear, 4, group_size, scales=scales, zeros=zeros)
        tensors |= {f"{name}.{part}": each for part, each in module.state_dict().items()}
    return "autoawq", AwqConfig(q_group_size=group_size, version=layout).to_transformers_dict(), tensors


def modelopt(recipe):
    if not hasattr(torch.jit, "script"):  # which ModelOpt still names
        torch.jit.script = lambda function: function
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SAMPLED_LLAMA, vocab_size=64, initializer_range=0.2)
    config.architectures = ["LlamaForCausalLM"]
    model = LlamaForCausalLM(config).bfloat16()
    quantization.quantize(model, getattr(quantization, recipe), lambda each: each(torch.arange(32)[None]))
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        stored = load_file(f"{folder}/model.safetensors")
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    tensors = {}
    for name, shape in SAMPLE_SHAPES.items():
        start = f"model.layers.0.mlp.{name}."
        parts = {
            key.removeprefix(start): each.clone() for key, each in stored.items() if key.startswith(start)
        }
        scales = {"scale": parts["weight_scale"]}
        if is_nvfp4 := "weight_scale_2" in parts:
            scales |= {"double_scale": parts["weight_scale_2"], "block_sizes": {-1: 16}}
        held = (NVFP4QTensor if is_nvfp4 else FP8QTensor)(torch.Size(shape), torch.float32, parts["weight"])
        parts["expanded"] = held.dequantize(torch.float32, **scales)
        tensors |= {f"{name}.{part}": each for part, each in parts.items()}
    return "nvidia-modelopt", settings, tensors


RECIPES = {
    "gptq": partial(gptq, 4, 16),
    "gptq-act-order": partial(gptq, 4, 16, desc_act=True),
    "gptq-v2": partial(gptq, 4, 16, format="gptq_v2"),
    "gptq-2-bit": partial(gptq, 2, 32),
    "gptq-3-bit": partial(gptq, 3, 16),
    "gptq-8-bit": partial(gptq, 8, -1),
    "awq": partial(awq, "gemm", 16),
    "awq-gemv": partial(awq, "gemv", 32),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
}

if __name__ == "__main__":
    for sample, recipe in RECIPES.items():
        torch.manual_seed(0)
        library, settings, tensors = recipe()
        notes = {"library": f"{library} {version(library)}", "settings": json.dumps(settings)}
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, SAMPLES / f"{sample}.safetensors", notes)
