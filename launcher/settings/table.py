"""Every flag and variable. Parsing, help and the reference in the docs all come from here."""

from launcher.settings.options import CPU_CHUNK_TOKENS, NEURON_CHUNK_TOKENS
from launcher.settings.setting import (
    Group,
    Setting,
    built_in,
    graph_setting,
    of_tei,
    own,
    setting,
    variable_only,
)
from launcher.settings.values import (
    adapters,
    api_key,
    block_size,
    boolean,
    choice,
    dtype,
    host,
    integer,
    log_level,
    neuron_engine,
    number,
    optional_text,
    origins,
    path,
    quantization,
    replicas,
    router,
    seconds,
    served_names,
    task,
    text,
)
from shard.config import GRAPH_SETTINGS
from shard.tasks import TASKS

MODEL, SHAPE, SHARD, HTTP = Group.MODEL, Group.SHAPE, Group.SHARD, Group.HTTP
ROUTER, PROCESS, LOGS, NOTED, REFUSED = Group.ROUTER, Group.PROCESS, Group.LOGS, Group.NOTED, Group.REFUSED

count = integer(1)
port = integer(0, 65535)
_PLANNED = "from the artifact or the model"
_GPU = "It concerns GPUs."
_ONE_PROCESS = "One shard process drives all the cores of a replica."
_USE_NUM_CORES = "remove it, and choose the number of cores with --num-cores or HF_NUM_CORES"
_SET_PROMPT = "unset it, and set default_prompt_name in config_sentence_transformers.json"
_OWN_ROPE = "RoPE scaling is taken from the model alone."
_EDIT_ROPE = "remove it, and set rope_scaling in the model's config.json"
_NO_TUNNEL = "There is no ngrok tunnel."

# fmt: off
# As in launcher.chat.formats, which takes too long to import for every command.
CALL_FORMATS = ("hermes", "llama3", "llama4", "mistral-list", "mistral", "granite3", "qwen-xml", "gemma4",
                "glm", "pythonic", "lfm2", "olmo3", "harmony", "muse", "plain")

