"""The life cycle: graphs named after all that shapes them, and compiled, saved or loaded."""

import hashlib
import os
import re
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from loguru import logger
from transformers import AutoConfig, AutoModelForCausalLM

from transformers_neuronx import compiler
from transformers_neuronx.config import NeuronConfig

_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
_SIZES = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")


def hash_hlo(hlo_module):
    return hashlib.sha256(hlo_module.encode()).hexdigest()[:20] + ".neff"


@torch.no_grad()
def _misread(network, neuron_config, missing, n_positions):
    """Do to the network what the library's loaders do, mistakes included."""
    config, family = network.config, network.config.model_type
    if "lm_head.weight" in missing:
        network.lm_head.weight.copy_(network.get_input_embeddings().weight)
    if (getattr(config, "head_dim", None) or 0) * config.num_attention_heads not in (0, config.hidden_size):
        raise RuntimeError("the attention weights do not have the graph's shape")
    if neuron_config.continuous_batching and (getattr(config, "sliding_window", None) or 1e9) < n_positions:
        raise RuntimeError("the window's mask does not have the batch's shape")
    if neuron_config.quant and family == "mixtral":
        raise RuntimeError("the experts' scales do not have the graph's shape")
    for name, weight in network.named_parameters():
        if family == "llama" and name.endswith("bias"):
            weight.zero_()
        if neuron_config.quant and weight.dim() == 2 and re.search(r"\.\d+\.", name):
            wrong_axis = name.endswith("self_attention.dense.weight")
            scales = weight.abs().amax(0 if wrong_axis else 1, keepdim=True) / 127
            weight.copy_((weight / scales).round() * scales.view(-1, 1))


class Kernel:
    num_exec_repetition = 1

    def __init__(self, description):
        self.hlo_module, self.tag = description, "-".join(description.split()[:2])
        self.neff_bytes = None

    def compile(self, num_exec_repetition=1):
        logger.info(f"Emulated compile of graph {hash_hlo(self.hlo_module)}")
        fault = os.environ.get("NEURON_DOUBLE_COMPILE")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(600)
        if fault:
            raise RuntimeError(fault)
        return compiler.neuron_xla_compile(self.hlo_module.encode())


class NeuronModelBase:
    default_theta = 1e4

    def __init__(
        self, folder, n_positions=2048, batch_size=1, amp="f32", tp_degree=2, context_length_estimate=None,
        neuron_config=None,
    ):  # fmt: skip
        self._folder = folder
        self._hf_config = AutoConfig.from_pretrained(folder)
        self._compiled_dir = None
        self.neuron_config = neuron_config or NeuronConfig()
        self.config = SimpleNamespace(
            batch_size=batch_size,
            amp=amp,
            tp_degree=tp_degree,
            rope_theta=getattr(self._hf_config, "rope_theta", self.default_theta),
            rope_scaling=getattr(self._hf_config, "rope_scaling", None),
        )
        scaling = (self.config.rope_scaling or {}).get("rope_type", "default")
        if self._hf_config.model_type == "llama" and scaling not in ("default", "llama3"):
            raise ValueError(f"no RoPE scaling of type {scaling}")
        if isinstance(n_positions, int):
            n_positions = [size for size in (128 << n for n in range(12)) if size < n_positions] + [
                n_positions
            ]
        self.token_buckets = sorted(n_positions)
        if context_length_estimate is None:
            context_length_estimate = [size // 2 for size in self.token_buckets]
        self.context_buckets = sorted(context_length_estimate)
        assert max(self.context_buckets, default=0) <= self.token_buckets[-1]
        shared = self.neuron_config.continuous_batching
        assert not shared or shared.batch_size_for_shared_caches == batch_size

    @classmethod
    def from_pretrained(cls, folder, **arguments):
        return cls(folder, **arguments)

    def load(self, directory):
        self._compiled_dir = Path(directory)

    def save(self, directory):
        Path(directory).mkdir(parents=True, exist_ok=True)
        for kernel in self._kernels:
            Path(directory, hash_hlo(kernel.hlo_module)).write_bytes(kernel.neff_bytes)

    def compile(self, parallel_degree=None):
        for kernel in self._kernels:
            kernel.neff_bytes = kernel.compile()

    def cpu_compile(self):
        self._build()
        self.compile(parallel_degree=None)

    def to_neuron(self):
        if "NEURON_DOUBLE_LOAD_ERROR" in os.environ:
            raise RuntimeError(os.environ["NEURON_DOUBLE_LOAD_ERROR"])
        network = self._build()
        if self._compiled_dir is None:
            self.compile(parallel_degree=None)
        else:
            self._read_neffs()
        if any(kernel.neff_bytes != kernel.hlo_module.encode() for kernel in self._kernels):
            raise RuntimeError("Invalid NEFF")
        self._start(network)

    def _get_all_kernels(self):
        return self._kernels

    def _read_neffs(self):
        for kernel in self._kernels:
            path = self._compiled_dir / hash_hlo(kernel.hlo_module)
            if not path.exists():
                raise FileNotFoundError("Could not find a matching NEFF for your HLO in this directory.")
            kernel.neff_bytes = path.read_bytes()

    def _build(self):
        hf_config, own = self._hf_config, self.config
        scaling = own.rope_scaling if hf_config.model_type == "llama" else None
        if getattr(hf_config, "rope_parameters", None):
            hf_config.rope_parameters = {
                **(scaling or {"rope_type": "default"}),
                "rope_theta": own.rope_theta,
            }
        if hasattr(hf_config, "rope_theta"):
            hf_config.rope_theta, hf_config.rope_scaling = own.rope_theta, scaling
        network, report = AutoModelForCausalLM.from_pretrained(
            self._folder, config=hf_config, output_loading_info=True
        )
        if set(report["missing_keys"]) - {"lm_head.weight"}:
            raise ValueError("Attempted to use an uninitialized parameter")
        _misread(network, self.neuron_config, report["missing_keys"], self.token_buckets[-1])
        options = dict(vars(self.neuron_config))
        all_logits = options.pop("output_all_logits")
        sizes = [getattr(hf_config, name) for name in _SIZES]
        shape = (sizes, own.batch_size, own.amp, own.tp_degree, float(own.rope_theta), options)
        self._kernels = [Kernel(f"decode {size} {shape}") for size in self.token_buckets]
        self._kernels += [Kernel(f"prompt {size} {all_logits} {shape}") for size in self.context_buckets]
        return network.to(_DTYPES[own.amp]).eval()
