"""Makes transformers-neuronx's model object for a config. No weight is read and no graph is built yet."""

import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch.nn import functional

from shard import emulator
from shard.backends.neuron.failures import broken_import
from shard.backends.neuron.library import layout, support
from shard.backends.neuron.library.layout import buckets, log_flash_buckets
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import mlp_width
from shard.config import ShardConfig
from shard.types import SetupError

LibraryModel = Any  # the library has no annotations, and cannot be imported without the SDK

_AMP = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_CLASSES = {
    "llama": "LlamaForSampling",
    "mistral": "MistralForSampling",
    "mixtral": "MixtralForSampling",
    "gpt2": "GPT2ForSamplingWithContextBroadcasting",
    "opt": "OPTForSampling",
    "bloom": "BloomForSampling",
}


def open_model(config: ShardConfig, spec: ModelSpec) -> LibraryModel:
    support.check_supported(spec, config)
    _check_output_layer(Path(config.model_dir), spec)
    if config.emulate:
        emulator.activate()
    lengths = buckets(spec, config)
    log_flash_buckets(spec, config)
    # Lists, since for a number the library picks prompt buckets that stop at half of it.
    arguments: dict[str, object] = {
        "n_positions": list(lengths.decode),
        "context_length_estimate": list(lengths.prompt),
    }
    class_name = _CLASSES[spec.model_type]
    if spec.model_type == "gpt2" and lengths.prompt:
        arguments["prompt_batch_size"] = config.max_batch_size
    elif spec.model_type == "gpt2":
        class_name, arguments = "GPT2ForSampling", {"n_positions": config.max_total_tokens}
    model = getattr(library_module(f"{spec.model_type}.model"), class_name).from_pretrained(
        config.model_dir,
        batch_size=config.max_batch_size,
        tp_degree=config.num_cores,
        amp=_AMP[config.dtype],
        neuron_config=_neuron_config(config, spec),
        **arguments,
    )
    if spec.model_type in layout.CONTINUOUS_FAMILIES:
        # transformers 4 and 5 keep these under different keys, and the library silently uses defaults.
        model.config.rope_theta = spec.rope_theta
        model.config.rope_scaling = spec.rope_scaling
    if spec.model_type == "mixtral":
        pad_experts(model, layout.expert_count(spec), mlp_width(spec), config.num_cores)
    return model


def library_module(name: str) -> Any:
    try:
        return importlib.import_module(f"transformers_neuronx.{name}")
    except Exception as error:  # native libraries fail to load with OSError, RuntimeError and more
        raise broken_import(error) from error


def _neuron_config(config: ShardConfig, spec: ModelSpec) -> object:
    """A new one for each model, because the library writes its choice of GQA layout into it."""
    library = library_module("config")
    options: dict[str, object] = {"output_all_logits": config.enable_prefill_logprobs}
    if layout.batches_continuously(spec, config):
        options["continuous_batching"] = library.ContinuousBatchingConfig(
            batch_size_for_shared_caches=config.max_batch_size
        )
    if config.quantize:
        options["quant"] = library.QuantizationConfig(quant_dtype="s8", dequant_dtype=_AMP[config.dtype])
    if layout.builds_optimum_graphs(config):
        options.update(fuse_qkv=True, attention_layout="BSH" if spec.model_type == "llama" else "HSB")
    return library.NeuronConfig(**options)


def _check_output_layer(folder: Path, spec: ModelSpec) -> None:
    """The library would put the embedding in the place of a missing output layer, tied or not."""
    files = list(folder.glob("model*.safetensors"))
    if spec.outline.tied_embeddings or not files:
        return
    for file in files:
        with safe_open(file, framework="pt") as tensors:
            if "lm_head.weight" in set(tensors.keys()):
                return
    raise SetupError(
        f"The checkpoint in {folder} has no lm_head.weight, and config.json does not tie it to the embedding",
        "save the whole causal language model again, not only its base.",
    )


def pad_experts(model: Any, experts: int, width: int, cores: int) -> None:
    """Lets several cores share each of Mixtral's experts, whatever its width.

    The library joins the experts' weights and then pads them at the end, so that a core can get columns of
    its neighbour's expert. So each layer pads each expert first, as it reads them. Zero columns add nothing.
    """
    if missing := -width % max(cores // experts, 1):
        for layer in model.chkpt_model.model.layers:
            layer.materialize = partial(_read_and_pad, layer.materialize, layer.block_sparse_moe, missing)


def _read_and_pad(read: Callable[[], None], block: Any, missing: int) -> None:
    read()
    for expert in block.experts:
        for weight in (expert.w1.weight, expert.w3.weight):  # [width, hidden]
            weight.data = functional.pad(weight.data, (0, 0, 0, missing))
        expert.w2.weight.data = functional.pad(expert.w2.weight.data, (0, missing))
