"""Any causal language model, through transformers, with a cache of the model's own kind for each slot."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
import transformers
from loguru import logger
from torch import Tensor

from shard.backends.base import Capabilities, Rows, Span
from shard.backends.cpu.widening import InFloat32
from shard.backends.guard import check_prompts, check_spans
from shard.checkpoint.architecture import has_own_code
from shard.checkpoint.pretrained import load_expanded
from shard.checkpoint.spec import ModelSpec
from shard.checkpoint.tensors import require_tensors
from shard.config import ShardConfig
from shard.system.files import some
from shard.types import SetupError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by family and version
_PROBE = (11, 23, 37, 41, 53)
_SCORE_PIECE_BYTES = 8 << 20
_ROUNDING = 1e-3  # in float32, as a share of the logits' spread
_IN_A_LAYER = re.compile(r"(?P<stack>.+?)\.(?P<number>\d+)\..+\.(weight|bias)")
_NO_PART_IN_TEXT = re.compile(r"\.(attn|attention)\.bias$|cross_?att|encoder_attn")  # a mask, or an encoder's
_BEFORE_VERSION_5 = int(transformers.__version__.partition(".")[0]) < 5


@dataclass
class _History:
    tokens: list[int]
    cache: object = None  # covers all the tokens, if there is one


class PlainBackend:
    """A Backend."""

    def __init__(self, config: ShardConfig, spec: ModelSpec) -> None:
        _check_positions(config, spec)
        self._model = _from_pretrained(config, spec)
        self._arguments = set(inspect.signature(self._model.forward).parameters)
        self._cache_argument = next((name for name in _CACHE_NAMES if name in self._arguments), None)
        self._histories: dict[int, _History] = {}
        self._rope_switches = _rope_switches(spec)
        self._dynamic_ropes = [
            module for module in self._model.modules() if "dynamic" in str(getattr(module, "rope_type", ""))
        ]
        self._passes_positions = False
        with torch.inference_mode():
            self.capabilities = Capabilities.of(config, self._call([0], 0).logits.shape[-1])
            probe = [token % self.capabilities.vocab_size for token in _PROBE]
            self._choose_positions(probe)
            if fault := self._cache_fault(probe):
                logger.warning(f"Every step will recompute its whole sequence, which is slow: {fault}")
                self._cache_argument = None

    def warmup(self) -> None:
        self.prefill([Span(0, 0, [0])])
        self.decode([Span(0, 1, [0])])
        for slot in range(self.capabilities.slots):
            self.release(slot)

    def prefill(self, spans: Sequence[Span]) -> Rows:
        check_prompts(spans, self.capabilities)
        self._check(spans)
        return self._last_logits(spans).float().numpy()

    def decode(self, spans: Sequence[Span]) -> Rows:
        for slot, _, tokens in spans:
            if len(tokens) != 1:
                raise ValueError(f"a decode writes one token into slot {slot}, not {len(tokens)}")
        check_spans(spans, self.capabilities)
        self._check(spans)
        return self._last_logits(spans).float().numpy()

    @torch.inference_mode()
    def score(self, span: Span) -> Iterator[Rows]:
        """The body runs once. Then each piece of its output replaces that of a one-token call, so that
        whatever the model does after its head (a scale, a cap) is done too."""
        check_prompts([span], self.capabilities)
        self._check([span])
        piece_rows = max(16, _SCORE_PIECE_BYTES // (4 * self.capabilities.vocab_size) // 16 * 16)
        seen = []

        def keep(states: Tensor) -> Tensor:
            seen.append(states)
            return states[:, -1:]

        with self._head_input(keep):
            logits = self._write(span)
        if len(logits) == len(span.tokens):  # one token, or a model that does not call its head as a module
            yield from (piece.float().numpy() for piece in logits.split(piece_rows))
            return
        for piece in seen[0].split(piece_rows, dim=1):
            yield self._logits_of(piece).float().numpy()

    def release(self, slot: int) -> None:
        self._histories.pop(slot, None)

    def _check(self, spans: Sequence[Span]) -> None:
        vocab_size = self.capabilities.vocab_size
        for slot, start, tokens in spans:
            if start > (held := len(self._histories.get(slot, _History([])).tokens)):
                raise ValueError(f"slot {slot} holds {held} tokens, not {start}")
            if min(tokens) < 0 or max(tokens) >= vocab_size:
                raise ValueError(f"a token for slot {slot} is outside the vocabulary of {vocab_size}")

    @torch.inference_mode()
    def _last_logits(self, spans: Sequence[Span]) -> Tensor:
        with self._head_input(lambda states: states[:, -1:]):
            return torch.stack([self._write(span)[-1] for span in spans])

    def _write(self, span: Span) -> Tensor:
        history = self._histories.get(span.slot) or _History([])
        tokens = [*history.tokens[: span.start], *span.tokens]
        # Recurrent states and sliding windows cannot be wound back, so they are built again.
        cache = history.cache if span.start == len(history.tokens) else None
        if any(span.start <= length < len(tokens) for length in self._rope_switches):
            cache = None
        output = self._call(tokens, 0 if cache is None else span.start, cache)
        caches = (output[name] for name in _CACHE_NAMES if self._cache_argument and name in output)
        self._histories[span.slot] = _History(tokens, next(caches, None))
        return output.logits[0]

    def _call(self, tokens: list[int], start: int, cache: object = None) -> "transformers.utils.ModelOutput":
        positions = torch.arange(start, len(tokens))
        offered = {
            "cache_position": positions,
            "use_cache": self._cache_argument is not None,
            "return_dict": True,
        }
        if self._passes_positions:
            offered["position_ids"] = positions[None]
        if self._cache_argument == "past_key_values":
            offered["attention_mask"] = torch.ones(1, len(tokens), dtype=torch.long)
        arguments = {name: value for name, value in offered.items() if name in self._arguments}
        if self._cache_argument and cache is not None:
            arguments[self._cache_argument] = cache
        for rope in self._dynamic_ropes:
            _forget_length(rope)
        return self._model(input_ids=torch.tensor([tokens[start:]]), **arguments)

    def _logits_of(self, states: Tensor) -> Tensor:
        with self._head_input(lambda _: states):
            return self._call([0], 0).logits[0]

    @contextmanager
    def _head_input(self, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
        head = self._model.get_output_embeddings() or torch.nn.Identity()
        with head.register_forward_pre_hook(lambda _, inputs: (replace(inputs[0]), *inputs[1:])):
            yield

    def _choose_positions(self, tokens: list[int]) -> None:
        """Some models (Bamba) must be told their positions, and some (RoBERTa) number them their own way."""
        expected = self._call(tokens, 0).logits
        self._passes_positions = True
        try:
            self._passes_positions = torch.equal(self._call(tokens, 0).logits, expected)
        except Exception:  # the model's code may raise anything
            self._passes_positions = False

    def _cache_fault(self, tokens: list[int]) -> str | None:
        """Some models need a cache that only `generate` can make; the others must show that theirs works."""
        try:
            self._continue(tokens[:2], 1)
            if self._histories[0].cache is None:
                return "the model returns no cache"
            # In 16 bits, rounding moves the logits as far as a faulty cache does.
            with InFloat32():
                expected = self._last_logits([Span(0, 0, tokens)])
                gaps = [self._continue(tokens, start) - expected for start in (1, len(tokens) - 2)]
        except Exception as error:  # the model's code may raise anything
            return f"the model's cache fails with {error!r}"
        finally:
            self.release(0)
        # By the spread, since some models add to all logits a large amount that changes no probability.
        if not all(gap.std() <= _ROUNDING * expected.std() for gap in gaps):
            return "the model's cache changes its logits"
        return None

    def _continue(self, tokens: list[int], start: int) -> Tensor:
        """The last logits, where the tokens from `start` on come one at a time."""
        logits = self._last_logits([Span(0, 0, tokens[:start])])
        for position in range(start, len(tokens)):
            logits = self._last_logits([Span(0, position, [tokens[position]])])
        return logits


def _rope_switches(spec: ModelSpec) -> set[int]:
    """Lengths past which LongRoPE may turn every key anew. Versions differ on where they read it."""
    if not spec.rope_scaling or "long_factor" not in spec.rope_scaling:
        return set()
    lengths = [settings.get("original_max_position_embeddings") for settings in (spec.raw, spec.rope_scaling)]
    return set(filter(None, [*lengths, spec.max_positions]))


def _forget_length(rope: torch.nn.Module) -> None:
    """Dynamic RoPE keeps the frequencies of the longest sequence so far, which may be another request."""
    for name in list(vars(rope)):
        if name.endswith("max_seq_len_cached"):
            setattr(rope, name, 0)


def _check_positions(config: ShardConfig, spec: ModelSpec) -> None:
    """Rotary positions go on for ever, but a table of positions ends."""
    rotary = spec.architecture or any(name.startswith("rope_") for name in spec.raw)
    if not rotary and spec.max_positions and config.max_total_tokens > spec.max_positions:
        raise SetupError(
            f"Slots of {config.max_total_tokens} tokens exceed the model's {spec.max_positions} positions",
            f"pass --max-total-tokens {spec.max_positions} or less.",
        )


def _from_pretrained(config: ShardConfig, spec: ModelSpec) -> "transformers.PreTrainedModel":
    transformers.logging.disable_progress_bar()
    source = {"trust_remote_code": config.trust_remote_code}
    dtype = {"torch_dtype" if _BEFORE_VERSION_5 else "dtype": getattr(torch, config.dtype)}
    # transformers' default attention leaves out a soft cap on the scores and, in version 4, GPT-2's scales.
    changes_scores = (
        spec.raw.get("attn_logit_softcapping")
        or spec.raw.get("scale_attn_by_inverse_layer_idx")
        or spec.raw.get("scale_attn_weights") is False
    )
    eager = {"attn_implementation": "eager"} if changes_scores else {}
    try:
        settings = transformers.AutoConfig.from_pretrained(config.model_dir, **source)
        if _BEFORE_VERSION_5 and "rope_parameters" in spec.raw:  # which it would silently ignore
            settings.rope_theta, settings.rope_scaling = spec.rope_theta, spec.rope_scaling
        loader, options = transformers.AutoModelForCausalLM, {"output_loading_info": True, **eager}
        if spec.is_quantised:
            folder, served = Path(config.model_dir), getattr(torch, config.dtype)
            model, report = load_expanded(
                loader, folder, settings, served, config.trust_remote_code, **options
            )
        else:
            model, report = loader.from_pretrained(
                config.model_dir, config=settings, use_safetensors=True, **source, **dtype, **options
            )
    except SetupError:
        raise
    except Exception as error:  # the model's code may raise anything
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            fix = "read the model's code, and pass --trust-remote-code if you trust it."
        else:
            fix = "check that the checkpoint is a whole causal language model, or upgrade transformers."
        raise SetupError(
            f"transformers {transformers.__version__} cannot load {config.model_dir}: {cause}", fix
        ) from error
    require_tensors(sorted(report["missing_keys"]), config.model_dir)  # transformers made them up
    is_own = config.trust_remote_code and has_own_code(spec)  # which knows what it leaves out
    if not is_own and (unused := sorted(_left_out_of_layers(model, report["unexpected_keys"], spec))):
        raise SetupError(
            f"The weights in {config.model_dir} hold {some(unused)}, which the {spec.model_type} model in "
            "its config.json would leave out",
            "use the config.json that was saved with these weights.",
        )
    # transformers leaves tensors mapped from their file, where they would change if it were overwritten.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return model.eval()


def _left_out_of_layers(model: torch.nn.Module, unexpected: Iterable[str], spec: ModelSpec) -> Iterator[str]:
    """Those that belong in the model's own layers, and not to a vision tower or another head."""
    stacks = {
        name: len(module)
        for whole in (model, model.base_model)
        for name, module in cast(torch.nn.Module, whole).named_modules()
        if isinstance(module, torch.nn.ModuleList)
    }
    # Layers that predict further tokens, as DeepSeek's do, are stored after the last and only draft.
    has_drafts = any(value for key, value in spec.raw.items() if "nextn" in key or "mtp" in key)
    for name in unexpected:
        found = _IN_A_LAYER.fullmatch(name)
        if not found or found["stack"] not in stacks or _NO_PART_IN_TEXT.search(name):
            continue
        if int(found["number"]) < stacks[found["stack"]] or not has_drafts:
            yield name
