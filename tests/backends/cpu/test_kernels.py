import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from shard.backends.base import ForwardSpan
from shard.backends.cpu import decoder, linear
from shard.backends.cpu.kernels.product import Panels
from shard.backends.cpu.kernels.runtime import Call, compiled, run, table_of
from shard.backends.cpu.linear import PanelLinear
from tests.backends.contract import Driver, run_random_forwards
from tests.support.cpu import cpu_backend, needs_x86, rewrite, stored_as
from tests.support.models import FEATURED, VOCAB_SIZE, featured_model
from tests.support.recent_models import RECENT

pytestmark = needs_x86
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def compiled_driver(model_dir, scratch, **fields):
    """A checkpoint in 16 bits gets the kernels even in float32, where the oracle can be matched closely."""
    folder = stored_as(torch.bfloat16, model_dir, scratch)
    backend = cpu_backend(folder, **fields)
    assert isinstance(backend.ends.products["head"], PanelLinear)
    is_usual = backend.model.family not in {"arcee", "mixtral", *(family for family, _ in RECENT.values())}
    assert backend._compiled_step or not is_usual  # other blocks run through torch
    return Driver(backend, folder)


def elementwise(k, dtype, exponential):
    k.integer(), k.integer()
    source, target, count = k.array(), k.array(dtype), k.integer()
    with k.shared_loop(count // 8) as i:
        x = (source + i * 8).load(8)
        (target + i * 8).store(x.exp() if exponential else x)


def through_kernel(x, dtype, exponential):
    y = torch.empty(len(x), dtype=dtype)
    run(table_of([[Call(compiled(elementwise, dtype, exponential), (x, y, len(x)))]]))
    return y


def test_the_exponential_is_as_close_as_float32_allows():
    x = torch.linspace(-87, 88, 80_000)
    assert (through_kernel(x, torch.float32, True) / x.double().exp() - 1).abs().max() < 2e-7
    ends = through_kernel(torch.tensor([-torch.inf, -1e9, 1e9, torch.nan] * 2), torch.float32, True)
    assert ends[:2].max() < 1e-37
    assert ends[2] > 1e38
    assert ends[3].isnan()


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_stores_round_as_torch_does(dtype):
    odd_nan = torch.tensor([-1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    edges = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 3.4e38, -torch.inf, 1e-7])
    x = torch.cat([random(4000) * 100, edges, odd_nan])
    torch.testing.assert_close(through_kernel(x, dtype, False), x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "lanes"), [*((dtype, 8) for dtype in DTYPES), (torch.bfloat16, 16)])
def test_products_of_any_shape_match_torch_s(dtype, lanes):
    for outputs, inputs in [(1, 1), (16, 3), (37, 21), (64, 130), (150, 5)]:
        weight = random(outputs, inputs).to(dtype)
        panels = Panels(weight, lanes)
        assert torch.equal(panels.rows(torch.arange(outputs)), weight)
        for rows in (*range(14), 50):
            x = random(rows, inputs + 2)[:, 1:-1]
            for addend in (None, random(outputs), random(rows, outputs)):
                expected = x @ weight.float().T + (0 if addend is None else addend)
                torch.testing.assert_close(panels.multiply(x, addend), expected, rtol=0, atol=5e-5)


def test_a_product_writes_only_its_own_rows_and_columns():
    weight, x, y = random(21, 5), random(9, 5), torch.ones(9, 40)
    panels = Panels(weight, 8)
    table = table_of([[panels.call(x, y[:, 3:24], y[:, 3:24])]])
    table[0, 2:4] = 2, 4
    run(table)
    expected = torch.ones(9, 40)
    expected[2:6, 3:24] += x[2:6] @ weight.T
    torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("x", [random(3, 6), random(3, 5).double(), random(5, 3).T])
def test_a_product_refuses_rows_that_it_would_misread(x):
    with pytest.raises(ValueError, match="float32 rows of 5"):
        Panels(random(4, 5), 8).multiply(x)


