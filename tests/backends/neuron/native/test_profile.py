"""The profile's figures against what loading really takes."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shard.backends.neuron.native.layout import Layout
from shard.backends.neuron.native.profile import PROFILE
from shard.backends.neuron.native.sdk.torch_neuronx import TorchNeuronx
from shard.checkpoint.spec import ModelSpec
from shard.config import ShardConfig
from shard.families import describe
from shard.types import SetupError
from tests.support import native

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
CONFIG = ShardConfig("", backend="neuron", dtype="bfloat16", max_total_tokens=4096)


class HostBytes(TorchDispatchMode):
    """Counts the tensors that torch makes, and the parts of mapped checkpoints that it reads."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def hold(self, storage, nbytes):
        if storage._cdata not in self.live:
            weakref.finalize(storage, self._drop, storage._cdata)
        self.live[storage._cdata] = min(self.live.get(storage._cdata, 0) + nbytes, storage.nbytes())
        self.peak = max(self.peak, sum(self.live.values()))

    def _drop(self, key):
        del self.live[key]

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if not function.is_view and function is not torch.ops.aten.from_file.default:
            for tensor in (*arguments, result):
                if isinstance(tensor, torch.Tensor):
                    self.hold(tensor.untyped_storage(), tensor.nbytes)
        return result


@pytest.mark.parametrize(
    ("family", "quantize"), [("llama", None), ("llama", "int8"), ("mixtral", None), ("phi3", None)]
)
def test_the_host_holds_less_than_the_embedding_and_three_layers(tiny_model, monkeypatch, family, quantize):
    folder = tiny_model(family, num_hidden_layers=8, vocab_size=3001, tie_word_embeddings=False)
    fields = {"num_cores": 2, "dtype": "bfloat16", "quantize": quantize, **native.PLAIN_GRAPHS}
    config, spec = native.settings(folder, **fields)
    # The emulated device is host memory too, so it keeps nothing here.
    uploaded = []
    monkeypatch.setattr(
        TorchNeuronx, "upload", lambda _, shards: uploaded.append(sum(part.nbytes for part in shards))
    )
    monkeypatch.setattr(TorchNeuronx, "first_rows", lambda _, buffer, count: None)
    monkeypatch.setattr(TorchNeuronx, "load", lambda *arguments, **keywords: None)
    with HostBytes() as host:
        native.load(folder, **fields)

    layout, needs = Layout(describe(spec.raw), config), PROFILE.memory(spec, config)
    embedding = 2 * spec.outline.vocab_size * spec.outline.hidden_size
    layer = 2 * sum(weight.nbytes for weight in layout.layer_weights.values()) // layout.model.num_layers
    assert embedding < host.peak < embedding + 3 * layer < needs.weights
    assert host.peak <= needs.host
    weights, caches = len(layout.weights), len(layout.caches)
    assert sum(uploaded[:weights]) == needs.weights
    assert uploaded[weights:].count(needs.cache / caches) >= caches


@pytest.mark.parametrize(("cores", "kv_heads"), [(1, 8), (2, 4), (3, 3), (8, 1), (12, 1), (24, 1)])
def test_each_core_caches_as_few_heads_as_can_be(cores, kv_heads):
    needs = PROFILE.memory(ModelSpec.from_config(LLAMA_8B), replace(CONFIG, num_cores=cores))
    tokens = CONFIG.max_batch_size * 4096 + 128  # with the spare block
    assert needs.cache == cores * kv_heads * 128 * 2 * 2 * 32 * tokens


def test_llama_8b_loads_within_a_small_host():
    needs = PROFILE.memory(ModelSpec.from_config(LLAMA_8B), replace(CONFIG, num_cores=2))
    embedding = 128256 * 4096
    assert needs.weights == pytest.approx(2 * (8_030_261_248 - embedding), rel=1e-3)
    assert needs.host < 2 << 30
    assert needs.compiling == 0


def test_the_default_graphs():
    plan = PROFILE.graphs(ModelSpec.from_config(LLAMA_8B), replace(CONFIG, speculate=2, max_batch_size=16))
    assert (plan.prompt_buckets, plan.decode_buckets) == ((128, 256), (16384, 32768, 65536))
    assert plan.parameters == {"layout_revision": 3, "drafts": 2}


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        ({"model_type": "gpt2"}, {}, "no model family 'gpt2'"),
        ({"hidden_act": "relu"}, {}, "hidden_act"),
        ({"hidden_size": "wide"}, {}, "hidden_size"),
        (
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 2048},
            {},
            "--max-total-tokens 2048 or less",
        ),
        ({}, {"decode_buckets": (128, 512)}, "decode buckets"),
        ({}, {"prompt_buckets": (256, 128)}, "prompt buckets"),
    ],
)
def test_refusals_leave_the_capabilities_readable(model, fields, words):
    spec, config = ModelSpec.from_config(LLAMA_8B | model), replace(CONFIG, **fields)
    with pytest.raises(SetupError, match=words):
        PROFILE.check(spec, config)
    longest = 2048 if "rope_scaling" in model else None
    assert PROFILE.capabilities(spec, config).max_slot_length == longest
