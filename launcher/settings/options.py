"""What the user asked of the model and the shard, each value knowing where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.settings.values import AdapterChoice
from shard.config import DType, NeuronEngine

NEURON_CHUNK_TOKENS = 256
CPU_CHUNK_TOKENS = 128


@dataclass(frozen=True)
class Options:
    """None means not given: the plan takes the value from an artifact, the model or a default."""

    model_id: str | None = None
    revision: str | None = None
    token: str | None = field(default=None, repr=False)
    hub_cache: str | None = None
    trust_remote_code: bool = False
    tokenizer_config_path: str | None = None

    backend: Literal["auto", "neuron", "cpu"] = "auto"
    emulate: bool = False
    num_cores: int | None = None
    dtype: DType | None = None
    quantize: Literal["int8"] | None = None
    enable_prefill_logprobs: bool | None = None

    few_graphs: bool | None = None
    max_batch_size: int | None = None
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    block_size: int | None = None
    max_batch_prefill_tokens: int | None = None

    shard_uds_path: str = "/tmp/text-generation-server"
    lookahead: bool | None = None
    instance_type: str | None = None  # plan for this instance instead of for this host
    sagemaker: bool = False

    # Field name -> the flag or variable that set it, such as "--dtype" or "HF_AUTO_CAST_TYPE".
    origins: Mapping[str, str] = field(default_factory=dict)

    prefix_caching: bool = True
    prefill_chunk_tokens: int | None = None
    neuron_engine: NeuronEngine | None = None
    # Every given setting, also those that have no field here because the plan only passes them on.
    given: Mapping[str, object] = field(default_factory=dict, repr=False)
    spellings: Mapping[str, str] = field(default_factory=dict)  # of those, as their user would know them
    # Whether our launcher runs the HTTP side. Other gRPC clients expect their first token from Prefill.
    serves_http: bool = False
    # Whether HTTP is left to TGI's router: ours, its own launcher's, or one that the operator starts.
    tgi_router: bool = False
    lora_adapters: tuple[AdapterChoice, ...] = ()
    confirm_adapters: tuple[str, ...] = ()
    adapter_root: str | None = None
    adapter_record: str | None = None
    served_model_name: tuple[str, ...] = ()
    replicas: int | Literal["auto"] = 1
    single_shard: bool = False  # whether the command can start only one shard, and only one that generates
    task: str | None = None

    def asked(self, name: str) -> Any:
        return getattr(self, name, self.given.get(name))

    @property
    def socket_path(self) -> str:
        return f"{self.shard_uds_path}-0"


def origin_of(options: Options, name: str) -> str:
    return options.origins.get(name, f"--{name.replace('_', '-')}")
