"""Single operations against numpy, on the edges that a model's logits would not show."""

import numpy as np
import pytest
import torch

from shard.emulator.graph import TORCH_DTYPES, GraphError, PrimitiveType
from shard.emulator.interpreter import Program
from shard.emulator.scribe import HloScribe

TYPE_NAMES = {
    TORCH_DTYPES[PrimitiveType[name.upper()]]: name for name in ("pred", "s8", "s32", "bf16", "f16", "f32")
}
CUBE = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


def ints(values):
    return np.array(values, np.int32)


def compute(write, *arrays):
    """The outputs of the graph `write(scribe, *parameters)`, or its only one."""
    tensors = [torch.as_tensor(array).clone() for array in arrays]

    def graph(scribe):
        shapes = [getattr(scribe, TYPE_NAMES[tensor.dtype])[tensor.shape] for tensor in tensors]
        return write(scribe, *(shape.Parameter(parameter_number=n) for n, shape in enumerate(shapes)))

    outputs = Program(HloScribe(serializer=object())(graph).module_proto, 1).run(
        [[tensor] for tensor in tensors]
    )
    for tensor, array in zip(tensors, arrays, strict=True):
        assert torch.equal(tensor, torch.as_tensor(array)), "an operand was overwritten"
    return outputs[0][0] if len(outputs) == 1 else [shards[0] for shards in outputs]


def combiner(opcode):
    def write(scribe):
        left, right = (scribe.f32.Parameter(parameter_number=number) for number in (0, 1))
        return right if opcode == "Assign" else getattr(scribe.f32, opcode)(left, right)

    return write


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("opcode", "reference"),
    {
        "Abs": np.abs,
        "Cos": np.cos,
        "Exp": np.exp,
        "Log": np.log,
        "Logistic": lambda x: 1 / (1 + np.exp(-x)),
        "Rsqrt": lambda x: x**-0.5,
        "Sin": np.sin,
        "Sqrt": np.sqrt,
        "Tanh": np.tanh,
    }.items(),
)
def test_functions_of_one_operand(opcode, reference):
    with np.errstate(invalid="ignore"):
        assert_close(compute(lambda s, x: getattr(s.f32[x.sizes], opcode)(x), CUBE), reference(CUBE))


@pytest.mark.parametrize(("opcode", "expected"), [("Divide", [3, -3, -3, 3]), ("Remainder", [1, -1, 1, -1])])
def test_integer_division_rounds_toward_zero(opcode, expected):
    operands = ints([7, -7, 7, -7]), ints([2, 2, -2, -2])
    assert compute(lambda s, a, b: getattr(s.s32[4], opcode)(a, b), *operands).tolist() == expected


@pytest.mark.parametrize(
    ("direction", "expected"),
    {"LT": "100", "LE": "110", "EQ": "010", "NE": "101", "GE": "011", "GT": "001"}.items(),
)
def test_comparisons_at_and_around_equality(direction, expected):
    operands = ints([1, 2, 3]), ints([2, 2, 2])
    result = compute(lambda s, a, b: s.pred[3].Compare(a, b, comparison_direction=direction), *operands)
    assert result.tolist() == [digit == "1" for digit in expected]


def test_every_result_is_rounded_to_its_declared_type():
    def add_twice(s, big, small):
        return s.bf16[1].Add(s.bf16[1].Add(big, small), small)

    assert compute(add_twice, torch.tensor([256.0]).bfloat16(), torch.ones(1).bfloat16()).item() == 256
    assert compute(lambda s, x: s.f16[1].Multiply(x, x), np.float16([300])).item() == np.inf
    assert compute(lambda s, x: s.s32[2].Convert(x), np.float32([1.9, -1.9])).tolist() == [1, -1]


def test_an_integer_constant_does_not_pass_through_a_float():
    assert compute(lambda s: s.s32.Constant(constant_value=2**24 + 1)).item() == 2**24 + 1


def test_dot_puts_batch_axes_first_then_the_left_s_then_the_right_s():
    right = np.random.default_rng(1).normal(size=(4, 5, 3)).astype(np.float32)
    numbers = {
        "lhs_batch_dimensions": [1],
        "rhs_batch_dimensions": [2],
        "lhs_contracting_dimensions": [2],
        "rhs_contracting_dimensions": [0],
    }
    result = compute(lambda s, a, b: s.f32[3, 2, 5].Dot(a, b, dot_dimension_numbers=numbers), CUBE, right)
    assert_close(result, np.einsum("ibk,kjb->bij", CUBE, right))


def test_dot_accumulates_in_float32():
    numbers = {"lhs_contracting_dimensions": [0], "rhs_contracting_dimensions": [0]}
    operands = np.float16([300, 300, 1]), np.float16([300, -300, 1])
    assert compute(lambda s, a, b: s.f16.Dot(a, b, dot_dimension_numbers=numbers), *operands).item() == 1


@pytest.mark.parametrize(
    ("opcode", "ufunc"), [("Add", np.add), ("Maximum", np.maximum), ("Minimum", np.minimum)]
)
def test_reduce_includes_its_initial_value(opcode, ufunc):
    for initial in (-9.0, 0.5, 9.0):

        def write(s, x, start):
            return s.f32[3].Reduce(x, start, dimensions=[0, 2], to_apply=combiner(opcode))

        assert_close(compute(write, CUBE, np.float32(initial)), ufunc.reduce(CUBE, (0, 2), initial=initial))


