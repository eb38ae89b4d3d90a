"""Which task a command is about, and what that rules out."""

from dataclasses import replace

from loguru import logger

from launcher.settings.options import Options, origin_of
from launcher.settings.setting import Group
from launcher.settings.table import TABLE
from shard.backends.neuron.native.layout import ENCODER_REVISION_KEY
from shard.checkpoint.architecture import check_generates_text
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.own_code import check_own_code
from shard.checkpoint.pooled import Pooled, task_of
from shard.checkpoint.spec import ModelSpec
from shard.tasks import ANSWER, EMBED, GENERATE, TASKS, Task
from shard.types import SetupError

# The settings that a task which generates nothing honours, refuses or remarks on.
_HEEDED = {
    *("task", "model_id", "revision", "token", "hub_cache", "lora_adapters", "adapter_root"),
    *("backend", "neuron_engine", "emulate", "num_cores", "replicas", "dtype", "quantize"),
    *("neuron_runtime", "check_answers", "few_graphs"),
    *("max_batch_size", "max_input_tokens", "max_total_tokens", "shard_uds_path", "device_timeout"),
    *("router", "hostname", "port", "api_key", "cors_allow_origin", "otlp_endpoint", "otlp_service_name"),
    *("max_concurrent_requests", "max_client_batch_size", "payload_limit"),
    *(row.name for row in TABLE if row.group in (Group.ROUTER, Group.PROCESS, Group.LOGS)),
}
_HEEDED_BY = {
    task.name: {"served_model_name", "tokenizer_config_path"} for task in TASKS.values() if task.pools
}
_HEEDED_BY[EMBED.name].add("allow_token_ids")


def choose_task(options: Options, checkpoint: Checkpoint | None, only_generates: bool) -> Task:
    """By --task or HF_TASK, and else by the model. `only_generates` says that the command can do no other."""
    if options.task:
        task = TASKS[options.task]
        if only_generates and not task.generates:
            raise SetupError(
                f"{origin_of(options, 'task')} asks for {task.title}, and this command generates text",
                "leave it out, or use `neuron-shard serve`, whose built-in front serves that task.",
            )
        return task
    if checkpoint is None or only_generates:
        return GENERATE
    if not checkpoint.manifest:
        return task_of(checkpoint.base, checkpoint.spec.raw)
    parameters = checkpoint.manifest.graphs.parameters
    unnamed = ANSWER if ENCODER_REVISION_KEY in parameters else GENERATE
    return next((task for name, task in TASKS.items() if name in parameters), unnamed)


def for_task(checkpoint: Checkpoint, task: Task, options: Options) -> Checkpoint:
    """The checkpoint as the task reads it. One that does not suit the task is refused."""
    name = checkpoint.base.name
    if task.generates:
        check_generates_text(checkpoint.spec, name)
        checkpoint.quantisation()
        return checkpoint
    spec = ModelSpec.from_config(checkpoint.spec.raw, task, name)
    if spec.is_quantised:
        raise SetupError(
            f"{name} has a quantization_config, and {task.title} takes unquantised weights",
            "use the checkpoint from before it was quantised.",
        )
    check_own_code(spec, name, options.trust_remote_code)
    if checkpoint.adapter:
        raise SetupError(
            f"{checkpoint.source.name} holds a LoRA adapter, and {task.title} takes a whole model",
            "save the result of peft's merge_and_unload(), and serve that.",
        )
    return replace(checkpoint, spec=spec, pooled=Pooled.read(checkpoint.base, spec) if task.pools else None)


def check_settings(task: Task, options: Options) -> None:
    """Refuses what the task cannot do, and warns of what means nothing to it."""
    of_tei = [row for row in TABLE if row.changes_vectors and row.name in options.spellings]
    if of_tei and task is EMBED:
        row = of_tei[0]
        raise SetupError(f"{row.variables[0]} would change the vectors, and is not read. {row.help}", row.fix)
    unused = options.spellings.keys() - (_HEEDED | _HEEDED_BY.get(task.name, set()))
    if task.generates:
        unused = options.spellings.keys() & {"allow_token_ids", *(row.name for row in of_tei)}
    if spelt := [spelling for name, spelling in options.spellings.items() if name in unused]:
        logger.warning(f"Ignoring {', '.join(spelt)}, for which {task.title} has no use.")
    if task.generates:
        return
    if options.tgi_router:
        raise SetupError(
            f"{options.spellings['router']} leaves HTTP to TGI's router, whose protocol cannot carry "
            f"{task.title}",
            "leave it out, or use --router builtin.",
        )
    for name, is_asked in (
        ("neuron_engine", options.neuron_engine == "library"),
        ("quantize", options.quantize),
        ("lora_adapters", options.lora_adapters),
        ("adapter_root", options.adapter_root),
    ):
        if is_asked:
            raise SetupError(
                f"{origin_of(options, name)} asks for something that only text generation has, "
                f"and the task is {task.title}",
                "leave it out.",
            )
