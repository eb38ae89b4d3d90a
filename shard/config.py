"""Everything that a shard process needs to know, fully resolved by the launcher."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

BackendName = Literal["neuron", "cpu"]
NeuronEngine = Literal["library", "native"]
DType = Literal["float32", "bfloat16", "float16"]

DTYPE_BYTES: dict[str, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
MAX_SPECULATE = 16


@dataclass(frozen=True)
class ShardConfig:
    model_dir: str  # a local folder: UTF-8 config.json, safetensors weights and tokenizer.json
    model_id: str = ""  # the name that clients know the model by
    backend: BackendName = "cpu"
    max_batch_size: int = 4
    max_input_tokens: int = 1024
    max_total_tokens: int = 2048
    dtype: DType = "float32"
    trust_remote_code: bool = False

    # Neuron only.
    emulate: bool = False
    num_cores: int = 1
    quantize: Literal["int8"] | None = None
    enable_prefill_logprobs: bool = False
    compiled_dir: str | None = None  # NEFFs to load; None compiles in the process and keeps nothing
    optimum_graphs: bool = False  # build the graphs as optimum-neuron does, so that its NEFFs match

    socket_path: str = "/tmp/text-generation-server-0"
    slots_as_blocks: bool = False  # for a v3 router that was given no --max-batch-size
    lookahead: bool = False
    device_timeout: float = 120.0  # seconds that one back-end call may take
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0
    prefix_caching: bool = True
    prefill_chunk_tokens: int = 0  # of prompts between two steps; 0 computes a prompt within its Prefill
    speculate: int = 0  # tokens drafted for a step
    neuron_engine: NeuronEngine = "library"
    # The lengths that get a graph each, as an artifact stored them. None leaves them to the engine.
    prompt_buckets: tuple[int, ...] | None = None
    decode_buckets: tuple[int, ...] | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ShardConfig":
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in json.loads(text).items()
        }
        return cls(**fields)
