"""The product by bfloat16 dot products: with the real instruction where there is one, else a stand-in."""

import re

import numpy as np
import pytest
import torch
from llvmlite import ir

from shard.backends.base import ForwardSpan
from shard.backends.cpu import linear
from shard.backends.cpu.kernels import product
from shard.backends.cpu.kernels.language import Floats, call
from shard.backends.cpu.kernels.product import PairPanels
from shard.backends.cpu.kernels.runtime import can_compile, optimised
from shard.backends.cpu.linear import PairLinear
from tests.backends.adapter_contract import AdapterDriver, run_mixed_batch
from tests.backends.contract import Driver, run_random_forwards
from tests.support.adapters import three_adapters
from tests.support.cpu import cpu_backend, needs_x86
from tests.support.models import featured_model

pytestmark = needs_x86
TOLERANCE = 0.4  # of bfloat16, on tiny random models


def portable_pairs(total, left, right):
    """vdpbf16ps as Intel describes it: a fused step for the odd halves and then one for the even ones, with
    denormals taken and given as zero. It is a function of its own, which keeps compiling short."""
    module, vector = total.code.module, total.value.type
    if "pairs" not in module.globals:
        function = ir.Function(module, ir.FunctionType(vector, [vector] * 3), "pairs")
        function.attributes.add("noinline")
        code = ir.IRBuilder(function.append_basic_block())
        result, *pairs = (Floats(code, each).bits() for each in function.args)

        def every(number):
            return ir.Constant(result.type, [number] * vector.count)

        def flushed(bits):
            is_tiny = code.icmp_unsigned("==", code.and_(bits, every(0x7F800000)), every(0))
            return code.bitcast(code.select(is_tiny, code.and_(bits, every(-1 << 31)), bits), vector)

        for half in (lambda x: code.and_(x, every(-1 << 16)), lambda x: code.shl(x, every(16))):
            operands = [*(flushed(half(each)) for each in pairs), flushed(result)]
            result = Floats(code, call(code, "llvm.fma.v16f32", vector, operands)).bits()
        code.ret(flushed(result))
    return Floats(total.code, total.code.call(module.globals["pairs"], [total.value, *left._both(right)]))


def stand_in(monkeypatch):
    monkeypatch.setattr(Floats, "plus_pairs", portable_pairs)
    monkeypatch.setattr(product, "can_compile", lambda _: True)


@pytest.fixture
def pairs(monkeypatch):
    monkeypatch.setattr(linear, "has_only_dot_products", lambda: True)
    if not can_compile("avx512bf16"):
        stand_in(monkeypatch)


def paired(folder, **fields):
    backend = cpu_backend(folder, dtype="bfloat16", **fields)
    assert type(backend.ends.products["head"]) is PairLinear
    return backend


@pytest.mark.parametrize("processor", ["znver4", "sapphirerapids"])
def test_each_height_compiles_to_a_tight_loop_with_its_sums_in_registers(processor):
    module, machine = optimised(processor, "", product.product, torch.float32, 16, Floats.plus_pairs)
    loops = re.finditer(
        r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", machine.emit_assembly(module), re.MULTILINE
    )
    bodies = [loop[2] for loop in loops if "vdpbf16ps" in loop[2]]
    sums = [len(set(re.findall(r"vdpbf16ps.*(%zmm\d+)\n", body))) for body in bodies]
    assert sorted(sums) == [6, 6, 8, 8, 10, 12, 14, 16]
    for body, count in zip(bodies, sums, strict=True):
        assert body.count("vdpbf16ps") == count
        assert not re.search(r"vmov\w+\t%[xyz]mm", body)  # neither a spill nor a copy
        assert body.count("\n") <= 2 * count + 24


@pytest.mark.usefixtures("pairs")
def test_products_of_any_shape_match_torch_s_on_rounded_rows():
    for outputs, inputs in [(1, 1), (37, 21), (230, 64)]:
        weight = torch.randn(outputs, inputs).bfloat16()
        panels = PairPanels(weight)
        assert torch.equal(panels.rows(torch.arange(outputs)), weight)
        x, bias = torch.randn(21, inputs + 2)[:, 1:-1], torch.randn(outputs)
        whole = panels.multiply(x, bias)
        torch.testing.assert_close(whole, x.bfloat16().float() @ weight.float().T + bias, rtol=0, atol=5e-5)
        for rows in range(1, 10):
            assert torch.equal(panels.multiply(x[:rows], bias), whole[:rows])


def test_the_stand_in_equals_the_instruction_or_else_that_is_refused(monkeypatch):
    weight, x = torch.randn(40, 64), torch.randn(9, 64) * torch.logspace(-40, 0, 9)[:, None]
    if not can_compile("avx512bf16"):
        assert "AVX512-BF16" in linear._fault(PairLinear, torch.float32)
        return
    real = PairPanels(weight).multiply(x)
    stand_in(monkeypatch)
    torch.testing.assert_close(PairPanels(weight).multiply(x), real, rtol=0, atol=1e-37)


@pytest.mark.usefixtures("pairs")
@pytest.mark.parametrize("name", ["qwen2", "gemma2", "arcee"])
def test_families_stay_close_to_transformers(name):
    folder = featured_model(name)
    run_random_forwards(Driver(paired(folder), folder, TOLERANCE), seed=4, steps=12)


@pytest.mark.usefixtures("pairs")
def test_adapters_take_the_rounded_rows():
    folder = featured_model("llama")
    run_mixed_batch(AdapterDriver(paired(folder, lora_adapters=three_adapters(folder)), folder, TOLERANCE))


@pytest.mark.usefixtures("pairs")
def test_a_tied_model_s_logits_do_not_depend_on_their_company(tiny_model):
    folder = tiny_model(tie_word_embeddings=True)
    driver = Driver(paired(folder), folder, TOLERANCE)
    _, together = driver.forward(driver.piece(1, 9), driver.piece(0, 20))
    driver.verify()
    *first, last = driver.held[0]
    driver.backend.forward([ForwardSpan(2, 0, first)])
    np.testing.assert_array_equal(
        driver.backend.forward([ForwardSpan(2, 19, [last], is_step=True)])[0], together
    )
