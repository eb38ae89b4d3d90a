"""Whether a config.json describes a model that generates text, and its form for every transformers."""

import functools
import importlib.metadata
import importlib.util
import re
from pathlib import Path
from typing import Any

from shard.artifact.cache import digest
from shard.checkpoint.spec import ModelSpec, sketch
from shard.checkpoint.weights import NAMED_WEIGHTS
from shard.config import DType
from shard.families.catalogue import FAMILIES, outline, text_config
from shard.families.encoders import ENCODERS
from shard.families.value_types import COUNT, LIST, NUMBER, OBJECT, SWITCH, TEXT, TOKEN_IDS, Kind, check_kinds
from shard.tasks import ANSWER, CLASSIFY, EMBED
from shard.types import SetupError

Config = dict[str, Any]

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "sliding_window"),
    *("ffn_dim", "word_embed_proj_dim", "n_embd", "n_embed", "n_head", "n_inner", "n_layer", "n_positions"),
)
_KINDS = {
    f"model_type|{NAMED_WEIGHTS}": TEXT,
    "architectures": LIST,
    "tie_word_embeddings": SWITCH,
    "rope_theta|rms_norm_eps|layer_norm_epsilon": NUMBER,
    "rope_scaling|rope_parameters|auto_map|quantization_config": OBJECT,
    **TOKEN_IDS,
}
_ROPE_KINDS = {"rope_theta|factor|(low|high)_freq_factor|original_max_position_embeddings": NUMBER}
_FAMILIAR_KINDS = {  # other families give some of these names meanings of their own
    "|".join(_SIZES): COUNT,
    "(attention|mlp|enable)_bias|use_sliding_window|do_layer_norm_before|scale_attn_.*": SWITCH,
    "(attention_|hidden_)?dropout|.*_pdrop": NUMBER,
    "hidden_act|activation_function": Kind(
        lambda name: _is_activation(name), 'an activation that transformers has, such as "silu"'
    ),
}
# The library engine serves these, and takes their sizes from the file. Others may rely on their defaults.
_STATE_THEIR_SIZES = ("llama", "mistral", "mixtral", "qwen2", "gpt2", "opt", "bloom")
# transformers has a causal head for these, which means something only in a model trained with is_decoder.
_ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "electra", "ernie", "big_bird", "rembert")
_OTHER_TASK = re.compile(r"For(MaskedLM|PreTraining|\w+Classification|QuestionAnswering|MultipleChoice)$")
_NO_PART_IN_GRAPHS = re.compile(
    r"_name_or_path|transformers_version|(torch_)?dtype|use_cache|architectures|.*_token_id|.*dropout.*"
    r"|quantization_config"
)


def read_spec(config: Config, where: str) -> ModelSpec:
    """The config's spec, once its values are known to be of the right kinds."""
    if not config.get("model_type"):
        raise SetupError(
            f"config.json of {where} has no model_type", "use the config.json that save_pretrained() writes."
        )
    check_kinds(config, f"config.json of {where}", _KINDS)
    text = text_config(config)
    check_kinds(text, f"text_config in config.json of {where}", _KINDS)
    for section in ("rope_scaling", "rope_parameters"):
        check_kinds(text.get(section) or {}, f"{section} in config.json of {where}", _ROPE_KINDS)
    if text.get("model_type") in (*FAMILIES, *_STATE_THEIR_SIZES):
        check_kinds(text, f"config.json of {where}", _FAMILIAR_KINDS)
    stated = sketch(config)  # with no family's defaults
    for size in ("vocab_size", "hidden_size", "num_layers", "num_heads"):
        if config["model_type"] in _STATE_THEIR_SIZES and not getattr(stated, size):
            raise SetupError(
                f"config.json of {where} does not give the model's {size}",
                "use the config.json that save_pretrained() writes.",
            )
    spec = ModelSpec.from_config(config)
    if spec.architecture is None and not has_own_code(spec):
        outline(config)  # names the malformed value, if the family is one of ours
    return spec


def check_generates_text(spec: ModelSpec, where: str) -> None:
    config = spec.raw
    heads = [str(name) for name in config.get("architectures") or ()]
    if config.get("is_encoder_decoder"):
        kind = "an encoder-decoder"
    elif heads and all(map(_OTHER_TASK.search, heads)):
        kind = f"a {heads[0]}"
    elif spec.model_type in _ENCODERS and not config.get("is_decoder"):
        kind = "an encoder"
    elif spec.architecture:
        return
    elif _transformers_has(spec.model_type) and not _is_causal(spec.model_type) and not has_own_code(spec):
        kind = "no causal language model"
    else:
        return
    task = next((task for task in (ANSWER, CLASSIFY) if task.matches(config)), EMBED)
    has_task = spec.model_type in ENCODERS or (spec.architecture and task is not ANSWER)
    others = f" For {task.title}, use `neuron-shard serve` with --task {task.name}." if has_task else ""
    raise SetupError(
        f"{where} is not a text-generation model: it is {kind} (model_type {spec.model_type})",
        f"choose a decoder-only model such as Llama, Mistral or GPT-2.{others}",
    )


