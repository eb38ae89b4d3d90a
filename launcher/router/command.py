"""Whether TGI's router answers HTTP, and its arguments, environment and private working directory."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from launcher.http_config import HttpConfig
from launcher.router.binary import RouterBinary, find_router, inherited_environment
from launcher.settings.resolve import Settings
from launcher.settings.setting import Group
from launcher.settings.table import BY_NAME
from shard.checkpoint.tokenizer import named_templates
from shard.config import ShardConfig
from shard.system.files import read_json, write_json
from shard.types import SetupError

# The router asks its embedded Python to load a tokenizer with transformers and save it as
# out/tokenizer.json. That file is there already, and is the one that the shard uses. With this module
# first on its path, the router neither needs transformers nor spends seconds importing torch.
_TRANSFORMERS_STAND_IN = """\
class AutoTokenizer:
    @classmethod
    def from_pretrained(cls, *args, **kwargs):
        return cls()

    def save_pretrained(self, folder):
        pass
"""
_NOT_FLAGS = {"router", "compute_type"}
# Given no origin, the router allows them all. This one has no scheme, so no browser sends it.
_NO_ORIGIN = "no-origin"
# What the router itself takes to mean the base model.
_UNTELLING_NAME = "tgi"
DEFAULT_ROUTER = "builtin"
# What TGI's router does with a setting, and no flag of its own can stop.
_BEYOND_OUR_REACH = {
    "api_key": "Since it asks for no key on /info and /v1/models, TGI's router is told that the model is "
    "named tgi. It also shows the chat template on /chat_tokenize without the key, and takes the key in "
    "upper or lower case.",
    "otlp_endpoint": "TGI's router puts stop strings, grammars and the text of tool calls into its traces.",
    "lora_adapters": "TGI's router may answer a request for an unknown adapter with an empty 200.",
}


@dataclass(frozen=True)
class RouterTuning:
    # A join recomputes nobody, so there is no reason to leave a slot empty while requests wait.
    waiting_served_ratio: float = 0.0
    max_waiting_tokens: int = 20
    validation_workers: int = 2
    prometheus_port: int = 0  # the router's own 9000 would collide between two servers
    otlp_endpoint: str | None = None
    otlp_service_name: str | None = None
    usage_stats: str = "off"
    compute_type: str | None = None


@dataclass(frozen=True)
class RouterCommand:
    argv: list[str]
    env: dict[str, str]
    cwd: Path


def check_router_takes_adapters(router: RouterBinary, settings: Settings) -> None:
    if settings.value("lora_adapters") and not router.sends_adapter_ids:
        raise SetupError(
            f"{router.version} cannot pass on a request's choice from {settings.spell('lora_adapters')}, "
            "so the base model would answer them all",
            "use `neuron-shard serve --router builtin`, or TGI's v3 router",
        )


def check_router_can_honour(router: RouterBinary, settings: Settings) -> None:
    check_router_takes_adapters(router, settings)
    asked = [name for name in settings.named_in(Group.HTTP, Group.ROUTER) if name not in _NOT_FLAGS]
    lacking = [name for name in asked if BY_NAME[name].flags[0] not in router.flags]
    if lacking:
        raise SetupError(
            f"{router.version} has no such setting as {', '.join(map(settings.spell, lacking))}",
            "remove it, install a newer router, or use --router builtin",
        )


def router_command(
    router: RouterBinary,
    shard: ShardConfig,
    http: HttpConfig,
    tuning: RouterTuning,
    folder: Path,
    environ: Mapping[str, str],
) -> RouterCommand:
    """Fills `folder`, which must be empty and private, with all that the router reads."""
    cwd = folder / "cwd"
    name = _stage_tokenizer(http, cwd)
    (folder / "transformers.py").write_text(_TRANSFORMERS_STAND_IN)

    flags = {**_limits(router, shard, http), **_service(http, tuning), "tokenizer-name": name}
    if (cwd / "out/tokenizer_config.json").exists():
        flags["tokenizer-config-path"] = cwd / "out/tokenizer_config.json"
    switches = {
        "json-output": True,
        "disable-grammar-support": http.disable_grammar_support,
        "disable-usage-stats": tuning.usage_stats == "off",  # release 2.2's spelling
    }
    arguments = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    arguments += [f"--{switch}" for switch, is_on in switches.items() if is_on]
    if "*" not in http.cors_allow_origin:  # the router panics at a wildcard
        arguments += [f"--cors-allow-origin={origin}" for origin in http.cors_allow_origin or [_NO_ORIGIN]]
    known = [argument for argument in arguments if argument.partition("=")[0] in router.flags]

    env = {
        **inherited_environment(environ),
        "PYTHONPATH": str(folder),
        "HF_HUB_OFFLINE": "1",
        "LOG_LEVEL": "info",  # any lower, and it logs prompts
        "COMPUTE_TYPE": tuning.compute_type or shard.backend,
        "ATTENTION": "paged",  # release 2.3 does not start without these two
        "USE_PREFIX_CACHING": "0",
    }
    if http.api_key:
        env["API_KEY"] = http.api_key
    return RouterCommand([router.path, *known], env, cwd)


def _limits(router: RouterBinary, shard: ShardConfig, http: HttpConfig) -> dict[str, object]:
    all_slots = shard.full_batch_tokens
    prefill = http.max_batch_prefill_tokens or shard.max_batch_size * shard.max_input_tokens
    input_flag = "max-input-tokens" if "--max-input-tokens" in router.flags else "max-input-length"
    return {
        "master-shard-uds-path": os.path.abspath(shard.socket_path),
        # A budget of tokens cannot protect slots alone, as several short requests fit one slot's share.
        "max-batch-size": shard.max_batch_size,
        input_flag: shard.max_input_tokens,
        "max-total-tokens": shard.max_total_tokens,
        "max-batch-total-tokens": all_slots,
        "max-batch-prefill-tokens": min(max(prefill, shard.max_input_tokens), all_slots),
    }


def _service(http: HttpConfig, tuning: RouterTuning) -> dict[str, object]:
    return {
        "hostname": http.hostname,
        "port": http.port,
        "max-concurrent-requests": http.max_concurrent_requests,
        "max-best-of": http.max_best_of,
        "max-stop-sequences": http.max_stop_sequences,
        "max-top-n-tokens": http.max_top_n_tokens,
        "max-client-batch-size": http.max_client_batch_size,
        "payload-limit": http.payload_limit,
        "waiting-served-ratio": tuning.waiting_served_ratio,
        "max-waiting-tokens": tuning.max_waiting_tokens,
        "validation-workers": tuning.validation_workers,
        "prometheus-port": tuning.prometheus_port,
        "otlp-endpoint": tuning.otlp_endpoint,
        "otlp-service-name": tuning.otlp_service_name,
        "usage-stats": tuning.usage_stats,
    }


def _stage_tokenizer(http: HttpConfig, cwd: Path) -> str:
    """Returns the tokenizer's name. It must be a folder, and clients see it as the model's id."""
    # The router shows it on /info and /v1/models, and asks for no key there.
    name = _UNTELLING_NAME if http.api_key else http.model_id
    if ".." in Path(name).parts:
        name = os.path.abspath(name)
    if os.path.isabs(name) and not _may_be_read_in_place(Path(name)):
        name = name.lstrip("/")
    config = [] if _describes_images(Path(http.tokenizer_dir)) else ["config.json"]
    for folder in {cwd / "out"} if os.path.isabs(name) else {cwd / "out", cwd / name}:
        folder.mkdir(parents=True, exist_ok=True)
        for file in ("tokenizer.json", "tokenizer_config.json", *config):
            if Path(http.tokenizer_dir, file).exists():
                shutil.copy(Path(http.tokenizer_dir, file), folder / file)
    _rewrite_templates(cwd / "out/tokenizer_config.json")
    return name


def _rewrite_templates(path: Path) -> None:
    if not (path.exists() and b'"chat_template"' in path.read_bytes()):
        return
    from launcher.router.template import for_router  # Jinja takes too long to import for every command

    settings = read_json(path)
    if templates := named_templates(settings, path):
        listed = [{"name": name, "template": for_router(text)} for name, text in templates.items()]
        is_single = isinstance(settings["chat_template"], str)
        path.unlink()  # the copy may be read-only
        write_json(path, settings | {"chat_template": listed[0]["template"] if is_single else listed})


def _may_be_read_in_place(folder: Path) -> bool:
    # A chat_template.json there would override the template that was planned.
    return not (folder / "chat_template.json").exists() and not _describes_images(folder)


def _describes_images(folder: Path) -> bool:
    """With such a config, the router fetches any address that a prompt writes as `![](URL)`."""
    config = folder / "config.json"
    return config.exists() and b'"vision_config"' in config.read_bytes()


def choose_router(choice: str, settings: Settings) -> RouterBinary | None:
    if choice not in ("builtin", "none"):
        router = find_router(choice, os.environ)
        check_router_can_honour(router, settings)
        logger.info(f"HTTP will be served by {router.version}, at {router.path}")
        for name, consequence in _BEYOND_OUR_REACH.items():
            if settings.value(name):
                logger.warning(f"{consequence} The built-in front does not.")
        return router
    if choice == "none":
        unused = [name for name in settings.named_in(Group.HTTP, Group.ROUTER) if name != "router"]
        reason = f"With {settings.spell('router')} there is no HTTP side."
    else:
        unused = settings.named_in(Group.ROUTER)
        reason = "Only TGI's router has that setting, and the built-in front is in use."
        logger.info("HTTP will be served by the built-in front")
    if unused:
        logger.warning(f"Ignoring {', '.join(map(settings.spell, unused))}. {reason}")
    return None
