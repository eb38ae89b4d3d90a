import pytest

from tests.backends.contract import BackendContract, ForwardContract
from tests.support import native
from tests.support.models import featured_model


@pytest.fixture(scope="module")
def model_dir():
    return featured_model("mistral")


@pytest.fixture(scope="module")
def backend(model_dir):
    return native.load(model_dir, num_cores=2)


class TestNative(BackendContract, ForwardContract):
    pass
