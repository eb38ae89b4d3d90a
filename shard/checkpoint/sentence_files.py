"""The files in which sentence-transformers says what surrounds a model: prompts, pooling and further layers.

A servable folder has no folders in it, so there `1_Pooling/config.json` is `1_Pooling.config.json`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from shard.checkpoint.source import Source
from shard.families.settings import Config
from shard.families.value_types import COUNT, OBJECT, SWITCH, TEXT, Kind, check_kinds
from shard.model.readout import Curve, Dense, LayerNorm, Mode, Step, UnitLength, Verdict
from shard.system.files import is_inside, read_json_value
from shard.types import SetupError

MODULES = "modules.json"
SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
SAVE_AGAIN = "save the model again with sentence-transformers."

_OLDER_SETTINGS = [f"sentence_{name}_config.json" for name in ("roberta", "distilbert", "xlm-roberta")]
_MOST_MODULES = 64
_SERVED = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_MODES: tuple[Mode, ...] = get_args(Mode)
_SWITCHES = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_CURVES: dict[str, Curve] = {curve: curve for curve in get_args(Curve)}
_VECTOR = "sentence_embedding"
# Keys of the first module that change speed alone, or that another key implies.
_HARMLESS = ("module_output_name", "unpad_inputs")
_ID = Kind(lambda value: type(value) is int and value >= 0, "a whole number, without quotes or point")
_KINDS = {
    "max_seq_length|truncate_dim|(word_)?embedding_dimension|(in|out)_features|dimension": COUNT,
    "do_lower_case|include_prompt|bias|use_residual|pooling_mode_.*": SWITCH,
    "model_type|default_prompt_name|transformer_task|activation_function": TEXT,
    "modality_config|processing_kwargs": OBJECT,
    "(true|false)_token_id": _ID,
    "prompts": Kind(
        lambda value: (
            isinstance(value, dict) and all(isinstance(each, str | None) for each in value.values())
        ),
        "an object of strings",
    ),
}


@dataclass(frozen=True)
class SentenceFiles:
    names: tuple[str, ...] = ()  # of the files, in the source. Empty for a model that has none
    head: str = "feature-extraction"  # the first module's, or "sequence-classification" or "text-generation"
    max_length: int | None = None
    lowercases: bool = False
    template_variables: Config | None = None  # None unless texts go through the chat template
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    modes: tuple[Mode, ...] = ()
    pooled_size: int | None = None
    pools_prompt: bool = True
    steps: tuple[Step, ...] = ()
    normalises: bool = False  # last of all, which a request may turn off
    kept_dimensions: int | None = None


def flat_name(name: str) -> str:
    return name.replace("/", ".")


def saved_kind(source: Source) -> str | None:
    """The class that saved the model, such as SentenceTransformer or CrossEncoder."""
    return (
        str(source.json(SETTINGS).get("model_type") or "SentenceTransformer") if source.has(MODULES) else None
    )


def read_sentence_files(source: Source) -> SentenceFiles:
    return _Reader(source).read() if source.has(MODULES) else SentenceFiles()


class _Reader:
    def __init__(self, source: Source) -> None:
        self._source, self._names = source, [MODULES]

    def read(self) -> SentenceFiles:
        modules = self._modules()
        files = self._with_prompts(self._transformer())
        for number, (kind, path) in enumerate(modules[1:], 1):
            is_first, is_pooled = number == 1, bool(files.modes)
            if kind == "Pooling" and is_first and files.head == "feature-extraction":
                files = self._pooling(files, self._settings(f"{path}/config.json", required=True))
            elif kind == "LogitScore" and is_first and files.head == "text-generation":
                files = replace(files, steps=(self._verdict(path),))
            elif kind in ("Dense", "LayerNorm", "Normalize") and is_pooled:
                files = replace(files, steps=(*files.steps, self._step(kind, path)))
            else:
                raise self._lack(f"has {kind} after {modules[number - 1][0]}", MODULES)
        if files.steps[-1:] == (UnitLength(),):
            files = replace(files, steps=files.steps[:-1], normalises=True)
        if files.head != "sequence-classification" and not (files.modes or files.steps):
            raise SetupError(
                f"{self._home(MODULES)} ends with no pooling", "add the one that it was trained with."
            )
        return replace(files, names=tuple(dict.fromkeys(self._names)))

    def _modules(self) -> list[tuple[str, str]]:
        """Each one's class and folder."""
        listed = read_json_value(self._source.path(MODULES))
        if not (
            isinstance(listed, list) and 0 < len(listed) <= _MOST_MODULES and all(map(_is_module, listed))
        ):
            raise SetupError(
                f"{self._home(MODULES)} does not list from 1 to {_MOST_MODULES} modules, each with a type "
                "and a path inside the model",
                SAVE_AGAIN,
            )
        modules = []
        for module in listed:
            kind = module["type"].rpartition(".")[2]
            if not module["type"].startswith("sentence_transformers.") or kind not in _SERVED:
                raise SetupError(
                    f"{self._home(MODULES)} has the module {module['type']:.200}, and we have "
                    f"{', '.join(_SERVED)}",
                    "choose a model that has only those.",
                )
            modules.append((kind, module["path"]))
        if modules[0] != ("Transformer", ""):
            raise SetupError(
                f"{self._home(MODULES)} does not begin with the Transformer beside it", SAVE_AGAIN
            )
        return [module for module in modules if module[0] != "Dropout"]

    def _transformer(self) -> SentenceFiles:
        name = next(filter(self._source.has, [TRANSFORMER_SETTINGS, *_OLDER_SETTINGS]), TRANSFORMER_SETTINGS)
        given = self._settings(name)
        head, forms = given.pop("transformer_task", SentenceFiles.head), given.pop("modality_config", {})
        processing = given.pop("processing_kwargs", {})
        variables = processing.pop("chat_template", None) or {}
        files = SentenceFiles(
            head=head,
            max_length=given.pop("max_seq_length", None),
            lowercases=given.pop("do_lower_case", False),
            template_variables=variables if "message" in forms else None,
        )
        wanted = "last_hidden_state" if head == SentenceFiles.head else "logits"
        outputs = [
            form.get("method_output_name") if isinstance(form, dict) else form for form in forms.values()
        ]
        others = {key: value for key, value in given.items() if key not in _HARMLESS} | processing
        if head not in (SentenceFiles.head, "sequence-classification", "text-generation"):
            others["transformer_task"] = head
        others["method_output_name"] = next((each for each in outputs if each != wanted), None)
        if not isinstance(variables, dict) or variables.keys() & {
            "truncation",
            "max_length",
            "restore_suffix",
        }:
            others["chat_template"] = variables
        if key := next((key for key, value in others.items() if value), None):
            raise self._lack(f"sets {key} to {others[key]!r:.200}", name)
        return files

    def _with_prompts(self, files: SentenceFiles) -> SentenceFiles:
        given = self._settings(SETTINGS)
        prompts = {name: text or "" for name, text in given.get("prompts", {}).items()}
        if (default := given.get("default_prompt_name")) is not None and default not in prompts:
            raise SetupError(
                f"{self._home(SETTINGS)} has no prompt {default!r:.200}, which is its default",
                "add that prompt, or set default_prompt_name to null.",
            )
        kept = given.get("truncate_dim")
        return replace(files, prompts=prompts, default_prompt=prompts.get(default, ""), kept_dimensions=kept)

    def _pooling(self, files: SentenceFiles, given: Config) -> SentenceFiles:
        switches = {f"pooling_mode_{key}": mode for key, mode in zip(_SWITCHES, _MODES, strict=True)}
        modes = given.get("pooling_mode") or [mode for key, mode in switches.items() if given.get(key)]
        modes = (modes if isinstance(modes, list) else [modes]) or ["mean"]
        known = (
            *switches,
            "pooling_mode",
            "include_prompt",
            "embedding_dimension",
            "word_embedding_dimension",
        )
        self._refuse_others(given, known)
        if unknown := [mode for mode in modes if mode not in _MODES]:
            raise self._lack(f"pools by {unknown[0]!r:.200}")
        return replace(
            files,
            modes=tuple(modes),
            pooled_size=given.get("embedding_dimension") or given.get("word_embedding_dimension"),
            pools_prompt=given.get("include_prompt", True),
        )

    def _verdict(self, path: str) -> Verdict:
        given = self._settings(f"{path}/config.json", required=True)
        return Verdict(self._required(given, "true_token_id"), given.get("false_token_id"))

    def _step(self, kind: str, path: str) -> Step:
        given = self._settings(f"{path}/config.json", required=kind != "Normalize")
        for key, names in (("module_input_name", [_VECTOR]), ("module_output_name", [_VECTOR, "scores"])):
            if (name := given.pop(key, _VECTOR)) not in names:
                raise self._lack(f"sets {key} to {name!r:.200}")
        if kind == "Normalize":
            return UnitLength()
        if kind == "LayerNorm":
            return LayerNorm(self._required(given, "dimension"), self._weights(path))
        self._refuse_others(
            given, ("in_features", "out_features", "bias", "activation_function", "use_residual")
        )
        function = given.get("activation_function", "torch.nn.Tanh")
        if not function.startswith("torch.") or not (
            curve := _CURVES.get(function.rpartition(".")[2].lower())
        ):
            raise self._lack(f"has the activation {function:.200}")
        inputs, outputs = (self._required(given, key) for key in ("in_features", "out_features"))
        is_biased, is_residual = given.get("bias", True), given.get("use_residual", False)
        return Dense("linear", inputs, outputs, curve, is_biased, is_residual, self._weights(path))

    def _find(self, name: str) -> str | None:
        found = next(filter(self._source.has, (name, flat_name(name))), None)
        self._names += filter(None, [found])
        return found

    def _settings(self, name: str, required: bool = False) -> dict[str, Any]:
        if (found := self._find(name)) is None and required:
            raise self._missing(name)
        given = self._source.json(found) if found else {}
        check_kinds(given, self._home(name), _KINDS)
        return {key: value for key, value in given.items() if value is not None}

    def _weights(self, path: str) -> str:
        if found := self._find(f"{path}/model.safetensors") or self._find(f"{path}/pytorch_model.bin"):
            return found
        raise self._missing(f"{path}/model.safetensors")

    def _required(self, given: Config, key: str) -> int:
        if key not in given:
            raise SetupError(f"{self._home(self._names[-1])} does not give {key}", SAVE_AGAIN)
        return given[key]

    def _refuse_others(self, given: Config, known: Collection[str]) -> None:
        if key := next((key for key, value in given.items() if value and key not in known), None):
            raise self._lack(f"sets {key:.200}")

    def _home(self, name: str) -> str:
        return f"{name} of {self._source.name}"

    def _missing(self, name: str) -> SetupError:
        return SetupError(
            f"{self._source.name} lacks {name}, which its {MODULES} calls for",
            "copy the whole model again, with the folders in it.",
        )

    def _lack(self, what: str, name: str | None = None) -> SetupError:
        """By default, about the file that was read last."""
        return SetupError(
            f"{self._home(name or self._names[-1])} {what}, which we do not implement",
            "choose a model without it.",
        )


def _is_module(entry: object) -> bool:
    path = entry.get("path") if isinstance(entry, dict) and isinstance(entry.get("type"), str) else None
    return path == "" or is_inside(path)
