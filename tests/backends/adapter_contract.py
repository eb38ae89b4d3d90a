"""What every back end that serves adapters passes, with peft as the oracle.

Subclass `AdapterContract` and supply the fixtures of the main contract. The back end must have been given
`lora_adapters=three_adapters(model_dir)`.
"""

import numpy as np
import pytest

from shard.backends.base import ForwardSpan
from tests.backends.contract import SLOTS, TOLERANCE, Driver
from tests.support.adapters import ADAPTERS, adapter_oracle, three_adapters


class AdapterDriver(Driver):
    """Sends each slot's spans under the adapter in `chosen`, and checks their rows against its oracle."""

    def __init__(self, backend, model_dir, tolerance=TOLERANCE):
        super().__init__(backend, model_dir, tolerance)
        self.oracles = [self.oracle, *(adapter_oracle(model_dir, f) for _, f in three_adapters(model_dir))]
        self.chosen = {0: 2, 1: 0, 2: 3, 3: 1}  # slot -> adapter
        self._rows = [[] for _ in self.oracles]

    def forward(self, *spans):
        logits = super().forward(*(span._replace(adapter=self.chosen[span.slot]) for span in spans))
        for span in spans:
            self._rows[self.chosen[span.slot]] += [self._unchecked.pop(0) for _ in range(span.wanted)]
        return logits

    def verify(self):
        assert any(self._rows), "nothing was computed"
        for oracle, rows in zip(self.oracles, self._rows, strict=True):
            if rows:
                self.oracle, self._unchecked = oracle, rows
                super().verify()
        self._rows = [[] for _ in self.oracles]


def run_mixed_batch(driver):
    """Three adapters and the base share prompts, steps, and steps with drafts."""
    drafts = min(3, driver.backend.capabilities.max_drafts)
    driver.forward(driver.piece(2, 9), driver.piece(0, 17), driver.piece(3, 1), driver.piece(1, 6))
    driver.forward(driver.piece(0, 5), driver.piece(1, 3, wanted=0), driver.piece(3, 20))
    driver.forward(*map(driver.step, (3, 1, 0, 2)))
    driver.forward(driver.step(2, drafts), driver.step(1, drafts), driver.step(3), driver.step(0, drafts))
    driver.forward(driver.step(1))
    driver.forward(driver.step(3), driver.step(2))
    driver.verify()


def put(backend, place, folder):
    for write in backend.read_adapter(place, str(folder)):
        write()


def rearrange(backend, model):
    """It starts with the widest adapter in every place, so each has something to leave behind."""
    for place, (_, folder) in reversed(list(enumerate(three_adapters(model), 1))):
        for write in backend.vacate(place):
            write()
        put(backend, place, folder)
    run_mixed_batch(AdapterDriver(backend, model))


def widest(model):
    return tuple((name, three_adapters(model)[0][1]) for name in "xyz")


class AdapterContract:
    @pytest.fixture
    def driver(self, backend, model_dir):
        yield AdapterDriver(backend, model_dir)
        for slot in range(SLOTS):
            backend.release(slot)

    def test_capabilities_name_the_adapters_in_order(self, driver):
        assert driver.backend.capabilities.adapters == tuple(ADAPTERS)

    def test_each_adapter_changes_the_logits_by_far_more_than_the_tolerance(self, driver):
        base, *adapted = (oracle.logits(range(5, 15)) for oracle in driver.oracles)
        assert all(np.abs(logits - base).max() > 100 * TOLERANCE for logits in adapted)

    def test_three_adapters_and_the_base_share_a_batch(self, driver):
        driver.backend.warmup()
        run_mixed_batch(driver)

    def test_requests_apart_in_a_batch_share_an_adapter(self, driver):
        driver.chosen = {0: 1, 1: 3, 2: 1, 3: 3}
        run_mixed_batch(driver)

    def test_prompt_logits_come_from_the_adapter(self, driver):
        driver.forward(driver.piece(3, 12, wanted=12))
        driver.verify()

    def test_a_slot_passes_from_one_adapter_to_another(self, driver):
        for adapter in (1, 0, 2):
            driver.chosen[0], driver.held[0] = adapter, []
            driver.forward(driver.piece(0, 11))
            driver.forward(driver.step(0))
        driver.verify()

    def test_a_shared_prefix_continues_under_its_adapter(self, driver):
        driver.chosen[1] = driver.chosen[3]
        driver.forward(driver.piece(3, 20))
        driver.share(3, 1, 16)
        driver.forward(driver.piece(1, 4))
        driver.forward(driver.step(1), driver.step(3))
        driver.verify()

    @pytest.mark.parametrize("adapter", [-1, len(ADAPTERS) + 1])
    def test_an_unknown_adapter_is_refused_and_changes_nothing(self, driver, adapter):
        driver.forward(driver.piece(0, 5))
        with pytest.raises(ValueError, match="adapter"):
            driver.backend.forward([ForwardSpan(0, 4, [7]), ForwardSpan(1, 0, [7], adapter=adapter)])
        driver.forward(driver.step(0))
        driver.verify()
