"""TGI's unmodified Neuron generator, over a model that only hands it logits.

Under NEURON_SHARD_PEERS it needs `src/tgi` and `optimum-neuron` (release 0.3.0). They pin transformers 4.51,
which `tgi-packages` holds; that folder must be first on PYTHONPATH.
"""

import functools
import importlib
import logging
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerFast

from shard.wire import codec
from shard.wire.schema import Schema
from tests.support.peers import PEERS

_MIXINS = "optimum.neuron.models.inference.backend.modules.generation"
SCHEMA = Schema("v2")


def _package(name, folder=None, **members):
    """A package whose __init__ is not run, since that would import the Neuron SDK."""
    module = sys.modules[name] = ModuleType(name)
    module.__path__ = [str(folder)] if folder else []
    vars(module).update(members)
    return module


@functools.cache
def import_generator(protocol=None):
    """The generator's class, and a base for its model. `protocol` is protoc's module, in place of SCHEMA."""
    optimum = PEERS / "optimum-neuron"
    _package("optimum")
    neuron = _package("optimum.neuron")
    selection = _package("optimum.neuron.generation", optimum / "optimum/neuron/generation")
    selection.TokenSelector = importlib.import_module(f"{selection.__name__}.token_selector").TokenSelector
    _package(_MIXINS, optimum / _MIXINS.replace(".", "/"))
    for unused in (
        f"{_MIXINS}.sampling",
        "optimum.neuron.configuration_utils",
        "text_generation_server.model",
    ):
        sys.modules[unused] = mock.Mock()
    mixin = importlib.import_module(f"{_MIXINS}.generation_utils").NxDGenerationMixin

    class StoredLogits(mixin):
        def __init__(self, slots, length):
            self.config = PretrainedConfig()
            self.neuron_config = SimpleNamespace(
                batch_size=slots, sequence_length=length, continuous_batching=True
            )
            self.generation_config = GenerationConfig(eos_token_id=2**30, pad_token_id=0)

        def get_required_kwargs(self):
            return []

        def __call__(self, **inputs):
            return (self.logits,)

    neuron.NeuronModelForCausalLM = StoredLogits
    _package("text_generation_server", PEERS / "src/tgi/backends/neuron/server/text_generation_server")
    _package("text_generation_server.pb")
    names = "Batch", "CachedBatch", "GeneratedText", "Generation", "InfoResponse", "Request", "Tokens"
    members = vars(protocol) if protocol else {"FinishReason": mock.Mock(), **{n: SCHEMA[n] for n in names}}
    _package("text_generation_server.pb.generate_pb2", **{k: v for k, v in members.items() if k[0] != "_"})
    logging.disable(logging.WARNING)
    return importlib.import_module("text_generation_server.generator").NeuronGenerator, StoredLogits


def load_tokenizer(model_dir):
    """Its EOS is a new token, which no logit stands for."""
    return PreTrainedTokenizerFast(tokenizer_file=f"{model_dir}/tokenizer.json", eos_token="<no end>")


class TgiGenerator:
    def __init__(self, model_dir, requests, logits):
        generator, model = import_generator()
        self._model = model(len(requests), 8192)
        self._generator = generator(self._model, load_tokenizer(model_dir))
        batch = SCHEMA["Batch"]()
        for request in requests:
            codec.write_request(batch.requests.add(), request)
            batch.requests[-1].parameters.do_sample = request.sampling.is_random
        self.offer(logits)
        _, self._batch = self._generator.prefill(batch)

    def offer(self, logits):
        self._model.logits = torch.from_numpy(logits.copy())[:, None]

    def step(self):
        generations, self._batch = self._generator.decode([self._batch])
        return SCHEMA["DecodeResponse"](generations=generations, batch=self._batch).SerializeToString()
