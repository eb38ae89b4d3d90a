import pytest
import transformers

from shard.backends.base import Span
from shard.backends.cpu.plain import PlainModel
from shard.types import SetupError
from tests.backends.contract import Driver, run_random_schedule
from tests.support.cpu import cpu_backend, edited_model
from tests.support.models import FAMILIES, oracle

SMALL = {"hidden_size": 32, "num_hidden_layers": 2}
MODELS = {
    "gpt2": {},
    "mixtral": {"sliding_window": 10},
    "opt": {},
    "bloom": {},
    "llama": {"hidden_act": "gelu"},
    "cohere": {**FAMILIES["llama"], "logit_scale": 0.5},  # scales what its head returns
    "gemma2": {**FAMILIES["llama"], "head_dim": 12, "sliding_window": 8, "attn_logit_softcapping": None},
    "mamba": {**SMALL, "state_size": 4},
    "rwkv": {**SMALL, "context_length": 64},
    "openai-gpt": FAMILIES["gpt2"],  # has no cache
}
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "doubled"

class Doubled(LlamaForCausalLM):
    config_class = Config

    def forward(self, input_ids):
        output = super().forward(input_ids)
        output.logits = 2 * output.logits
        return output
"""


def plain(model_dir, **fields):
    backend = cpu_backend(model_dir, **fields)
    assert isinstance(backend.model, PlainModel)
    return Driver(backend, model_dir)


@pytest.mark.parametrize("family", MODELS)
def test_other_families_match_transformers(tiny_model, logs, family):
    driver = plain(tiny_model(family, **MODELS[family]))
    driver.score(0, 20)
    run_random_schedule(driver, seed=6, steps=15)
    # In transformers 4, these two have caches that only `generate` can drive.
    if family not in ("gemma2", "mamba") or not transformers.__version__.startswith("4."):
        assert any("recompute" in message for message in logs) == (family == "openai-gpt")


@pytest.mark.parametrize("fault", ["changes its logits", "fails with"])
def test_a_faulty_cache_is_not_used(tiny_model, monkeypatch, logs, fault):
    forward = transformers.GPT2LMHeadModel.forward

    def faulty(self, input_ids, past_key_values=None, use_cache=None):
        if past_key_values is not None and fault == "fails with":
            raise IndexError("no room")
        return forward(self, input_ids, use_cache=use_cache)

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", faulty)
    run_random_schedule(plain(tiny_model("gpt2")), seed=7, steps=10)
    assert any(fault in message for message in logs)


def test_rope_settings_written_by_transformers_5_count_in_any_version(tiny_model, tmp_path):
    rope = {"rope_type": "default", "rope_theta": FAMILIES["mixtral"]["rope_theta"]}
    folder = edited_model(tiny_model("mixtral"), tmp_path, rope_theta=None, rope_parameters=rope)
    run_random_schedule(Driver(cpu_backend(folder), tiny_model("mixtral")), seed=8, steps=5)


def test_a_model_s_own_code_runs_when_trusted(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # restores sys.path, which transformers extends
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Doubled"}
    folder = edited_model(tiny_model(), tmp_path, model_type="doubled", auto_map=classes)
    (folder / "own.py").write_text(REMOTE_CODE)
    logits = cpu_backend(folder, trust_remote_code=True).prefill([Span(0, 0, [5, 6, 7])])
    assert logits[0] == pytest.approx(2 * oracle(tiny_model()).logits([5, 6, 7])[-1], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_layer": 3}, "lacks transformer.h.2"),
        ({"n_positions": 63}, "--max-total-tokens 63"),
        ({"model_type": "unheard-of"}, "cannot load .*unheard-of"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code"),
    ],
)
def test_a_model_that_cannot_be_served_is_named(tiny_model, tmp_path, settings, message):
    with pytest.raises(SetupError, match=message):
        cpu_backend(edited_model(tiny_model("gpt2"), tmp_path, **settings))
