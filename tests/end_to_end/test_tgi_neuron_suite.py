"""TGI's own integration tests of its Neuron image, on the emulator, behind our front and the v2 router.

Their test functions are read from the peer's source. Only the service and the expected text are ours.
"""

import __future__

import ast
import asyncio
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import InferenceClient
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import real_model
from tests.support.neuron import library_env
from tests.support.peers import peer
from tests.support.servers import router_for, serving

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M"  # the instruction-tuned one ends their prompt at once
SERVICE = "smollm2"
PROMPT, TOKENS = "What is Deep Learning?", 17  # what their tables of expected text are for


class Client:
    """Their asynchronous client, over the blocking one, which needs no further package."""

    service_name = SERVICE

    def __init__(self, url):
        self._url = url

    async def text_generation(self, prompt, stop_sequences=None, **parameters):
        parameters.setdefault("return_full_text", False)  # as in huggingface_hub 0.29, which they pin
        ask = InferenceClient(self._url).text_generation
        return await asyncio.to_thread(ask, prompt, stop=stop_sequences, **parameters)


def their_function(path, name, expected=None):
    """One function of their source, without its decorators, and with our row as its table of texts."""
    tree = ast.parse(peer(f"src/tgi/integration-tests/{path}").read_text())
    [function] = [node for node in tree.body if getattr(node, "name", None) == name]
    function.decorator_list = []
    for node in ast.walk(function):
        if isinstance(node, ast.Dict):
            node.keys, node.values = [ast.Constant(SERVICE)], [ast.Constant(expected)]
    module = ast.fix_missing_locations(ast.Module([function], []))
    namespace = {"asyncio": asyncio}
    exec(compile(module, path, "exec", __future__.annotations.compiler_flag), namespace)
    return namespace[name]


@pytest.fixture(scope="module", params=["builtin", "v2"])
def service(request):
    peer("src/tgi")  # before a server starts for nothing
    flags, env = ["--emulate", "--router", router_for(request.param)], library_env("emulated")
    # Only for speed: one request has no limit and fills its slot, which at 2,048 takes most of an hour.
    # In 16 bits the emulator would also convert every weight at every step.
    env |= {"MAX_TOTAL_TOKENS": 144, "DTYPE": "float32"}
    with serving("--model-id", real_model(MODEL), *flags, env=env) as server:
        yield SimpleNamespace(client=Client(server.url))


@pytest.fixture(scope="module")
def expected():
    folder = real_model(MODEL)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    [tokens] = model.to(torch.float32).generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
    return tokenizer.decode(tokens[prompt.input_ids.shape[1] :])


@pytest.mark.parametrize("file", ["test_generate.py", "test_implicit_env.py"])
def test_a_single_request(service, expected, file):
    asyncio.run(their_function(f"neuron/{file}", "test_model_single_request", expected)(service))


def test_several_requests_at_once(service, expected):
    load = their_function("fixtures/neuron/service.py", "neuron_generate_load")()
    asyncio.run(
        their_function("neuron/test_generate.py", "test_model_multiple_requests", expected)(service, load)
    )
