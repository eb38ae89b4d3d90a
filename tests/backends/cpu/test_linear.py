import sys

import pytest
import torch

from shard.backends.cpu import linear
from shard.backends.cpu.linear import (
    Linear,
    PackedLinear,
    PairLinear,
    PanelLinear,
    WideningLinear,
    fastest_linear,
)
from tests.backends.contract import Driver, run_random_schedule
from tests.support.cpu import cpu_backend, needs_x86, stored_as


def missing_operator(*_):
    raise AttributeError("no such operator")


FAULTS = {
    "no such operator": ("__init__", missing_operator),
    "results differ": ("plus", lambda _, x, other: other),
}


@needs_x86
def test_this_stack_has_every_fast_product(monkeypatch):
    assert fastest_linear("float32", stored_in_16_bits=False) == (PackedLinear, torch.float32)
    assert fastest_linear("float32", stored_in_16_bits=True) == (PanelLinear, torch.float32)
    monkeypatch.setitem(sys.modules, "shard.backends.cpu.kernels.product", None)  # as without llvmlite
    assert fastest_linear("float32", stored_in_16_bits=True) == (WideningLinear, torch.float32)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
@pytest.mark.parametrize("native", [True, False])
def test_rows_stay_in_16_bits_only_with_instructions_for_them(monkeypatch, name, native):
    monkeypatch.setattr(linear, "has_instructions", lambda asked: native and asked == name)
    monkeypatch.setattr(linear, "has_only_dot_products", lambda: False)
    monkeypatch.setattr(linear, "_fault", lambda kind, dtype: None)
    expected = (PackedLinear, getattr(torch, name)) if native else (PanelLinear, torch.float32)
    assert fastest_linear(name, stored_in_16_bits=True) == expected


def test_dot_products_serve_only_a_decoder_in_bfloat16_and_only_if_they_pass(monkeypatch):
    monkeypatch.setattr(linear, "has_instructions", lambda asked: asked == "bfloat16")
    monkeypatch.setattr(linear, "has_only_dot_products", lambda: True)
    monkeypatch.setattr(linear, "_fault", lambda kind, dtype: None)
    kinds = [fastest_linear(name, True)[0] for name in ("bfloat16", "float16", "float32")]
    assert kinds == [PairLinear, PanelLinear, PanelLinear]
    assert fastest_linear("bfloat16", True, decodes=False)[0] is PackedLinear
    monkeypatch.setattr(linear, "_fault", lambda kind, dtype: "it differs" if kind is PairLinear else None)
    assert fastest_linear("bfloat16", True) == (PackedLinear, torch.bfloat16)


@needs_x86
@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.parametrize(
    ("broken", "used"),
    [
        ([PanelLinear], WideningLinear),
        ([PanelLinear, WideningLinear], PackedLinear),
        ([PanelLinear, WideningLinear, PackedLinear], Linear),
    ],
)
def test_broken_private_operators_are_replaced(tiny_model, tmp_path, monkeypatch, logs, reason, broken, used):
    for kind in broken:
        monkeypatch.setattr(kind, *FAULTS[reason])
    folder = stored_as(torch.bfloat16, tiny_model(attention_bias=True, mlp_bias=True), tmp_path)
    backend = cpu_backend(folder)
    assert type(backend.layers[0].products["down"]) is used
    assert any(reason in message for message in logs)
    run_random_schedule(Driver(backend, folder), seed=5, steps=20)


@needs_x86
@pytest.mark.parametrize("size", [0, 1e-12, 1e-3, 1, 1e9])
def test_widening_keeps_bfloat16_weights_far_outside_float16_s_range(size):
    generator = torch.Generator().manual_seed(0)
    weight = size * torch.randn(37, 21, generator=generator) * torch.logspace(0, -6, 21)
    weight = weight.bfloat16()
    widening = WideningLinear(torch.float32, weight.clone())
    kept = widening.apply(torch.eye(21)).T
    assert (kept - weight).abs().max() <= 2**-39 * weight.abs().max()
    assert torch.equal(kept[:, :12], weight[:, :12].float())
    assert torch.equal(widening.plus(torch.eye(21), torch.zeros(21, 37)).T, kept)


@needs_x86
@pytest.mark.parametrize("damage", [torch.inf, -torch.inf, torch.nan])
def test_widening_does_not_hide_a_weight_that_is_not_finite(damage):
    weight = torch.ones(5, 7)
    weight[2, 3] = damage
    widening = WideningLinear(torch.float32, weight)
    assert not widening.apply(torch.ones(1, 7))[0, 2].isfinite()
    assert not widening.plus(torch.ones(1, 7), torch.ones(1, 5))[0, 2].isfinite()
