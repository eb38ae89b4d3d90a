"""Every check in order. Nothing here downloads the model's weights, or reads more than their headers."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from loguru import logger

from launcher.plan import adapter_room, adapters, compile_cache, contents, graphs, hardware, memory, sdk
from launcher.plan.advice import describe_speed
from launcher.plan.answers import plan_answers
from launcher.plan.choices import POOL
from launcher.plan.engine import EngineChoice, choose_backend, choose_engine, describe_engine
from launcher.plan.finding import Finding, Findings, ok, warn
from launcher.plan.hardware import Target
from launcher.plan.host import Host
from launcher.plan.layouts import ways_to_fit
from launcher.plan.limits import describe_excess, describe_limits
from launcher.plan.migration import Migration
from launcher.plan.model_folder import make_servable, open_checkpoint
from launcher.plan.originals import Watch, readers_of
from launcher.plan.precedent import precedent_warning
from launcher.plan.replicas import count_replicas, describe_replicas, refuse_replicas
from launcher.plan.shape import resolve_shape
from launcher.plan.site import Purpose, Site
from launcher.plan.task import check_settings, choose_task, for_task
from launcher.plan.windows import describe_output, describe_windows
from launcher.settings.options import Options, origin_of
from shard.artifact.cache import cache_root
from shard.artifact.integrity import check_files, check_seal
from shard.artifact.manifest import Graphs
from shard.backends.profiles import profile_of
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.own_code import check_own_code
from shard.config import BackendName, ShardConfig
from shard.tasks import GENERATE

_NEWS = ("engine", "quantisation", "output")  # the findings that a start logs although they are sound


class Planner:
    """Runs the checks when it is made. A check is left out where one that it depends on has failed."""

    def __init__(self, options: Options, purpose: Purpose) -> None:
        self.options, self.purpose = options, purpose
        self.host = Host.read()
        self._site, self.findings = Site(options, purpose, self.host), Findings()
        self.task = GENERATE
        self.checkpoint: Checkpoint | None = None
        self.config: ShardConfig | None = None
        self.origins: dict[str, str] = {}
        self.adapters: list[adapters.FoundAdapter] = []
        self.replicas, self.load_one_at_a_time = 1, False
        self._engine = EngineChoice("library", "the default")
        self._compiles = False
        # Of an artifact that is to serve on Neuron: its graphs, or the way to new ones.
        self._stored: Graphs | None = None
        self.migration: Migration | None = None
        self._run()

    @property
    def failures(self) -> list[Finding]:
        return self.findings.failures

    def require(self) -> tuple[Checkpoint, ShardConfig]:
        """Log the warnings, and raise every failure as one error."""
        for name, finding in self.findings.items():
            level = "WARNING" if finding.status == "warn" else "INFO" if name in _NEWS else "DEBUG"
            logger.log(level, f"{name.capitalize()}: {finding}")
        self.findings.raise_failures()
        assert self.checkpoint is not None and self.config is not None
        return self.checkpoint, self.config

    def check_runtime_before_compiling(self) -> None:
        """The native engine compiles without its runtime, and would miss it only an hour later."""
        config = self.config
        if config and config.engine == "native" and self._compiles and not config.emulate:
            sdk.check_entry_points(config, has_device=True)

    def servable_folder(self, checkpoint: Checkpoint) -> Path:
        """Downloads and converts what the checks have passed."""
        watch = Watch(checkpoint, self.options)
        folder = make_servable(checkpoint, self.options)
        watch.check_unchanged("while the model was being prepared")
        adapters.check_downloaded_base(self.adapters, self.options, checkpoint)
        return folder

    def compiled_dir(self, config: ShardConfig, workers: int | None = None) -> Path:
        assert self.checkpoint is not None
        readers = readers_of(self.checkpoint, self.options, cache_root())
        with self.migration.naming_export() if self.migration else nullcontext():
            return compile_cache.compiled_dir(config, self.host, workers, readers)

    def _run(self) -> None:
        self._open_model()
        exporting = self.purpose == "export"
        choice = self.findings.attempt(
            "back end", lambda: choose_backend(self.options, self.checkpoint, self.host, exporting)
        )
        if choice is None:
            return
        backend, self.origins["backend"], self.findings["back end"] = choice
        target = self.findings.attempt("device", lambda: self._site.target(backend))
        if self.task.generates:
            self.findings.attempt("adapters", lambda: self._find_adapters(backend))
        if backend == "neuron":
            self._engine = EngineChoice("native", "the task")
            if self.task.generates:
                self._engine = choose_engine(self.options, self.checkpoint, target or Target())
            self.origins["neuron_engine"] = self._engine.origin
        self._site.check(self.findings, backend, self._engine.engine)
        checkpoint = self.checkpoint
        if checkpoint is None:
            if target and backend == "neuron" and self.options.num_cores:
                self.replicas = 1 if self.options.replicas == "auto" else self.options.replicas
                self._check_cores(self.options.num_cores, origin_of(self.options, "num_cores"), target)
            return
        if checkpoint.manifest and not self.findings.check(
            "artifact", lambda: self._check_artifact_files(checkpoint, backend)
        ):
            return
        if target and self.findings.check("limits", lambda: self._resolve(checkpoint, backend, target)):
            (self._check_fit if self.task.generates else self._check_encoder)(checkpoint, target)
        if self.purpose == "doctor" and checkpoint.is_config_only:
            self.findings["weights"] = warn(
                "there is only a config, so weights and tokenizer were not checked"
            )
            return
        self.findings.check("weights", lambda: contents.check_weights(checkpoint, self.options))
        self.findings.check("tokenizer", lambda: contents.check_tokenizer(checkpoint, self.options))

    def _open_model(self) -> None:
        """And settles the task, which may be the model's own."""
        options, is_bare_shard = self.options, self.options.single_shard and self.purpose == "serve"
        if is_bare_shard:
            refuse_replicas(options)
        needs_model = options.model_id or self.purpose != "doctor"
        opened = self.findings.attempt("model", lambda: open_checkpoint(options)) if needs_model else None
        self.task = task = choose_task(options, opened, only_generates=is_bare_shard)
        if not task.generates:
            origin = self.origins["task"] = options.origins.get("task", "the model")
            self.findings = Findings(task=ok(f"{task.name} (from {origin})"), **self.findings)
        self.findings.attempt("settings", lambda: check_settings(task, options))
        if checkpoint := opened and self.findings.attempt("model", lambda: for_task(opened, task, options)):
            self.checkpoint, self.findings["model"] = checkpoint, contents.describe(checkpoint)

    def _find_adapters(self, backend: BackendName) -> None:
        adapter_room.check_root(self.options, is_served_here=not self._site.is_elsewhere)
        if self.checkpoint is None:
            return
        self.adapters = adapters.find_adapters(self.options, self.checkpoint, fetch=self.purpose != "doctor")
        self.options = adapter_room.with_room(
            self.options, self.adapters, self.checkpoint, backend, self.purpose == "export"
        )

    @property
    def _stored_pool(self) -> int | None:
        return self._stored.setting(POOL) if self._stored else None

    def _check_artifact_files(self, checkpoint: Checkpoint, backend: BackendName) -> Finding:
        manifest = checkpoint.manifest
        assert manifest is not None
        check_seal(checkpoint.source, manifest)
        check_files(checkpoint.source, manifest.files, hash_weights=False)
        if self.purpose != "export" and backend == "neuron":
            graphs.check_emulation(manifest, self.options.emulate, bool(self.host.devices))
            if graphs.is_outdated(manifest):
                self.migration = Migration(self.options, manifest.graphs)
                self.migration.adopt_compiler_flags()
            else:
                self._stored = manifest.graphs
        return ok(f"{len(manifest.files)} files, exported from {manifest.model_id}")

    def _resolve(self, checkpoint: Checkpoint, backend: BackendName, target: Target) -> Finding:
        if self._stored_pool and (self.options.max_batch_total_tokens or 0) > self._stored_pool:
            self.findings["pool"] = describe_excess(self.options, self._stored_pool)
            self.options = replace(self.options, max_batch_total_tokens=None)
        config, origins = resolve_shape(self.options, checkpoint, backend, target, self._engine.engine)
        folders = tuple((each.choice.name, str(each.source.folder)) for each in self.adapters)
        self.config = replace(config, lora_adapters=folders)
        self.replicas = count_replicas(self.options, checkpoint.spec, config, target)
        asked = (name for name in ("replicas", "lora_adapters") if name in self.options.origins)
        self.origins |= origins | {name: self.options.origins[name] for name in asked}
        if not self.task.generates:
            return describe_windows(config, self.options, checkpoint)
        return describe_limits(config, origins, self.options, checkpoint)

    def _check_cores(self, cores: int, origin: str, target: Target) -> None:
        self.findings.check(
            "cores", lambda: hardware.check_cores(cores, origin, target, self.options.emulate, self.replicas)
        )

    def _check_fit(self, checkpoint: Checkpoint, target: Target) -> None:
        config, spec = self.config, checkpoint.spec
        assert config is not None
        if not self.findings.check("family", lambda: self._check_family(checkpoint, config)):
            return
        if quantised := checkpoint.quantisation():
            self.findings["quantisation"] = contents.describe_expansion(checkpoint, quantised, config)
        if "adapters" not in self.findings and adapter_room.wants_room(self.adapters, config):
            self.findings.check(
                "adapters", lambda: adapter_room.check_room(self.adapters, self.options, checkpoint, config)
            )
        self._describe_replicas(config, target)
        if config.backend == "neuron":
            self.findings["engine"] = describe_engine(self._engine, self.options, spec, config)
            if warning := precedent_warning(spec.outline):
                self.findings["precedent"] = warning
            self._check_cores(config.num_cores, self.origins["num_cores"], target)
            is_for_this_host = not (self._site.is_elsewhere or config.emulate)
            if is_for_this_host and (warning := hardware.collectives_warning(self.host, config.num_cores)):
                self.findings["collectives"] = warning
            if not config.emulate or target.cores:
                self._check_device_memory(checkpoint, config, target)
            self._check_graphs(checkpoint, config)
        ram = target.memory if self._site.is_only_asked_about else self.host.memory
        here = 1 if self.purpose == "export" else self.replicas
        self.findings.check(
            "host memory", lambda: memory.check_host_memory(spec, config, ram, self._compiles, here)
        )
        if self.migration and self._compiles:
            self.findings.attempt("host memory", partial(self.migration.check_can_compile, spec, config, ram))
        self.load_one_at_a_time = memory.must_load_in_turn(spec, config, ram, here)

    def _describe_replicas(self, config: ShardConfig, target: Target) -> None:
        if self.options.replicas != 1:
            self.findings["replicas"] = describe_replicas(
                self.replicas, self.options, config, target, self.host.cpus
            )

    def _check_device_memory(self, checkpoint: Checkpoint, config: ShardConfig, target: Target) -> None:
        spec, held = checkpoint.spec, config
        if self._stored_pool and self.options.max_batch_total_tokens and config.engine == "native":
            # The graphs take all of their pool, however little of it is used.
            held = replace(config, max_batch_total_tokens=self._stored_pool)
        advice = partial(ways_to_fit, self.options, checkpoint, config, target)
        fits = self.findings.check(
            "device memory", lambda: memory.check_device_memory(spec, held, target, advice)
        )
        if fits and self.purpose == "doctor" and not config.emulate:
            self.findings["speed"] = describe_speed(self.options, checkpoint, config, target, self.replicas)

    def _check_encoder(self, checkpoint: Checkpoint, target: Target) -> None:
        config = self.config
        assert config is not None
        if checkpoint.pooled:
            self.findings["output"] = describe_output(checkpoint)
        self._describe_replicas(config, target)
        if config.backend == "neuron":
            self.findings["engine"] = ok(
                "native; its graphs have not been tried on a device, which `neuron-shard verify` does"
            )
            self._check_cores(1, "the task", target)
            if (self.options.num_cores or 1) > 1:
                asked = origin_of(self.options, "num_cores")
                self.findings["cores"] = warn(f"an encoder runs on 1 core, so {asked} has no effect")
            self._check_graphs(checkpoint, config)
        self.findings.check(
            "memory", lambda: memory.check_encoder_memory(checkpoint.spec, config, target, self.replicas)
        )

    def _check_graphs(self, checkpoint: Checkpoint, config: ShardConfig) -> None:
        self._compiles = bool(
            self.findings.attempt("graphs", lambda: self._needs_compiling(checkpoint, config))
        )
        ram = None if self._site.is_only_asked_about else self.host.memory
        is_checked, warning = plan_answers(self.options, checkpoint, ram, exporting=self.purpose == "export")
        assert self.config is not None
        self.config = replace(self.config, check_answers=is_checked)
        if warning:
            self.findings["reference answers"] = warning

    def _check_family(self, checkpoint: Checkpoint, config: ShardConfig) -> Finding:
        if self._engine.refusal:
            raise self._engine.refusal
        profile_of(config).check(checkpoint.spec, config)
        trusted, is_cpu = config.trust_remote_code, config.backend == "cpu"
        check_own_code(checkpoint.spec, checkpoint.base.name, trusted, can_run=is_cpu)
        return ok(f"{checkpoint.spec.model_type} runs on {config.backend}")

    def _needs_compiling(self, checkpoint: Checkpoint, config: ShardConfig) -> bool:
        if checkpoint.manifest and (stored := self._stored):
            self.config = graphs.with_stored_buckets(config, stored)
            wanted = graphs.graphs_wanted_of(stored, checkpoint.spec, config)
            has_packages = self.findings["packages"].status != "skip"
            self.findings["graphs"] = graphs.check_artifact(
                checkpoint.manifest, wanted, self.origins, has_packages
            )
            return False
        wanted = graphs.graphs_for(checkpoint.spec, config)
        if self.migration:
            self.findings["migration"] = self.migration.describe()
        if checkpoint.optimum and self.purpose != "export":
            if reasons := graphs.optimum_obstacles(checkpoint.optimum, checkpoint.spec, wanted, self.origins):
                self.findings["optimum export"] = warn(f"its NEFFs are not used: {'; '.join(reasons)}")
            else:
                self.config = replace(config, optimum_graphs=True)
                self.findings["graphs"] = ok(
                    "those of the optimum-neuron export may match; serve compares them"
                )
                return False
        if compile_cache.is_cached(checkpoint.spec, wanted):
            self.findings["graphs"] = ok("in the compile cache")
            return False
        miss = compile_cache.describe_miss(checkpoint.spec, wanted)
        if self.options.sagemaker and self.purpose != "export":
            self.findings["graphs"] = compile_cache.sagemaker_warning(miss)
        else:
            self.findings["graphs"] = ok(miss)
        return True
