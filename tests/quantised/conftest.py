import pytest

from tests.support.checkpoints import hub, jobs, machine
from tests.support.quantised import SAMPLED_LLAMA, quantise

__all__ = ["hub", "jobs", "machine"]


@pytest.fixture
def twins(tiny_model, tmp_path):
    """`twins(scheme)` is a quantised Llama that the test may change, and its expansion."""
    return lambda scheme, **options: quantise(tiny_model(**SAMPLED_LLAMA), tmp_path, scheme, **options)
