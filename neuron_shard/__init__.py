"""Run a model from Python, on Inferentia2 or a CPU: `LLM(model).generate(prompts, SamplingParams(...))`."""

from neuron_shard.errors import InputError, LoadError, NeuronShardError, ServerError
from neuron_shard.llm import LLM
from neuron_shard.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    StreamOutput,
)
from neuron_shard.params import LoRARequest, SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt
from shard import __version__

__all__ = [
    "LLM",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "InputError",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "NeuronShardError",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ServerError",
    "StreamOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
