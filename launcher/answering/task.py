"""Whether a command is about question answering, and which of its settings then mean nothing."""

from loguru import logger

from launcher.plan.model_folder import open_any_checkpoint
from launcher.settings.resolve import Settings
from shard.answering.model import REVISION_KEY
from shard.checkpoint.architecture import has_answer_head
from shard.types import SetupError

# Those that the task honours, or that its plan refuses or remarks on.
_HEEDED = {
    *("task", "model_id", "revision", "token", "hub_cache", "lora_adapters"),
    *("backend", "neuron_engine", "emulate", "num_cores", "replicas", "dtype", "quantize"),
    *("max_batch_size", "max_input_tokens", "max_total_tokens", "shard_uds_path", "device_timeout"),
    *("router", "hostname", "port", "api_key", "cors_allow_origin", "otlp_endpoint", "otlp_service_name"),
    *("max_concurrent_requests", "max_client_batch_size", "payload_limit", "graceful_termination_timeout"),
    *("container", "neuron_shard_failure_file", "sm_model_dir", "json_output", "log_level", "env"),
}


def settle_task(settings: Settings) -> bool:
    """Whether the task is question answering: by --task or HF_TASK, and else by the model."""
    task = settings.value("task")
    answers = task == "question-answering" if task else _model_answers(settings)
    if answers and (unused := [settings.spell(name) for name in settings.given if name not in _HEEDED]):
        logger.warning(f"Ignoring {', '.join(unused)}, for which question answering has no use.")
    return answers


def _model_answers(settings: Settings) -> bool:
    try:
        settings.opened = checkpoint = open_any_checkpoint(settings.options())
    except SetupError as error:  # the plan reports it, together with whatever else is wrong
        settings.opened = error
        return False
    if checkpoint.manifest:
        return REVISION_KEY in checkpoint.manifest.graphs.parameters
    return has_answer_head(checkpoint.spec)
