"""HLO operations on values that know their type and sizes. As in XLA, nothing is cast or broadcast unasked.

Each operation is written in the form that transformers-neuronx's graphs give it, since those are the forms
that neuronx-cc is known to compile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shard.backends.neuron.native.sdk.hlo import Node, Scribe

Sizes = Sequence[int]

_TOP_K_LANES = 8  # the width that AwsNeuronTopK reads must be a multiple of it


@dataclass(frozen=True, eq=False)
class Value:
    scribe: Scribe
    node: Node
    dtype: str
    sizes: tuple[int, ...]

    def apply(
        self,
        opcode: str,
        *others: "Value",
        dtype: str | None = None,
        sizes: Sizes | None = None,
        **fields: object,
    ) -> "Value":
        """An instruction whose first operand is this value. By default the result has its type and sizes."""
        dtype, sizes = dtype or self.dtype, tuple(self.sizes if sizes is None else sizes)
        node = self.scribe.emit(opcode, dtype, sizes, self.node, *(other.node for other in others), **fields)
        return Value(self.scribe, node, dtype, sizes)

    def matching(self, other: "Value | float") -> "Value":
        """The other operand of an elementwise operation. A number fills this value's sizes."""
        if not isinstance(other, Value):
            return full(self.scribe, other, self.dtype, self.sizes)
        if (other.dtype, other.sizes) != (self.dtype, self.sizes):
            raise TypeError(f"{self.dtype}{list(self.sizes)} meets {other.dtype}{list(other.sizes)}")
        return other

    def __add__(self, other: "Value | float") -> "Value":
        return self.apply("Add", self.matching(other))

    def __sub__(self, other: "Value | float") -> "Value":
        return self.apply("Subtract", self.matching(other))

    def __mul__(self, other: "Value | float") -> "Value":
        return self.apply("Multiply", self.matching(other))

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.apply("Divide", self.matching(other))

    def __and__(self, other: "Value") -> "Value":
        return self.apply("And", self.matching(other))

    def __gt__(self, other: "Value | float") -> "Value":
        return self.compare("GT", other)

    def __ge__(self, other: "Value | float") -> "Value":
        return self.compare("GE", other)

    def equals(self, other: "Value") -> "Value":
        return (self >= other) & (other >= self)  # no proven graph has EQ for signed integers

    def compare(self, direction: str, other: "Value | float") -> "Value":
        return self.apply("Compare", self.matching(other), dtype="pred", comparison_direction=direction)

    def cast(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else self.apply("Convert", dtype=dtype)

    def reshape(self, *sizes: int) -> "Value":
        """One size may be -1, for whatever is left."""
        rest = math.prod(self.sizes) // abs(math.prod(sizes))
        sizes = tuple(rest if size == -1 else size for size in sizes)
        return self if sizes == self.sizes else self.apply("Reshape", sizes=sizes)

    def permute(self, *axes: int) -> "Value":
        return self.apply("Transpose", sizes=[self.sizes[axis] for axis in axes], dimensions=list(axes))

    def broadcast(self, sizes: Sizes, axes: Sequence[int]) -> "Value":
        """Put this value's axes at `axes` of `sizes`, and repeat it along the rest and its own axes of 1."""
        kept = {axis: size for axis, size in zip(axes, self.sizes, strict=True) if size != 1}
        return self.reshape(*kept.values()).apply("Broadcast", sizes=sizes, dimensions=list(kept))

    def narrow(self, axis: int, start: int, size: int) -> "Value":
        bounds = [{"start": 0, "limit": whole, "stride": 1} for whole in self.sizes]
        bounds[axis] = {"start": start, "limit": start + size, "stride": 1}
        return self.apply("Slice", sizes=_resized(self.sizes, axis, size), slice_dimensions=bounds)

    def take(self, axis: int, indices: "Value") -> "Value":
        """The slices at `indices`, a vector. An index out of range makes the runtime fail."""
        numbers = {
            "offset_dims": [other for other in range(len(self.sizes)) if other != axis],
            "collapsed_slice_dims": [axis],
            "start_index_map": [axis],
            "index_vector_dim": 1,
        }
        return self.apply(
            "Gather",
            indices,
            sizes=_resized(self.sizes, axis, *indices.sizes),
            gather_dimension_numbers=numbers,
            gather_slice_sizes=_resized(self.sizes, axis, 1),
        )

    def put_rows(self, indices: "Value", rows: "Value") -> "Value":
        """This matrix with `rows` in place of those at `indices`, which is [rows, 1]."""
        numbers = {
            "update_window_dims": [1],
            "inserted_window_dims": [0],
            "scatter_dims_to_operand_dims": [0],
            "index_vector_dim": 1,
        }
        assign = self.scribe.combiner(None, self.dtype)
        return self.apply(
            "Scatter", indices, rows, scatter_dimension_numbers=numbers, called_computation_ids=assign
        )

    def sum(self, axis: int) -> "Value":
        return self._reduce("Add", 0, axis)

    def max(self, axis: int) -> "Value":
        return self._reduce("Maximum", -math.inf, axis)

    def _reduce(self, opcode: str, start: float, axis: int) -> "Value":
        return self.apply(
            "Reduce",
            constant(self.scribe, start, self.dtype),
            sizes=self.sizes[:axis] + self.sizes[axis + 1 :],
            dimensions=[axis],
            called_computation_ids=self.scribe.combiner(opcode, self.dtype),
        )


def _resized(sizes: Sizes, axis: int, size: int) -> list[int]:
    return [*sizes[:axis], size, *sizes[axis + 1 :]]


def constant(scribe: Scribe, number: float, dtype: str) -> Value:
    return Value(scribe, scribe.constant(number, dtype), dtype, ())


def full(scribe: Scribe, number: float, dtype: str, sizes: Sizes) -> Value:
    return constant(scribe, number, dtype).broadcast(sizes, [])


def iota(scribe: Scribe, sizes: Sizes, axis: int, dtype: str = "s32") -> Value:
    """Each element's index along `axis`."""
    return Value(scribe, scribe.emit("Iota", dtype, sizes, dimensions=[axis]), dtype, tuple(sizes))


def where(condition: Value, chosen: Value, otherwise: Value | float) -> Value:
    return condition.apply("Select", chosen, chosen.matching(otherwise), dtype=chosen.dtype)


def maximum(left: Value, right: Value | float) -> Value:
    return left.apply("Maximum", left.matching(right))


def minimum(left: Value, right: float) -> Value:
    return maximum(left * -1.0, -right) * -1.0  # no proven graph has a Minimum of two values


def exp(value: Value) -> Value:
    return value.apply("Exp")


def softplus(value: Value) -> Value:
    """log(1 + exp(value)), in a form that does not overflow."""
    wide = value.cast("f32")
    return (maximum(wide, 0.0) + (exp(maximum(wide, wide * -1.0) * -1.0) + 1.0).apply("Log")).cast(
        value.dtype
    )


def repeat(value: Value, features: int, size: int = 1) -> Value:
    """Each `size` features of [tokens, some], as often as it takes to have so many."""
    tokens, some = value.sizes
    if some == features:
        return value
    groups = value.reshape(tokens, -1, size)
    return groups.broadcast((tokens, some // size, features // some, size), [0, 1, 3]).reshape(
        tokens, features
    )


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    first, *others = parts
    if not others:
        return first
    sizes = _resized(first.sizes, axis, sum(part.sizes[axis] for part in parts))
    return first.apply("Concatenate", *others, sizes=sizes, dimensions=[axis])


def dot(left: Value, right: Value, contract: tuple[int, int], batch: tuple[Sizes, Sizes] = ((), ())) -> Value:
    """Axes come in pairs, left then right. The result has the batch axes, then the free ones of each side."""
    sizes = [left.sizes[axis] for axis in batch[0]]
    for side, summed, shared in zip((left, right), contract, batch, strict=True):
        sizes += [size for axis, size in enumerate(side.sizes) if axis != summed and axis not in shared]
    numbers = {
        "lhs_contracting_dimensions": [contract[0]],
        "lhs_batch_dimensions": list(batch[0]),
        "rhs_contracting_dimensions": [contract[1]],
        "rhs_batch_dimensions": list(batch[1]),
    }
    return left.apply("Dot", right, sizes=sizes, dot_dimension_numbers=numbers)


def batched(left: Value, right: Value) -> Value:
    """The products of the matrices in the last two of four axes."""
    return dot(left, right, (3, 2), ([0, 1], [0, 1]))


def sum_over_cores(value: Value, cores: int) -> Value:
    if cores == 1:
        return value
    add = value.scribe.combiner("Add", value.dtype)
    return value.apply("AllReduce", replica_groups=_one_group(cores), called_computation_ids=add)


def gather_from_cores(value: Value, cores: int) -> Value:
    """Every core's value, side by side along the last axis."""
    if cores == 1:
        return value
    last = len(value.sizes) - 1
    sizes = _resized(value.sizes, last, value.sizes[last] * cores)
    return value.apply("AllGather", sizes=sizes, dimensions=[last], replica_groups=_one_group(cores))


def _one_group(cores: int) -> list[dict[str, list[int]]]:
    return [{"replica_ids": list(range(cores))}]


def resident(parameter: Value) -> Value:
    """Tells the compiler that a parameter stays at one address, so that its transfers are planned once."""
    return parameter.apply("CustomCall", custom_call_target="AwsNeuronTransferWithStaticRing")


def rms_norm(value: Value, weight: Value, epsilon: float) -> Value:
    """Over the last axis, computed in float32."""
    return value.cast("f32").apply(
        "CustomCall",
        weight,
        constant(value.scribe, epsilon, "f32"),
        dtype=value.dtype,
        custom_call_target="AwsNeuronRmsNorm",
        backend_config=str(len(value.sizes) - 1).encode(),
    )


def soft_cap(value: Value, cap: float) -> Value:
    """cap * tanh(value / cap), in float32. It goes through Logistic, because no proven graph has a Tanh."""
    return (value.cast("f32") * (2 / cap)).apply("Logistic") * (2.0 * cap) - float(cap)


def top_k(value: Value, count: int) -> tuple[Value, Value]:
    """The largest values along the last axis, descending, and their u32 indices."""
    scribe, last = value.scribe, len(value.sizes) - 1
    if spare := -value.sizes[last] % _TOP_K_LANES:
        edges = [
            {"edge_padding_low": 0, "edge_padding_high": high, "interior_padding": 0}
            for high in [0] * last + [spare]
        ]
        value = value.apply(
            "Pad",
            constant(scribe, -math.inf, value.dtype),
            sizes=_resized(value.sizes, last, value.sizes[last] + spare),
            padding_config={"dimensions": edges},
        )
    sizes = (*value.sizes[:last], count)
    members = [(value.dtype, sizes), ("u32", sizes)]
    pair = scribe.emit_tuple(
        "CustomCall", members, value.node, custom_call_target="AwsNeuronTopK", backend_config=b"%d" % count
    )
    values, indices = (
        Value(scribe, scribe.emit("GetTupleElement", *member, pair, tuple_index=at), *member)
        for at, member in enumerate(members)
    )
    return values, indices
