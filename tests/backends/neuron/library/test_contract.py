"""The contract suite on the emulated library, and on the double that stands in where it is absent."""

import pytest

from shard.backends.neuron.library.layout import FAMILIES
from tests.backends.contract import BackendContract
from tests.support import neuron

pytestmark = pytest.mark.slow

CASES = [(library, family, cores) for library in neuron.LIBRARIES for family in FAMILIES for cores in (1, 2)]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def case(request):
    return request.param


@pytest.fixture(scope="module")
def model_dir(case, tiny_model):
    return tiny_model(case[1])


@pytest.fixture(scope="module")
def backend(case, model_dir):
    library, _, cores = case
    return neuron.load(library, model_dir, num_cores=cores, enable_prefill_logprobs=True)


class TestNeuron(BackendContract):
    pass
