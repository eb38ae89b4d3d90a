"""The checks and the plan for an encoder. Those of the host, the SDK and an artifact are generation's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.plan.engine import EngineChoice
from launcher.plan.graphs import graphs_of_plan, with_stored_buckets
from launcher.plan.model_folder import open_any_checkpoint
from launcher.plan.planner import Planner
from launcher.preflight import contents
from launcher.preflight.finding import Finding, ok, size, skip, warn
from launcher.preflight.hardware import Target
from launcher.preflight.instances import CORE_MEMORY
from launcher.settings.options import origin_of
from shard.answering.model import REVISION, REVISION_KEY, EncoderModel
from shard.answering.shapes import widths
from shard.answering.windows import DEFAULT_LENGTH
from shard.artifact.manifest import MANIFEST, Graphs
from shard.backends.profile import GraphPlan
from shard.checkpoint.architecture import check_unquantised
from shard.checkpoint.opening import Checkpoint
from shard.checkpoint.own_code import ANSWERING, check_own_code
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import require_shape
from shard.checkpoint.weights import find_weights, take_inventory
from shard.config import DTYPE_BYTES, BackendName, ShardConfig
from shard.types import SetupError

DEFAULT_BATCH_SIZE = 8
_SHORTEST_WINDOW = 8


class AnswerPlanner(Planner):
    compile_job = "shard.answering.compile"
    _model: EncoderModel  # once the checkpoint is open

    def servable_folder(self, checkpoint: Checkpoint) -> Path:
        folder = super().servable_folder(checkpoint)
        self._check_tensors(checkpoint)  # they may have been on the hub until now
        return folder

    def graphs(self, spec: ModelSpec, config: ShardConfig) -> Graphs:
        return graphs_of_plan(GraphPlan(widths(config), (), {REVISION_KEY: REVISION}), config)

    def _graphs_wanted_of(self, stored: Graphs, spec: ModelSpec, config: ShardConfig) -> Graphs:
        return self.graphs(spec, with_stored_buckets(config, stored))

    def _run(self) -> None:
        self.findings["task"] = ok(
            f"question-answering (from {self.options.origins.get('task', 'the model')})"
        )
        self._attempt("settings", self._refuse_what_only_generation_has)
        super()._run()

    def _refuse_what_only_generation_has(self) -> None:
        options = self.options
        for name, is_asked in (
            ("neuron_engine", options.neuron_engine == "library"),
            ("quantize", options.quantize),
            ("lora_adapters", options.lora_adapters),
            ("replicas", options.replicas != 1),
        ):
            if is_asked:
                raise SetupError(
                    f"{origin_of(options, name)} asks for something that only text generation has, "
                    "and the task is question answering",
                    "leave it out.",
                )

    def _open_model(self) -> Finding:
        checkpoint = open_any_checkpoint(self.options)
        name = checkpoint.source.name
        self._model = model = EncoderModel.from_config(checkpoint.spec.raw, name)
        check_unquantised(checkpoint.spec, name)
        check_own_code(checkpoint.spec, name, self.options.trust_remote_code, ANSWERING)
        if checkpoint.adapter:
            raise SetupError(
                f"{name} holds a LoRA adapter, and question answering takes a whole model",
                "save the result of peft's merge_and_unload(), and serve that.",
            )
        self.checkpoint = checkpoint
        found = contents.describe(checkpoint, self.options)
        return replace(
            found, detail=f"{found.detail}; {model.family}, {model.parameter_count / 1e6:.3g} M parameters"
        )

    def _find_adapters(self, backend: BackendName) -> None:
        """There are none: asking for any is refused."""

    def _choose_engine(self, target: Target) -> EngineChoice:
        return EngineChoice("native", "the task")

    def _resolve(self, checkpoint: Checkpoint, backend: BackendName, target: Target) -> Finding:
        options, longest = self.options, self._model.max_length
        stored = checkpoint.manifest.graphs if checkpoint.manifest else None

        def choose(name: str, default: object, *synonyms: str) -> Any:
            offers = [(options.asked(each), origin_of(options, each)) for each in (name, *synonyms)]
            if stored and (backend == "neuron" or name != "dtype"):
                offers.append((stored.setting(name), f"the artifact's {MANIFEST}"))
            value, self.origins[name] = next(
                (offer for offer in offers if offer[0]), (default, "the default")
            )
            return value

        length = choose("max_input_tokens", min(DEFAULT_LENGTH, longest), "max_total_tokens")
        origin = self.origins["max_total_tokens"] = self.origins["max_input_tokens"]
        if not _SHORTEST_WINDOW <= length <= longest:
            raise SetupError(
                f"A window is to have {length} tokens (from {origin}), and the model has {longest} positions",
                f"set it to a length from {_SHORTEST_WINDOW} to {longest}; longer contexts are split.",
            )
        self.config = config = ShardConfig(
            model_dir=str(checkpoint.source.folder),
            model_id=options.model_id or "",
            backend=backend,
            neuron_engine="native",
            emulate=options.emulate,
            max_batch_size=choose("max_batch_size", DEFAULT_BATCH_SIZE),
            max_input_tokens=length,
            max_total_tokens=length,
            dtype=choose("dtype", "float32"),
            socket_path=options.socket_path,
            device_timeout=options.device_timeout,
            prefix_caching=False,
        )
        summary = f"batches of {config.max_batch_size} window(s) of {length} tokens, {config.dtype}"
        if options.max_total_tokens not in (None, length):
            return warn(f"{summary}; {origin_of(options, 'max_total_tokens')} has no effect beside {origin}")
        return ok(summary)

    def _check_fit(self, checkpoint: Checkpoint, target: Target) -> None:
        config = self.config
        assert config is not None
        if config.backend == "neuron":
            self.findings["engine"] = ok(
                "native; its graphs have not been tried on a device, which `neuron-shard verify` does"
            )
            self._check_cores(1, "the task", target)
            if (self.options.num_cores or 1) > 1:
                asked = origin_of(self.options, "num_cores")
                self.findings["cores"] = warn(f"an encoder runs on 1 core, so {asked} has no effect")
            self._attempt("graphs", lambda: self._needs_compiling(checkpoint, config))
        self._check("memory", lambda: self._check_memory(config, target))

    def _check_memory(self, config: ShardConfig, target: Target) -> Finding:
        model, length = self._model, config.max_input_tokens
        weights = model.parameter_count * DTYPE_BYTES[config.dtype]
        per_token = model.inner_size + model.num_heads * length  # the MLP's values and the attention scores
        scratch = config.max_batch_size * length * per_token * DTYPE_BYTES["float32"]
        if config.backend == "neuron" and not config.emulate:
            room, holder = CORE_MEMORY, "a NeuronCore"
        elif target.memory:
            room, holder = target.memory.available, target.memory.holder
        else:
            return skip("there is no /proc/meminfo")
        sums = f"weights {size(weights)} + a batch {size(scratch)}, and {holder} has {size(room)}"
        return ok(sums) if weights + scratch <= room else warn(sums, "lower --max-batch-size.")

    def _check_contents(self, checkpoint: Checkpoint) -> None:
        def weights() -> Finding:
            files = find_weights(checkpoint.base)
            if files.source.is_fetched(files.names):
                self._check_tensors(checkpoint)
            return contents.check_weights(checkpoint, self.options)

        def tokenizer() -> Finding:
            found = contents.check_tokenizer(checkpoint, self.options)
            return replace(found, detail=found.detail.removesuffix(", with no chat template"))

        self._check("weights", weights)
        self._check("tokenizer", tokenizer)

    def _check_tensors(self, checkpoint: Checkpoint) -> None:
        inventory, where = (
            take_inventory(find_weights(checkpoint.base), checkpoint.spec),
            checkpoint.base.name,
        )
        shapes = self._model.shapes()
        for ours, stored in self._model.stored_names(inventory, where).items():
            require_shape(stored, inventory[stored].tensor.shape, shapes[ours], where)
