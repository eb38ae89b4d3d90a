"""A checkpoint's own Python code. It is never passed over where transformers would run it."""

import re
from typing import Any

from shard.checkpoint.architecture import has_own_code, transformers_lists
from shard.checkpoint.spec import ModelSpec
from shard.types import SetupError


def check_own_code(spec: ModelSpec, where: str, trusted: bool, can_run: bool = False) -> None:
    """`can_run`: whether transformers would load the model."""
    mapped = spec.raw.get("auto_map") or {}
    own = [str(mapped[name]) for name in (*spec.task.loaders, "AutoConfig") if name in mapped]
    if not own or (trusted and can_run and has_own_code(spec)):
        return
    plain = f"a plain {spec.model_type}"
    on_cpu = "use --backend cpu --trust-remote-code to run that code, or "
    run_it = on_cpu if spec.task.generates and has_own_code(spec) else ""
    if trusted:
        raise SetupError(
            f"--trust-remote-code asks for the own code of {where} ({own[0]}), which cannot run here",
            f"{run_it}leave out --trust-remote-code if the model computes as {plain} does.",
        )
    # Many models carry a copy of their family's code, from before transformers had it.
    family = re.sub(r"[^a-z0-9]|text$", "", spec.model_type)
    for entry in own:
        name = entry.rpartition(".")[2]
        is_stock = name.lower().startswith(f"{family}for") or transformers_lists("modeling", name)
        if name in (spec.raw.get("architectures") or ()) and not is_stock:
            raise SetupError(
                f"{where} was saved by a class of its own ({entry}), and would be served as {plain}",
                f"{run_it}remove auto_map from its config.json if it computes as {plain} does.",
            )


def own_tokenizer_class(settings: dict[str, Any], where: str, trusted: bool) -> str | None:
    """The class in tokenizer_config.json that has to be run to learn what the tokenizer does, if any."""
    mapped = settings.get("auto_map")
    listed = mapped.get("AutoTokenizer") if isinstance(mapped, dict) else mapped  # the slow one and the fast
    own = [str(entry) for entry in (listed if isinstance(listed, list) else [listed]) if entry]
    if not own or trusted:
        return own[-1] if own else None
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    is_own = any(entry.removesuffix("Fast").endswith(f".{name}") for entry in own)
    if is_own and not any(transformers_lists("tokenization", name + end) for end in ("", "Fast")):
        raise SetupError(
            f"The tokenizer of {where} needs its own Python code ({own[-1]})",
            "read that code, then pass --trust-remote-code. If tokenizer.json alone does the same, remove "
            "auto_map from tokenizer_config.json instead.",
        )
    return None
