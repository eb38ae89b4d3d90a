"""Everything that a shard process needs to know, fully resolved by the launcher."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, NamedTuple

BackendName = Literal["neuron", "cpu"]
NeuronEngine = Literal["library", "native"]
NeuronRuntime = Literal["auto", "torch-neuronx", "libnrt"]
Engine = Literal["cpu", "library", "native"]
DType = Literal["float32", "bfloat16", "float16"]

DTYPE_BYTES: dict[str, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
MAX_SPECULATE = 16
MAX_LORAS = 256
MAX_LORA_RANK = 1024
_NEURON: tuple[Engine, ...] = ("library", "native")
_PAGED: tuple[Engine, ...] = ("cpu", "native")


class GraphSetting(NamedTuple):
    """A field of ShardConfig that shapes compiled graphs.

    Declaring it with `shapes_graphs` puts it in the plan, doctor's report, the compile cache's key and the
    manifest, and has it compared with an artifact. With `help` it also gets its flag and its variable.
    """

    default: Any
    help: str = ""  # for a switch or a whole number; the settings table has rows of its own for the others
    most: int = 2**31 - 1
    variable: str = ""  # NEURON_SHARD_ and its name, unless TGI has one for it
    engines: tuple[Engine, ...] = ("cpu", *_NEURON)  # those that honour it
    is_bound: bool = False  # whether graphs compiled for one value serve every lower one


def shapes_graphs(default: Any, help: str = "", **traits: Any) -> Any:
    return field(default=default, metadata={"graphs": GraphSetting(default, help, **traits)})


@dataclass(frozen=True)
class ShardConfig:
    model_dir: str  # a local folder: UTF-8 config.json, safetensors weights and tokenizer.json
    model_id: str = ""  # the name that clients know the model by
    backend: BackendName = "cpu"
    max_batch_size: int = shapes_graphs(4)
    max_input_tokens: int = shapes_graphs(1024, is_bound=True)
    max_total_tokens: int = shapes_graphs(2048)
    # Of a paged cache. 0 leaves room for every request at its full length, in blocks of the engine's size.
    max_batch_total_tokens: int = shapes_graphs(0, engines=_PAGED, is_bound=True)
    block_size: int = shapes_graphs(0, engines=_PAGED)
    dtype: DType = shapes_graphs("float32")  # noqa: RUF009
    trust_remote_code: bool = False

    # Neuron only.
    emulate: bool = False
    num_cores: int = shapes_graphs(1, engines=_NEURON)
    quantize: Literal["int8"] | None = shapes_graphs(None, engines=_NEURON)
    enable_prefill_logprobs: bool = shapes_graphs(False, engines=_NEURON)
    compiled_dir: str | None = None  # NEFFs to load; None compiles in the process and keeps nothing
    optimum_graphs: bool = False  # build the graphs as optimum-neuron does, so that its NEFFs match

    socket_path: str = "/tmp/text-generation-server-0"
    slots_as_blocks: bool = False  # for a v3 router that was given no --max-batch-size
    lookahead: bool = False
    device_timeout: float = 120.0  # seconds that one back-end call may take
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0
    prefix_caching: bool = True
    prefill_chunk_tokens: int = 0  # of prompts for each step; 0 computes a prompt within its Prefill
    speculate: int = shapes_graphs(
        0,
        "Tokens to draft and verify in each step",
        most=MAX_SPECULATE,
        variable="SPECULATE",
        engines=("cpu", "native"),
        is_bound=True,
    )
    neuron_engine: NeuronEngine = shapes_graphs("library", engines=_NEURON)  # noqa: RUF009
    # The lengths that get a graph each, as an artifact stored them. None leaves them to the engine.
    prompt_buckets: tuple[int, ...] | None = None
    decode_buckets: tuple[int, ...] | None = None

    lora_adapters: tuple[tuple[str, str], ...] = ()  # each adapter's name and its local folder
    # For each adapter whose chat template, special tokens or generation config are not the model's: its name,
    # and a folder that holds those as `model_dir` would.
    adapter_tokenizers: tuple[tuple[str, str], ...] = ()
    # The room for adapters, which may be more than those above need. With 0, the CPU holds just those.
    max_loras: int = shapes_graphs(0, "Adapters that there is room for", most=MAX_LORAS, engines=_PAGED)
    max_lora_rank: int = shapes_graphs(
        0, "The largest rank that those adapters may have", most=MAX_LORA_RANK, engines=_PAGED
    )
    adapter_root: str | None = None  # with one, the front may change the adapters. Only it reads the folder
    task: str = "text-generation"  # a key of shard.tasks.TASKS

    few_graphs: bool = shapes_graphs(
        False,
        "Compile only the largest graph of each kind, which takes less time and device memory, and serves "
        "short texts more slowly",
        engines=_NEURON,
    )
    shortlist: bool = shapes_graphs(
        True,
        "Give the native engine the head that ranks logits on the device",
        engines=("native",),
        is_bound=True,
    )
    neuron_runtime: NeuronRuntime = "auto"  # the native engine's route to the device
    check_answers: bool = True  # whether a Neuron engine is held to the reference answers before it serves

    @property
    def engine(self) -> Engine:
        return "cpu" if self.backend == "cpu" else self.neuron_engine

    @property
    def full_batch_tokens(self) -> int:
        """Those of as many requests as run at once, each of the greatest length."""
        return self.max_batch_size * self.max_total_tokens

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ShardConfig":
        return cls(**{name: _frozen(value) for name, value in json.loads(text).items()})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


GRAPH_SETTINGS: dict[str, GraphSetting] = {
    each.name: each.metadata["graphs"] for each in fields(ShardConfig) if "graphs" in each.metadata
}
