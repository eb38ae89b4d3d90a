"""Folders exported by optimum-neuron: the shape that they were made for, and where their weights are."""

from dataclasses import dataclass

from shard.artifact.integrity import COMPILED
from shard.checkpoint.hub import HubAccess
from shard.checkpoint.source import Source
from shard.checkpoint.weights import has_weights
from shard.config import DType
from shard.types import SetupError

_NXD_CONFIG = "neuron_config.json"  # from optimum-neuron 0.2 on, which compiles with NxD Inference
_DTYPES: dict[str, DType] = {
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "float32": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
}

# An export records only its compiler. This one came with optimum-neuron 0.1.0, the only release that
# used a transformers-neuronx which we support. By then it built Llama with graph code of its own.
_COMPILER = "2.16.372.0"
_FAMILIES = ("mistral", "mixtral", "gpt2", "opt", "bloom")


@dataclass(frozen=True)
class OptimumExport:
    source: Source
    max_batch_size: int
    max_total_tokens: int
    num_cores: int
    dtype: DType
    compiler_version: str | None  # None: it was not made with transformers-neuronx
    checkpoint_id: str | None
    checkpoint_revision: str | None

    @classmethod
    def read(cls, source: Source) -> "OptimumExport | None":
        section = source.json("config.json").get("neuron")
        settings = section or source.json(_NXD_CONFIG)
        if not settings:
            return None
        try:
            return cls(
                source,
                max_batch_size=int(settings["batch_size"]),
                max_total_tokens=int(settings["sequence_length"]),
                num_cores=int(settings["num_cores" if section else "tp_degree"]),
                dtype=_DTYPES[settings["auto_cast_type" if section else "torch_dtype"]],
                compiler_version=str(settings.get("compiler_version")).partition("+")[0] if section else None,
                checkpoint_id=settings.get("checkpoint_id"),
                checkpoint_revision=settings.get("checkpoint_revision"),
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise SetupError(
                f"{source.name} is an optimum-neuron export, but not of a text-generation model that we "
                f"can read: its settings have a missing or unknown value ({error})",
                "pass the checkpoint that it was exported from.",
            ) from error

    def weights(self, access: HubAccess) -> Source:
        for source in (self.source.inside("checkpoint"), self.source):
            if has_weights(source):
                return source
        fix = "put the original checkpoint into its checkpoint/ folder."
        if not self.checkpoint_id:
            raise SetupError(f"The optimum-neuron export {self.source.name} has no weights", fix)
        try:
            return Source.open(str(self.checkpoint_id), self.checkpoint_revision, access)
        except SetupError as error:
            raise SetupError(
                f"The optimum-neuron export {self.source.name} keeps its weights elsewhere. {error.cause}",
                f"{error.fix} Or {fix}",
            ) from error

    def neffs(self) -> list[str]:
        return [
            f"{COMPILED}/{name}" for name in self.source.inside(COMPILED).names() if name.endswith(".neff")
        ]

    def obstacles(self, model_type: str) -> list[str]:
        """Why the NEFFs cannot match our graphs, whatever the settings."""
        if self.compiler_version is None:
            return ["it was compiled with NxD Inference, not with transformers-neuronx"]
        reasons = [] if self.neffs() else [f"it has no NEFFs in {COMPILED}/"]
        if model_type not in _FAMILIES and self.compiler_version == _COMPILER:
            reasons.append(f"optimum-neuron built {model_type} with graph code of its own")
        if self.compiler_version != _COMPILER:
            reasons.append(
                f"it was compiled by neuronx-cc {self.compiler_version}, and only exports of "
                f"optimum-neuron 0.1.0 (neuronx-cc {_COMPILER}) share our graphs"
            )
        return reasons
