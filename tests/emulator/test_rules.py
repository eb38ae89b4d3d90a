"""Graphs that XLA or the SDK's builder refuses, although torch could compute them."""

import pytest

from shard.emulator.graph import GraphError
from shard.emulator.scribe import HloScribe


def build(write, serializer=object):
    """`write(scribe, x, n)` with x of f32[4,3] and n of s32[4,3]."""

    def graph(s):
        return write(s, s.f32[4, 3].Parameter(parameter_number=0), s.s32[4, 3].Parameter(parameter_number=1))

    return HloScribe(serializer)(graph).module_proto


def zero(dtype):
    return dtype.Constant(constant_value=0)


def adding(dtype):
    return lambda s: dtype.Add(dtype.Parameter(parameter_number=0), dtype.Parameter(parameter_number=1))


def contracting(left, right):
    return {"lhs_contracting_dimensions": left, "rhs_contracting_dimensions": right}


def aliasing(*pairs, root):
    for output, parameter in pairs:
        output.set_alias_to(parameter)
    return root


ROWS_2_TO_5 = [{"start": 2, "limit": 5, "stride": 1}, {"start": 0, "limit": 3, "stride": 1}]
REFUSED = [
    (lambda s, x, n: s.f32[4, 3].Add(x, n), r"Add\(f32\[4,3\], s32\[4,3\]\) -> f32\[4,3\]: .* implicit cast"),
    (lambda s, x, n: s.bf16[4, 3].Add(x, x), "implicit cast"),
    (lambda s, x, n: s.bf16[12].Reshape(x), "implicit cast"),
    (lambda s, x, n: s.f32[8, 3].Concatenate(x, n, dimensions=[0]), "implicit cast"),
    (lambda s, x, n: s.pred[4, 3].Compare(x, n, comparison_direction="LT"), "implicit cast"),
    (lambda s, x, n: s.f32[4, 3].Compare(x, x, comparison_direction="LT"), "implicit cast"),
    (lambda s, x, n: s.f32[4, 3].Select(n, x, x), "implicit cast"),
    (lambda s, x, n: s.f32[4, 4].Dot(x, n, dot_dimension_numbers=contracting([1], [1])), "implicit cast"),
    (lambda s, x, n: s.f32[4].Reduce(x, zero(s.s32), dimensions=[1], to_apply=adding(s.f32)), "cast"),
    (lambda s, x, n: s.f32[4].Reduce(x, zero(s.f32), dimensions=[1], to_apply=adding(s.f16)), "combiner"),
    (lambda s, x, n: s.f32[4].Reduce(x, x, dimensions=[1], to_apply=adding(s.f32)), "a scalar"),
    (lambda s, x, n: s.f32[4, 3].Multiply(x, zero(s.f32)), "implicit broadcast"),
    (lambda s, x, n: s.f32[12, 2].Broadcast(s.f32[12, 1].Reshape(x), dimensions=[0, 1]), "keeps its size"),
    (lambda s, x, n: s.f32[13].Reshape(x), "number of elements"),
    (lambda s, x, n: s.f32[2, 3].Slice(x, slice_dimensions=ROWS_2_TO_5), "out of range"),
    (lambda s, x, n: s.f32[3, 4].Transpose(x, dimensions=[-1, 0]), "negative axes"),
    (lambda s, x, n: s.f32.Dot(x, x, dot_dimension_numbers=contracting([0, 1], [1, 0])), "differ in size"),
    (lambda s, x, n: s.s32[4, 3].Exp(n), "floating-point"),
    (lambda s, x, n: s.f32[4, 3].And(x, x), "predicates or integers"),
    (lambda s, x, n: s.f32[4, 3].Exp(x, x), "takes 1 operands, not 2"),
    (lambda s, x, n: s.f32[4, 3].Gather(x, x), "indices are integers"),
    (lambda s, x, n: s.f32[4, 3].Scatter(x, n, n), "implicit cast"),
    (lambda s, x, n: s.tuple(x, x).Tuple(x, n), "other shapes"),
    (lambda s, x, n: s.f32[4, 3].GetTupleElement(s.tuple(n).Tuple(n), tuple_index=0), "another shape"),
    (lambda s, x, n: s.s32.Constant(constant_value=1.0), "no float"),
    (lambda s, x, n: s.s32[4].CustomCall(x, backend_config="1"), "as bytes"),
    (lambda s, x, n: s.f32.Parameter(parameter_number=3), "where parameter 2 is due"),
    (lambda s, x, n: aliasing((x, s.f32[4, 3].Exp(x)), root=x), "only a parameter"),
    (lambda s, x, n: aliasing((x, n), root=x), "cannot alias a parameter of s32"),
    (lambda s, x, n: aliasing((s.f32[4, 3].Exp(x), x), root=x), "is not an output"),
    (lambda s, x, n: aliasing((x, x), (x, x), root=x), "two aliases"),
]


@pytest.mark.parametrize(("write", "words"), REFUSED)
def test_it_is_refused_as_it_is_written(write, words):
    with pytest.raises(GraphError, match=words):
        build(write)


def test_a_constant_needs_the_serializer():
    with pytest.raises(GraphError, match="serialize_torch"):
        build(lambda s, x, n: zero(s.f32), serializer=None)


def test_aliases_are_recorded_by_output_and_parameter():
    module = build(lambda s, x, n: aliasing((x, x), root=s.tuple(n, x).Tuple(n, x)))
    assert module.aliases == ((1, 0),)
