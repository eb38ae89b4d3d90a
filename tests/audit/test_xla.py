"""Real XLA verifies and runs each kind of our graphs, on the inputs that the emulator had."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from shard.backends.neuron.native.shapes import LISTED
from shard.emulator import runtime
from shard.emulator.graph import Instruction, Module, PrimitiveType, Shape
from tests.audit import xla as child_side
from tests.audit.hlo_text import hlo_text
from tests.audit.ours import SUBJECTS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax"), reason="needs jax, which only the newest stack has"
    ),
]

# Of an output's largest value. XLA may keep float32 between operations where the emulator rounds.
TOLERANCE = {"float32": 2e-5, "float16": 0.01, "bfloat16": 0.06}


@pytest.fixture(scope="module")
def xla():
    """`xla(module, cores, parameters)` gives each output as [core, ...]."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:

        def run(module, cores, parameters):
            types = [_dtype(shape) for shape in module.host_program_shape.parameters]
            return child.submit(
                child_side.run, hlo_text(module), cores, [*zip(types, parameters, strict=True)]
            ).result(300)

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
    np.testing.assert_allclose(masses, usual_masses, 2 * rounding)
    error = max(np.abs(values - usual_values).max(), 1e-6)
    is_apart = -np.diff(usual_values, prepend=np.inf) > 2 * error
    is_alone = is_apart[..., :-1] & is_apart[..., 1:]
    assert is_alone.any()
    np.testing.assert_array_equal(ids[..., :-1][is_alone], usual_ids[..., :-1][is_alone])


@pytest.mark.parametrize("name", SUBJECTS)
def test_xla_computes_what_the_emulator_does(xla, monkeypatch, name):
    subject, last_calls, emulate = SUBJECTS[name], {}, runtime.run

    def note(model, inputs, outputs):
        before = contents(inputs)
        emulate(model, inputs, outputs)
        last_calls[model.module.name] = model, before, contents(outputs)

    monkeypatch.setattr(runtime, "run", note)
    folder = subject.model()
    subject.run(folder, **subject.settings)
    assert set(last_calls) == {module.name for module in subject.trace(folder, **subject.settings)}
    tolerance = TOLERANCE[subject.settings.get("dtype", "float32")]
    for kind, (model, inputs, outputs) in last_calls.items():
        results = xla(model.module, model.cores, inputs)
        for number, (result, emulated) in enumerate(zip(results, outputs, strict=True)):
            if (kind, number) == ("shortlist", 0):
                assert_same_shortlists(result, np.array(emulated), model.cores, tolerance)
                continue
            largest = np.abs(emulated).max()
            assert 0 < largest < np.inf, f"output {number} of {kind} shows nothing"
            np.testing.assert_allclose(result, emulated, 0, tolerance * largest, err_msg=f"{kind}, {number}")


@pytest.mark.parametrize(("other", "result"), [((3,), (2, 3)), ((2, 3), (3, 2))], ids=["broadcast", "result"])
def test_xla_refuses_a_graph_with_wrong_sizes(xla, other, result):
    sizes = ((2, 3), other)
    steps = [
        Instruction("Parameter", Shape(PrimitiveType.F32, s), (), {"parameter_number": n})
        for n, s in enumerate(sizes)
    ]
    module = Module("wrong", [*steps, Instruction("Add", Shape(PrimitiveType.F32, result), (0, 1), {})], 2)
    with pytest.raises(RuntimeError, match="shape|compatible"):
        xla(module, 1, [[np.ones(size)] for size in sizes])
