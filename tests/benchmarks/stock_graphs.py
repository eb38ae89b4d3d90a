"""The work of transformers-neuronx's own graphs for a Llama of any size. No weight takes memory."""

import warnings
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import torch

from shard import emulator
from shard.backends.neuron import costs
from tests.benchmarks.emulated_work import work_of


class Llama(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


LLAMA_8B = Llama(4096, 14336, 32, 32, 8, 128_256)


@cache
def stock_work(model, cores, rows, width, extent, int8=False, as_tgi=False):
    """Of a step if `width` is 1, and else of a prompt, each with its head. TGI takes one prompt a call."""
    emulator.activate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        one, two = (
            work_of(
                _built(model._replace(num_hidden_layers=n), cores, rows, width, extent, int8, as_tgi), costs
            )
            for n in (1, 2)
        )
    return one.plus(two.plus(one, -1), model.num_hidden_layers - 1)


def _built(sizes, cores, rows, width, extent, int8, as_tgi):
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers_neuronx.config import ContinuousBatchingConfig, NeuronConfig, QuantizationConfig
    from transformers_neuronx.llama.model import LlamaForSampling

    config, options = LlamaConfig(**sizes._asdict()), {"attention_layout": "BSH"}
    if int8:
        options["quant"] = QuantizationConfig(quant_dtype="s8", dequant_dtype="bf16")
    if as_tgi:
        options |= {
            "fuse_qkv": True,
            "continuous_batching": ContinuousBatchingConfig(batch_size_for_shared_caches=rows),
        }
    buckets = {"n_positions": [extent], "context_length_estimate": [width] * (width > 1), "batch_size": rows}
    model = LlamaForSampling(
        config, amp="bf16", tp_degree=cores, neuron_config=NeuronConfig(**options), **buckets
    )
    with torch.device("meta"):
        hollow = dict(LlamaForCausalLM(config).bfloat16().named_parameters())
    for name, module in model.chkpt_model.named_modules():
        module.materialize = module.nullify = mock.Mock()
        if f"{name}.weight" in hollow:
            module.weight = hollow[f"{name}.weight"]
    with (
        mock.patch.object(model, "compile"),
        mock.patch.object(torch, "zeros", partial(torch.zeros, device="meta")),  # the cache
        mock.patch.object(torch.Tensor, "count_nonzero", return_value=1),  # of int8's scales
    ):
        model.cpu_compile()
    (decoder,) = [model.decoder_lm_head] if width == 1 else model.decoder_lm_head_for_context.values()
    return decoder.get_all_kernels()[0].hlo_module
