"""doctor's line on speed. Its advice is tested by following it."""

import re

import pytest

from launcher.plan.planner import Planner
from tests.support.checkpoints import config_only
from tests.support.published import LLAMA_3_1_8B, LLAMA_3_3_70B
from tests.support.settings import settings_of

NATIVE = "--neuron-engine native"


@pytest.fixture
def checked(machine, tmp_path):
    def check(config, instance, flags):
        given = settings_of("--model-id", str(config_only(tmp_path / "model", config)), *flags.split())
        made = Planner(given.options(instance_type=instance), "doctor")
        assert (made.failures, made.findings["device memory"].status) == ([], "ok")
        return made

    return check


def speed(made):
    return int(re.match(r"an estimated (\d+) tokens/s", made.findings["speed"].detail)[1])


# On 12 cores the engines differ in their default cores, and with auto in their replicas.
@pytest.mark.parametrize("flags", ["", "--replicas auto"])
def test_the_library_engine_is_told_what_the_native_one_would_gain(flags, checked):
    library = checked(LLAMA_3_1_8B, "inf2.24xlarge", flags)
    pattern = (
        r"(--neuron-engine native) would pool (\d+) tokens where the slots hold 8192, and give about (\d+)"
    )
    advised, pool, promised = re.search(pattern, library.findings["speed"].detail).groups()
    native = checked(LLAMA_3_1_8B, "inf2.24xlarge", f"{flags} {advised}")

    assert (native.config.max_batch_total_tokens, speed(native)) == (int(pool), int(promised))
    assert speed(native) > 2 * speed(library) and "would pool" not in native.findings["speed"].detail


@pytest.mark.parametrize(
    ("flags", "instance"), [("", "inf2.48xlarge"), (f"{NATIVE} --max-total-tokens 8192", "inf2.24xlarge")]
)
def test_smaller_replicas_give_what_is_promised_and_no_smaller_ones_beat_them(flags, instance, checked):
    wide = checked(LLAMA_3_1_8B, instance, flags)
    pattern = r"would beat it: (--replicas \d+ --num-cores \d+) would give about (\d+)"
    advised, promised = re.search(pattern, wide.findings["speed"].detail).groups()
    narrow = checked(LLAMA_3_1_8B, instance, f"{flags} {advised}")

    assert speed(narrow) == int(promised) > 1.2 * speed(wide)
    assert "smaller replicas" not in narrow.findings["speed"].detail


def test_the_native_engine_is_not_advised_where_it_gains_nothing(checked):
    made = checked(LLAMA_3_1_8B, "inf2.xlarge", "--max-batch-size 2 --max-batch-total-tokens 4096")
    assert made.config.engine == "library" and "would pool" not in made.findings["speed"].detail


@pytest.mark.parametrize("flags", ["", "--max-batch-size 32", "--max-batch-size 32 --max-total-tokens 32768"])
def test_default_replicas_are_sized_for_a_pool_and_not_for_slots(flags, checked):
    config = checked(LLAMA_3_1_8B, "inf2.24xlarge", f"{NATIVE} --replicas auto {flags}").config
    assert config.num_cores == 2


def test_the_default_cores_are_listed_ones_where_more_add_hardly_any_pool(checked):
    assert checked(LLAMA_3_1_8B, "inf2.24xlarge", NATIVE).config.num_cores == 8


def test_they_are_not_advised_where_they_do_not_fit(checked, machine):
    assert "smaller replicas" not in checked(LLAMA_3_3_70B, "inf2.48xlarge", "").findings["speed"].detail

    machine.become("inf2.48xlarge", devices=12)
    machine.set_memory(64, available=16)  # in which one loads
    assert "smaller replicas" not in checked(LLAMA_3_1_8B, None, "").findings["speed"].detail