def test_broadcast_places_axes_and_iota_counts_along_one():
    spread = compute(lambda s, x: s.f32[4, 2, 3].Broadcast(x, dimensions=[0, 2]), TABLE)
    assert_close(spread, np.stack([TABLE, TABLE], 1))
    assert compute(lambda s: s.s32[2, 3].Iota(dimensions=[0])).tolist() == [[0, 0, 0], [1, 1, 1]]


def test_broadcast_of_a_slice_starts_at_the_slice():
    def write(s, x):
        part = s.f32[2].Slice(x, slice_dimensions=[{"start": 1, "limit": 5, "stride": 2}])
        return s.f32[2, 2].Broadcast(part, dimensions=[1])

    assert compute(write, np.arange(6, dtype=np.float32)).tolist() == [[1, 3], [1, 3]]


@pytest.mark.parametrize(
    ("low", "interior", "high", "expected"),
    [(1, 1, 2, [9, 1, 9, 2, 9, 3, 9, 9]), (0, 0, 1, [1, 2, 3, 9])],
)
def test_pad_fills_edges_and_gaps(low, interior, high, expected):
    axis = {"edge_padding_low": low, "interior_padding": interior, "edge_padding_high": high}

    def write(s, x, filler):
        return s.s32[len(expected)].Pad(x, filler, padding_config={"dimensions": [axis]})

    assert compute(write, ints([1, 2, 3]), ints(9)).tolist() == expected


@pytest.mark.parametrize("start", [-1, 0, 2, 3])
def test_a_dynamic_slice_must_lie_in_range(start):
    def write(s, x, row, column):
        return s.f32[2, 3].DynamicSlice(x, row, column, dynamic_slice_sizes=[2, 3])

    if start in (0, 2):
        assert_close(compute(write, TABLE, ints(start), ints(0)), TABLE[start : start + 2])
    else:
        with pytest.raises(RuntimeError, match=f"status=1006: DynamicSlice was given the index {start}"):
            compute(write, TABLE, ints(start), ints(0))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_takes_indices_in_range_and_no_others(axis):
    indices = ints([CUBE.shape[axis] - 1, 1, 0, 0, 1])
    expected = np.take(CUBE, indices, axis)
    numbers = {
        "offset_dims": [other for other in range(3) if other != axis],
        "collapsed_slice_dims": [axis],
        "start_index_map": [axis],
        "index_vector_dim": 1,
    }
    sizes = [1 if other == axis else size for other, size in enumerate(CUBE.shape)]

    def write(s, x, at):
        return s.f32[expected.shape].Gather(x, at, gather_dimension_numbers=numbers, gather_slice_sizes=sizes)

    assert_close(compute(write, CUBE, indices), expected)
    for shift in (-1, 1):
        with pytest.raises(RuntimeError, match="status=1006: Gather"):
            compute(write, CUBE, indices + shift)


@pytest.mark.parametrize(
    ("opcode", "indices", "first_column"),
    [("Assign", [3, 2, 0], [300, 3, 200, 100]), ("Add", [0, 0, 3], [300, 3, 6, 309])],
)
def test_scatter_takes_indices_in_range_and_no_others(opcode, indices, first_column):
    numbers = {
        "update_window_dims": [1],
        "inserted_window_dims": [0],
        "scatter_dims_to_operand_dims": [0],
        "index_vector_dim": 1,
    }

    def write(s, x, at, rows):
        return s.f32[4, 3].Scatter(x, at, rows, scatter_dimension_numbers=numbers, to_apply=combiner(opcode))

    updates = np.float32([[100] * 3, [200] * 3, [300] * 3])
    assert compute(write, TABLE, ints(indices), updates)[:, 0].tolist() == first_column
    for shift in (-1, 1):
        with pytest.raises(RuntimeError, match="status=1006: Scatter"):
            compute(write, TABLE, ints(indices) + shift, updates)


def test_batch_norm_uses_the_population_variance_and_its_epsilon():
    scale, offset = np.float32([1, 2, 3, 4]), np.float32([0, 1, 0, -1])

    def write(s, *operands):
        shape = s.tuple(s.f32[4, 3], s.f32[4], s.f32[4])
        return shape.BatchNormTraining(*operands, epsilon=0.5, feature_index=0)

    normal, mean, variance = compute(write, TABLE**2, scale, offset)
    assert_close(mean, (TABLE**2).mean(1))
    assert_close(variance, (TABLE**2).var(1))
    assert_close(normal.T, ((TABLE**2).T - mean.numpy()) / np.sqrt(variance.numpy() + 0.5) * scale + offset)


def test_rms_norm_follows_the_axis_in_its_configuration():
    def write(s, *operands):
        return s.f32[2, 3, 4].CustomCall(
            *operands, custom_call_target="AwsNeuronRmsNorm", backend_config=b"1"
        )

    weight = np.float32([1, 2, 3])
    expected = CUBE / np.sqrt((CUBE**2).mean(1, keepdims=True) + 0.25) * weight[:, None]
    assert_close(compute(write, CUBE, weight, np.float32(0.25)), expected)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda s, x: s.f32[4, 3].Transpose(x, dimensions=[1, 0]), r"shape \(4, 3\) and gives \(3, 4\)"),
        (lambda s, x: s.f32[4, 3].Cholesky(x), "no operation Cholesky"),
        (lambda s, x: s.f32[4, 3].CustomCall(x, custom_call_target="Novel"), "no custom call Novel"),
        (lambda s, x: s.f32[4, 3].Add(x, s.f32), "is a type, not a value"),
    ],
)
def test_a_graph_that_is_inconsistent_or_unknown_is_refused(write, words):
    with pytest.raises(GraphError, match=words):
        compute(write, TABLE)
