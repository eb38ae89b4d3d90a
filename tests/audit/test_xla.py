"""Real XLA verifies and runs each of our graphs, from the bytes that neuronx-cc would be given."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from shard.backends.neuron.native.sdk import opening
from shard.backends.neuron.native.sdk.hlo import Scribe
from shard.backends.neuron.native.shapes import LISTED
from shard.emulator import runtime
from shard.emulator.compiler import compile_hlo
from shard.emulator.graph import PrimitiveType
from shard.emulator.hlo import read_hlo
from tests.audit import xla as child_side
from tests.audit.ours import SUBJECTS
from tests.audit.plain_calls import plain_calls

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax"), reason="needs jax, which only the newest stack has"
    ),
]

# Of an output's largest value. XLA may keep float32 between operations where the emulator rounds.
TOLERANCE = {"float32": 2e-5, "float16": 0.01, "bfloat16": 0.06}
_AGREED = set()  # many families have the very same heads


@pytest.fixture(scope="module")
def xla():
    """`xla(serialized, cores, parameters)` gives each output as [core, ...]."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:

        def run(serialized, cores, parameters):
            types = [_dtype(shape) for shape in read_hlo(serialized).host_program_shape.parameters]
            typed = [*zip(types, parameters, strict=True)]
            return child.submit(child_side.run, serialized, plain_calls(serialized), cores, typed).result(300)

        yield run


def _dtype(shape):
    return "uint32" if shape.element_type == PrimitiveType.U32 else str(shape.dtype).removeprefix("torch.")


def contents(buffers):
    return [[shard.double().numpy().copy() for shard in buffer.shards] for buffer in buffers.in_order()]


def assert_same_shortlists(result, emulated, cores, tolerance):
    """Top-k may list values that tie, or nearly tie, in any order, so only the others' ids are compared."""
    parts = []
    for packed in (result, emulated):
        values, places, ids, masses = np.split(packed, np.array([1, 2, 2 + cores]) * LISTED, axis=2)
        parts.append((values, np.take_along_axis(ids, places.astype(int), 2), masses))
    (values, ids, masses), (usual_values, usual_ids, usual_masses) = parts
    rounding = tolerance * np.abs(usual_values).max()
    np.testing.assert_allclose(values, usual_values, 0, rounding)
    np.testing.assert_allclose(masses, usual_masses, 2 * rounding, 1e-30)
    error = max(np.abs(values - usual_values).max(), 1e-6)
    is_apart = -np.diff(usual_values, prepend=np.inf) > 2 * error
    is_alone = is_apart[..., :-1] & is_apart[..., 1:]
    assert is_alone.any()
    np.testing.assert_array_equal(ids[..., :-1][is_alone], usual_ids[..., :-1][is_alone])


@pytest.mark.parametrize("name", SUBJECTS)
def test_xla_computes_what_the_emulator_does(xla, monkeypatch, name):
    subject, written, last_calls, emulate = SUBJECTS[name], {}, {}, runtime.run

    def note_graph(serialized):
        written[neff := compile_hlo(serialized)] = serialized
        return neff

    def note_call(model, inputs, outputs):
        before = contents(inputs)
        emulate(model, inputs, outputs)
        last_calls[model._neff] = model, before, contents(outputs)

    monkeypatch.setattr(opening, "compile_hlo", note_graph)
    monkeypatch.setattr(runtime, "run", note_call)
    subject.run(subject.model(), **subject.settings)
    assert last_calls.keys() == written.keys() != set()

    tolerance = TOLERANCE[subject.settings.get("dtype", "float32")]
    for neff, (model, inputs, outputs) in last_calls.items():
        if neff in _AGREED:
            continue
        kind, results = model.module.name, xla(written[neff], model.cores, inputs)
        for number, (result, emulated) in enumerate(zip(results, outputs, strict=True)):
            if (kind, number) == ("shortlist", 0):
                assert_same_shortlists(result, np.array(emulated), model.cores, tolerance)
                continue
            largest = np.abs(emulated).max()
            assert 0 < largest < np.inf, f"output {number} of {kind} shows nothing"
            np.testing.assert_allclose(result, emulated, 0, tolerance * largest, err_msg=f"{kind}, {number}")
        _AGREED.add(neff)


@pytest.mark.parametrize(("other", "result"), [((3,), (2, 3)), ((2, 3), (3, 2))], ids=["broadcast", "result"])
def test_xla_refuses_a_graph_with_wrong_sizes(other, result):
    scribe, sizes = Scribe(), ((2, 3), other)
    total = scribe.emit("Add", "f32", result, *(scribe.parameter("f32", size) for size in sizes))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        parameters = [("float32", [np.ones(size)]) for size in sizes]
        with pytest.raises(RuntimeError, match="shape|compatible"):
            child.submit(child_side.run, scribe.finish("wrong", [total]), {}, 1, parameters).result(300)