@pytest.mark.parametrize("name", FEATURED)
def test_each_family_matches_transformers(name, tmp_path):
    run_random_forwards(compiled_driver(featured_model(name), tmp_path), seed=5, steps=30)


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_spans_deep_in_a_slot_and_in_several_passes(name, tmp_path, monkeypatch, threads):
    monkeypatch.setattr(decoder, "STEP_ROWS", 7)
    threads(3)
    driver = compiled_driver(featured_model(name), tmp_path, max_input_tokens=150, max_total_tokens=170)
    run_random_forwards(driver, seed=6, steps=20)


@pytest.mark.parametrize(
    ("block_size", "heads"), [(2, 2), (16, 5), (32, 3), (64, 1), (1024, 4)], ids=lambda value: str(value)
)
def test_any_block_size_and_group_of_heads_with_a_window(tiny_model, tmp_path, block_size, heads):
    sizes = {"num_attention_heads": 2 * heads, "num_key_value_heads": 2, "hidden_size": 120, "head_dim": 64}
    shape = {"block_size": block_size, "max_input_tokens": 100, "max_total_tokens": 110}
    driver = compiled_driver(tiny_model("mistral", sliding_window=41, **sizes), tmp_path, **shape)
    for cache in driver.backend.backend.caches.values():
        cache.keys.fill_(np.nan)
        cache.values.fill_(np.nan)
    driver.forward(driver.piece(0, 61), driver.piece(2, 3, 0))
    driver.forward(driver.step(0, 5), driver.piece(2, 97))
    driver.forward(driver.piece(0, 30, 30))
    driver.verify()


def test_logits_do_not_depend_on_the_company_the_pieces_or_the_threads(tmp_path, threads):
    driver = compiled_driver(featured_model("mistral"), tmp_path, dtype="float32")
    driver.forward(driver.piece(1, 4), driver.piece(0, 30), driver.piece(2, 17))
    together = driver.forward(driver.step(2, 3), driver.step(0, 8), driver.piece(1, 9))[4:13]
    threads(3)
    alone = [
        driver.backend.forward([ForwardSpan(3, at, [token])])[0] for at, token in enumerate(driver.held[0])
    ]
    np.testing.assert_array_equal(alone[30:], together)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nothing_left_in_the_cache_reaches_a_request(tmp_path, poison):
    driver = compiled_driver(featured_model("mistral"), tmp_path)
    for cache in driver.backend.backend.caches.values():
        cache.keys.fill_(poison)
        cache.values.fill_(poison)
    driver.prefill({1: 32, 3: 1, 2: 30})
    driver.decode(1, 2, 3, steps=4)
    driver.verify()


@pytest.mark.parametrize("is_step", [False, True], ids=["prompt", "drafts"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_token_that_overflows_shows_and_spoils_nothing_else(tmp_path, monkeypatch, dtype, is_step):
    def damage(tensors):
        tensors["model.embed_tokens.weight"][0] = torch.inf
        return tensors

    monkeypatch.setattr(linear, "has_instructions", lambda _: False)
    folder = rewrite(stored_as(torch.bfloat16, featured_model("llama"), tmp_path), damage)
    driver = Driver(cpu_backend(folder, dtype=dtype), folder)
    driver.tokens = lambda count: [driver.random.randrange(1, VOCAB_SIZE) for _ in range(count)]
    driver.forward(driver.piece(0, 3), driver.piece(1, 3))
    logits = driver.backend.forward([driver.step(1), ForwardSpan(0, 3, [9, 0, 5], 3, is_step)])
    assert np.isnan(logits).any(axis=1).tolist() == [False, False, True, True]


def test_the_compiler_s_pages_are_given_back():
    compiled(elementwise, torch.float16, True)
    sizes = re.findall(r"libllvmlite.*\n(?:.*\n)*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text())
    assert 0 < sum(map(int, sizes)) < 30_000  # of about 90 MB
