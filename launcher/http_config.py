"""What either HTTP side, TGI's router or the built-in front, is started with."""

import json
from dataclasses import asdict, dataclass, field

CONFIG_VARIABLE = "NEURON_SHARD_HTTP_CONFIG"  # how the built-in front gets it


@dataclass(frozen=True)
class HttpConfig:
    socket_path: str
    model_id: str  # the name that clients see
    tokenizer_dir: str  # tokenizer.json, tokenizer_config.json with the chat template, and config.json
    model_sha: str | None = None

    hostname: str = "127.0.0.1"
    port: int = 3000
    api_key: str | None = field(default=None, repr=False)
    cors_allow_origin: tuple[str, ...] = ()

    max_batch_prefill_tokens: int | None = None  # None: every slot may be filled at once
    max_concurrent_requests: int = 128
    max_best_of: int = 2
    max_stop_sequences: int = 4
    max_top_n_tokens: int = 5
    max_client_batch_size: int = 32
    payload_limit: int = 2_000_000
    disable_grammar_support: bool = False

    # After SIGTERM the front lets requests run for this long, then ends each with an error and exits
    # within another second. None: it waits for them all.
    drain_seconds: float | None = None

    # The built-in front only.
    task: str = "text-generation"  # as in ShardConfig
    prefix_scope: str = "caller"  # or "shared", for one scope of prefix reuse for all callers
    served_model_name: tuple[str, ...] = ()  # further names of the model; OpenAI's routes show the first
    reasoning: bool | None = None  # whether thinking is set apart; None: if the model has marks for it
    tool_call_format: str | None = None  # None: that of the chat template
    generation_defaults: bool = False  # whether OpenAI's routes sample as generation_config.json says
    allow_token_ids: bool = False  # in place of a text to embed
    otlp_endpoint: str | None = None
    otlp_service_name: str | None = None
    adapter_tokenizers: tuple[tuple[str, str], ...] = ()  # as in ShardConfig
    private_socket: str | None = None  # a Unix socket to listen on, in place of the port
    adapter_store: str | None = None  # the folder of launcher.adapters.store, if adapters may change
    replica_sockets: tuple[str, ...] = ()  # of all the replicas, where there are several

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "HttpConfig":
        fields = json.loads(text)
        fields["adapter_tokenizers"] = [*map(tuple, fields["adapter_tokenizers"])]
        return cls(**fields | {name: tuple(each) for name, each in fields.items() if isinstance(each, list)})