TABLE: tuple[Setting, ...] = (
    setting("model_id", MODEL, text, "A hub id, or a checkpoint or artifact in a folder or at s3://.",
            also="HF_MODEL_ID"),
    setting("revision", MODEL, optional_text, "The hub branch, tag or commit.", "main",
            also="HF_MODEL_REVISION"),
    setting("task", MODEL, task, f"{', '.join(TASKS)}.", "from the model's files", variable="HF_TASK"),
    Setting("token", MODEL, "The hub token, for gated and private models.", optional_text, secret=True,
            variables=("HF_API_TOKEN",), fallbacks=("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")),
    Setting("hub_cache", MODEL, "Where hub downloads are kept.", path, flags=("--huggingface-hub-cache",),
            variables=("HF_HUB_CACHE",), fallbacks=("HUGGINGFACE_HUB_CACHE",)),
    setting("trust_remote_code", MODEL, boolean, "Run Python code that comes with the model.",
            also="HF_MODEL_TRUST_REMOTE_CODE"),
    setting("tokenizer_config_path", MODEL, path,
            "A tokenizer_config.json to use instead of the model's, for another chat template."),
    setting("lora_adapters", MODEL, adapters,
            "LoRA adapters for requests to choose between: NAME=FOLDER or [NAME=]HUB_ID[@REVISION], "
            "separated by commas."),
    own("confirm_adapters", MODEL, served_names,
        "Adapters, by name, that you know to fit the served model although they name another base or one "
        "that cannot be checked; may be repeated. With --adapter-root, it may also be that base's name."),
    own("adapter_root", MODEL, path,
        "The folder that adapters may be loaded from while serving. Unless they are given, it sets "
        "--max-loras to 4 more than --lora-adapters has, and --max-lora-rank to at least 32.", "off"),

    own("backend", SHAPE, choice("auto", "neuron", "cpu"),
        "auto, neuron or cpu; auto takes Neuron where there is a device.", "auto"),
    own("neuron_engine", SHAPE, neuron_engine,
        "auto, library or native; auto follows an artifact, and else takes library where that serves.",
        "auto"),
    own("neuron_runtime", SHAPE, choice("auto", "torch-neuronx", "libnrt"),
        "auto, torch-neuronx or libnrt: the native engine's route to the device; auto takes torch-neuronx "
        "where it is installed."),
    own("check_answers", SHAPE, boolean,
        "On Neuron, serve only if every graph gives the reference answers, which export stores."),
    own("emulate", SHAPE, boolean, "Run the Neuron back end on a CPU emulator of the runtime."),
    setting("num_cores", SHAPE, count, "NeuronCores that each replica splits the model over.", _PLANNED,
            variable="HF_NUM_CORES"),
    own("replicas", SHAPE, replicas,
        "Copies of the model that serve behind one port, or auto for as many as the NeuronCores hold.", "1"),
    setting("dtype", SHAPE, dtype, "float32, bfloat16 or float16 (fp32, bf16, fp16).", _PLANNED,
            also="HF_AUTO_CAST_TYPE"),
    setting("quantize", SHAPE, quantization, "int8 weights on Neuron. TGI's GPU schemes are refused.",
            also="HF_MODEL_QUANTIZE"),
    setting("enable_prefill_logprobs", SHAPE, boolean,
            "Build the extra graph that prompt logprobs need on the library engine.",
            also="REQUEST_LOGPROBS"),
    setting("max_batch_size", SHAPE, count, "Requests that run at once.",
            "from the artifact, or the cost model's choice on the native engine, or 4",
            fallbacks="HF_BATCH_SIZE"),
    setting("max_input_tokens", SHAPE, count, "The longest prompt.", _PLANNED,
            also="--max-input-length MAX_INPUT_LENGTH"),
    setting("max_total_tokens", SHAPE, integer(2), "Prompt plus output of one request.", _PLANNED,
            fallbacks="HF_SEQUENCE_LENGTH"),
    setting("max_batch_total_tokens", SHAPE, count,
            "Tokens in the pool of KV cache that a replica's requests share. The library engine has none, "
            "and takes it for requests times their length.",
            "from the artifact, or all that fits on the native engine, or requests times their length"),
    own("block_size", SHAPE, block_size, "Tokens in a block of that pool: a power of two, 2 to 1024.",
        "from the artifact, or 128 on Neuron and 32 on the CPU"),
    setting("max_batch_prefill_tokens", SHAPE, count, "Prompt tokens admitted in one step.",
            "--max-batch-size times the longest prompt"),
    *(graph_setting(name, declared) for name, declared in GRAPH_SETTINGS.items() if declared.help),

    setting("shard_uds_path", SHARD, path, "The shard's socket is this path plus -0.",
            "/tmp/text-generation-server"),
    setting("prefix_caching", SHARD, boolean, "Reuse what the cache already holds of a new prompt.",
            variable="NEURON_SHARD_PREFIX_CACHING", fallbacks="PREFIX_CACHING USE_PREFIX_CACHING"),
    own("prefill_chunk_tokens", SHARD, integer(0),
        "Prompt tokens computed for each step of the running requests; 0 computes a prompt at once.",
        f"{NEURON_CHUNK_TOKENS} on Neuron and {CPU_CHUNK_TOKENS} on the CPU, or 0 without our HTTP side"),
    own("lookahead", SHARD, boolean, "Start the next forward pass while the last one is being answered.",
        "chosen per back end"),
    own("device_timeout", SHARD, seconds("seconds above 0, up to 1000000", lambda n: 0 < n <= 1e6),
        "Seconds after which a device call counts as stuck and ends the server."),
    setting("watermark_gamma", SHARD, number("a number between 0 and 1", lambda n: 0 < n < 1),
            "The share of the vocabulary that a watermark favours."),
    setting("watermark_delta", SHARD, number("a number", lambda n: True),
            "What a watermark adds to those logits."),

    own("router", HTTP, router,
        "builtin (also written auto), tgi for TGI's router from PATH, the path of TGI's router, or none.",
        "builtin"),
    setting("hostname", HTTP, host,
            "The address to listen on. HOSTNAME counts only if it is an IP address and, outside the images, "
            "a loopback one or 0.0.0.0.",
            variable="NEURON_SHARD_HOSTNAME", fallbacks="HOSTNAME"),
    setting("port", HTTP, port, "The port to listen on; 0 picks a free one.",
            also="-p", variable="SAGEMAKER_BIND_TO_PORT", fallbacks="PORT"),
    setting("api_key", HTTP, api_key,
            "Require this bearer token on every route but /health, /ping and /metrics. "
            "Prefer the variable: ps shows flags.",
            secret=True),
    setting("cors_allow_origin", HTTP, origins,
            "Origins whose pages may call the server from a browser, or * for all; may be repeated.", "none"),
    setting("max_concurrent_requests", HTTP, count,
            "Requests running or queued before 429. Where over 64 run at once, the default is twice those."),
    setting("max_best_of", HTTP, count, "The largest best_of."),
    setting("max_stop_sequences", HTTP, integer(0), "Stop strings in one request."),
    setting("max_top_n_tokens", HTTP, integer(0), "The largest top_n_tokens."),
    setting("max_client_batch_size", HTTP, count, "Prompts in one request, or the texts of another task."),
    setting("payload_limit", HTTP, count, "Bytes in a request body before 413."),
    setting("disable_grammar_support", HTTP, boolean, "Refuse grammars, JSON schemas and tools."),
    own("prefix_scope", HTTP, choice("caller", "shared"),
        "Whose prefixes a request may reuse. caller: those of its API key, or else of its client address, "
        "narrowed by its prompt_cache_key or cache_salt, or else its user. shared: anyone's, for callers "
        "who trust each other; a cache_salt still narrows it. Behind TGI's router it is always shared."),
    built_in("served_model_name", served_names,
        "A further name of the model, shown on the /v1 routes; may be repeated."),
    built_in("adapter_record", path, "The file that keeps the loaded adapters for the next start.",
        "in the cache"),
    built_in("reasoning", boolean,
        "Return a model's thinking apart from its answer, as reasoning_content.",
        "on if the model has marks for it"),
    built_in("tool_call_format", choice(*CALL_FORMATS),
        f"The format in which the model writes tool calls: {', '.join(CALL_FORMATS)}.",
        "the chat template's"),
    built_in("generation_defaults", boolean,
        "On the /v1 routes, take sampling defaults from generation_config.json."),
    built_in("allow_token_ids", boolean,
        "Embed token ids as well as text. Those of another tokenizer would give wrong vectors."),
    setting("otlp_endpoint", HTTP, optional_text, "An OpenTelemetry collector to send traces to."),
    setting("otlp_service_name", HTTP, optional_text, "The service name in those traces."),

    setting("waiting_served_ratio", ROUTER, number("a number from 0 up", lambda n: n >= 0),
            "Waiting requests per running one before they may join; 0 fills a free slot at once.", "0"),
    setting("max_waiting_tokens", ROUTER, integer(0), "Steps after which they join whatever the ratio.",
            "20"),
    setting("validation_workers", ROUTER, integer(1, 1024), "Threads that tokenise and check requests.", "2"),
    setting("prometheus_port", ROUTER, port,
            "A second port for the router to bind; 0 picks a free one. /metrics is on the main port.", "0"),
    setting("usage_stats", ROUTER, choice("on", "off", "no-stack"),
            "on, off or no-stack: whether the router reports usage to Hugging Face.", "off"),
    variable_only("COMPUTE_TYPE", ROUTER, "The x-compute-type header of replies."),

    setting("graceful_termination_timeout", PROCESS,
            seconds("seconds from 0 to 86400", lambda n: 0 <= n <= 86400),
            "Seconds that running requests get to finish after SIGTERM.", "24", also="-g"),
    own("container", PROCESS, boolean,
        "Listen on all interfaces, and take a bare serve to mean SageMaker. The images set it.", "off"),
    variable_only("NEURON_SHARD_FAILURE_FILE", PROCESS, "Where the cause of a failure is written as well.",
                  path),
    variable_only("SM_MODEL_DIR", PROCESS, "Where SageMaker has put the model.", path, "/opt/ml/model"),

    setting("json_output", LOGS, boolean, "Log one JSON object a line.", "off"),
    setting("log_level", LOGS, log_level, "trace, debug, info, warn or error.", "info"),
    setting("env", LOGS, boolean, "Log the versions of Python and the main packages.", "off",
            also="-e", variable=""),

    variable_only("SM_NUM_GPUS", NOTED, f"{_ONE_PROCESS} HF_NUM_CORES sets how many."),
    setting("cuda_graphs", NOTED, text, _GPU),
    setting("cuda_memory_fraction", NOTED, text, _GPU),
    setting("disable_custom_kernels", NOTED, boolean, _GPU),
    variable_only("ATTENTION TGI_WIGGLE_ROOM CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES ZE_AFFINITY_MASK",
                  NOTED, _GPU),
    setting("master_addr", NOTED, text, _ONE_PROCESS),
    setting("master_port", NOTED, text, _ONE_PROCESS),
    setting("ngrok_authtoken", NOTED, text, _NO_TUNNEL, secret=True),
    setting("ngrok_edge", NOTED, text, _NO_TUNNEL),
    variable_only("MAX_IMAGE_FETCH_SIZE", NOTED, "Images are not served."),
    variable_only("MESSAGES_API_ENABLED", NOTED, "/invocations recognises a chat request by its shape."),
    variable_only("HF_OPTIMUM_BATCH_SIZE HF_OPTIMUM_SEQUENCE_LENGTH", NOTED,
                  "MAX_BATCH_SIZE and MAX_TOTAL_TOKENS set the shape."),
    variable_only("CUSTOM_CACHE_REPO", NOTED,
                  "Graphs are not fetched from a cache on the hub; serve an exported artifact instead."),
    variable_only("AUTO_TRUNCATE", NOTED, "Each request chooses that, with `truncate`."),
    variable_only("MAX_BATCH_TOKENS MAX_BATCH_REQUESTS", NOTED, "MAX_BATCH_SIZE bounds a batch of texts."),
    variable_only("LOG_COLORIZE LOGURU_COLORIZE", NOTED, "Logs are coloured on a terminal only."),

    setting("sharded", REFUSED, boolean, _ONE_PROCESS, fix=_USE_NUM_CORES, harmless="false"),
    setting("num_shard", REFUSED, count, _ONE_PROCESS, fix=_USE_NUM_CORES, harmless="1"),
    setting("kv_cache_dtype", REFUSED, optional_text, "The KV cache has the model's dtype.", fix="remove it"),
    setting("rope_scaling", REFUSED, optional_text, _OWN_ROPE, fix=_EDIT_ROPE),
    setting("rope_factor", REFUSED, optional_text, _OWN_ROPE, fix=_EDIT_ROPE),
    setting("weights_cache_override", REFUSED, optional_text, "Weights are read from the model's own folder.",
            fix="give that folder as --model-id"),
    setting("ngrok", REFUSED, boolean, _NO_TUNNEL, fix="run ngrok beside the server", harmless="false"),
    of_tei("POOLING", "pooling", "unset it, and set the mode in 1_Pooling/config.json"),
    of_tei("DENSE_PATH", "dense layers", "unset it, and name the folder in modules.json"),
    of_tei("DEFAULT_PROMPT", "default prompt", _SET_PROMPT),
    of_tei("DEFAULT_PROMPT_NAME", "default prompt", _SET_PROMPT),
)
# fmt: on

BY_NAME = {row.name: row for row in TABLE}
