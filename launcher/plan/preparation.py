"""From settings to a shard that can start: checks, then download, conversion and compilation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from loguru import logger

from launcher.plan import adapters, compile_cache, model_folder
from launcher.plan.host import Host
from launcher.plan.memory import weight_bytes
from launcher.plan.planner import Planner
from launcher.plan.task import choose_task, for_task
from launcher.process.pinned_model import Stamps
from launcher.settings.options import Options
from shard.artifact.integrity import COMPILED
from shard.backends.neuron.runtime import put_sdk_on_path
from shard.checkpoint.adapter import ADAPTER_CONFIG
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.optimum import OptimumExport
from shard.checkpoint.source import Source
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tokenizer import TokenizerFiles
from shard.config import ShardConfig
from shard.system.files import read_bytes, some
from shard.system.logs import phase


@dataclass(frozen=True)
class Plan:
    """What was decided for a command that runs the model."""

    config: ShardConfig
    spec: ModelSpec
    host: Host
    model_sha: str | None
    origins: Mapping[str, str]  # ShardConfig field -> where its value came from
    replicas: int = 1  # shards to start, each with `config.num_cores` cores of its own
    load_one_at_a_time: bool = False  # whether host memory is too small for them to load together
    checkpoint: Checkpoint | None = None  # what adapters that are loaded later are checked against


def prepare(options: Options) -> Plan:
    """Raises SetupError for whatever can be known to fail, and does so before it fetches weights."""
    return prepared(checked(options))


def checked(options: Options) -> Planner:
    with phase("Checking the model and the host"):
        planner = Planner(options, "serve")
        planner.require()
    return planner


def prepared(planner: Planner) -> Plan:
    options, checkpoint, config = planner.options, planner.checkpoint, planner.config
    assert checkpoint and config
    planner.check_runtime_before_compiling()
    put_sdk_on_path()
    folder = planner.servable_folder(checkpoint)
    tokenizers = adapters.own_tokenizers(planner.adapters, options, checkpoint, folder)
    config = replace(config, model_dir=str(folder), adapter_tokenizers=tokenizers)
    if config.backend == "neuron":
        stamps = Stamps(config)  # compiling can take an hour
        config = _with_graphs(checkpoint, config, planner)
        stamps.check()
    return Plan(
        config=config,
        spec=ModelSpec.of(config),
        host=planner.host,
        model_sha=model_sha(checkpoint),
        origins=planner.origins,
        replicas=planner.replicas,
        load_one_at_a_time=planner.load_one_at_a_time,
        checkpoint=checkpoint,
    )


def download(options: Options) -> None:
    """Fetch all that `prepare` would, so that it can then run offline."""
    opened = model_folder.open_checkpoint(options)
    checkpoint = for_task(opened, choose_task(options, opened, only_generates=True), options)
    TokenizerFiles.find(checkpoint, trusted=options.trust_remote_code)
    adapters.find_adapters(options, checkpoint, fetch=True)
    if checkpoint.optimum:
        model_folder.fetch_large_files(checkpoint.source, checkpoint.optimum.neffs())
    model_folder.download(checkpoint, options.trust_remote_code)


def download_if_adapter(options: Options) -> bool:
    """Fetch the model id as an adapter to serve beside some model: without the base that it names."""
    source = Source.open(
        options.model_id or "", options.revision, HubAccess(options.token, options.hub_cache)
    )
    if is_adapter := source.has(ADAPTER_CONFIG):
        adapters.fetch_adapter(source)
    return is_adapter


def model_sha(checkpoint: Checkpoint) -> str | None:
    return checkpoint.source.sha or (checkpoint.manifest.model_sha if checkpoint.manifest else None)


def _with_graphs(checkpoint: Checkpoint, config: ShardConfig, planner: Planner) -> ShardConfig:
    if checkpoint.optimum and config.optimum_graphs and not _has_graphs(checkpoint.optimum, config, planner):
        config = replace(config, optimum_graphs=False)
    if (checkpoint.manifest and not planner.migration) or config.optimum_graphs:
        return replace(config, compiled_dir=str(checkpoint.source.folder / COMPILED))
    return replace(config, compiled_dir=str(planner.compiled_dir(config)))


def _has_graphs(export: OptimumExport, config: ShardConfig, planner: Planner) -> bool:
    """Such an export does not record which library built its graphs, so only their names can tell."""
    memory = planner.host.memory
    # Comparing takes as much memory. A host without it can only try what is there.
    if memory is None or weight_bytes(ModelSpec.of(config), config) < memory.available:
        needed = [f"{COMPILED}/{name}" for name in compile_cache.needed_neffs(config)]
        if missing := [name for name in needed if name not in export.neffs()]:
            why = (
                f"The NEFFs of the optimum-neuron export are not used: {len(missing)} of the {len(needed)} "
                f"graphs that this transformers-neuronx builds are not among them ({some(missing)})"
            )
            logger.warning(str(compile_cache.sagemaker_warning(why)) if planner.options.sagemaker else why)
            return False
    model_folder.fetch_large_files(export.source, export.neffs())
    for path in export.source.fetch(export.neffs()):
        read_bytes(path, 0)
    return True