def check_loadable(spec: ModelSpec, where: str, trust_remote_code: bool) -> None:
    """Whether the CPU can run the model, on our own decoder or through the installed transformers."""
    if _is_causal(spec.model_type) or (has_own_code(spec) and trust_remote_code):
        return
    if spec.architecture and not spec.architecture.unimplemented:
        return
    if has_own_code(spec):
        raise SetupError(
            f"{where} needs its own Python code ({spec.raw['auto_map']['AutoModelForCausalLM']})",
            "read that code, then pass --trust-remote-code, best with a fixed --revision.",
        )
    if spec.architecture:
        entries = " and ".join(spec.architecture.unimplemented)
        raise SetupError(
            f"config.json of {where} sets {entries}, which our own decoder does not implement, and "
            f"transformers {importlib.metadata.version('transformers')} cannot run {spec.model_type} instead",
            "choose a model without that setting, or upgrade transformers.",
        )
    saved_by = f", saved by {version}" if (version := spec.raw.get("transformers_version")) else ""
    raise SetupError(
        f"transformers {importlib.metadata.version('transformers')} has no model_type "
        f"{spec.model_type!r} ({where}{saved_by})",
        "upgrade transformers, or choose a model that it knows.",
    )


def has_own_code(spec: ModelSpec) -> bool:
    return "AutoModelForCausalLM" in (spec.raw.get("auto_map") or {})


def stored_dtype(config: Config) -> DType | None:
    name = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    choices: tuple[DType, ...] = ("float32", "bfloat16", "float16")
    return next((choice for choice in choices if choice == name), None)


def portable(config: Config) -> Config:
    """A config that transformers 4 and 5 read alike. 4 would silently lose the RoPE settings of 5."""
    result = {key: value for key, value in config.items() if key not in ("neuron", NAMED_WEIGHTS)}
    if dtype := stored_dtype(config):
        result.pop("dtype", None)
        result["torch_dtype"] = dtype
    if config.get("model_type") == "bloom" and config.get("slow_but_exact"):
        # It is meant to reorder two sums, and transformers then leaves their biases out.
        result["slow_but_exact"] = False
    rope = config.get("rope_parameters") or {}
    if "rope_type" in rope or "rope_theta" in rope:  # otherwise it is per layer type, which only 5 has
        spec = ModelSpec.from_config(config)
        del result["rope_parameters"]
        result |= {"rope_theta": spec.rope_theta, "rope_scaling": spec.rope_scaling}
        family = FAMILIES.get(spec.model_type)
        if family and "rope_parameters" in family.defaults and not spec.rope_scaling:  # null would mean those
            result["rope_scaling"] = rope
        if "partial_rotary_factor" in rope:
            result["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if spec.model_type == "gpt_neox":
            result |= {
                "rotary_emb_base": spec.rope_theta,
                "rotary_pct": rope.get("partial_rotary_factor", 0.25),
            }
    return result


def fingerprint(config: Config) -> str:
    """Equal for the fine-tunes of one model, which can share compiled graphs."""
    return digest({k: v for k, v in portable(config).items() if not _NO_PART_IN_GRAPHS.fullmatch(k)})


# Importing transformers takes seconds, so these read its folder instead.
@functools.cache
def _models_folder() -> Path:
    found = importlib.util.find_spec("transformers")
    if found is None or found.origin is None:
        raise SetupError("transformers is not installed", "install neuron-shard with its dependencies.")
    return Path(found.origin).with_name("models")


def _transformers_has(model_type: str) -> bool:
    return model_type.replace("-", "_") in {path.name for path in _models_folder().iterdir()}


def _is_activation(name: object) -> bool:
    listing = _models_folder().with_name("activations.py")
    return not listing.exists() or f'"{name}":' in listing.read_text(encoding="utf-8")


def transformers_lists(kind: str, name: str) -> bool:
    """Whether its auto classes of a kind, such as "modeling", know a class or a model_type."""
    return f'"{name}"' in _auto_listing(kind)


@functools.cache
def _auto_listing(kind: str) -> str:
    listing = _models_folder() / "auto" / f"{kind}_auto.py"
    return listing.read_text(encoding="utf-8") if listing.exists() else ""


@functools.cache
def _is_causal(model_type: str) -> bool:
    text = _auto_listing("modeling")
    table = re.search(r"^MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = .*?^\)", text, re.MULTILINE | re.DOTALL)
    return table is None or f'("{model_type}",' in re.sub(r"\s", "", table[0])  # in doubt, let it try
