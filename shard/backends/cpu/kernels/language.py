"""The few terms that kernels are written in. Using one appends its instructions to the kernel.

Python's own loops and conditions run while the kernel is written, so they unroll it or specialise it.
`Kernel.loop` and `Kernel.when` are the ones that run in the compiled code.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

import torch
from llvmlite import ir

I16, I32, I64, F32, POINTER = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.PointerType()
_STORED = {torch.float32: F32, torch.float16: ir.HalfType(), torch.bfloat16: I16, torch.int64: I64}


class Int:
    """A 64-bit integer. A comparison gives an LLVM truth value, for `Kernel.when`."""

    def __init__(self, code: Any, value: Any) -> None:
        self.code, self.value = code, value

    def _with(self, operation: Any, other: "Int | int") -> "Int":
        return Int(self.code, operation(self.value, _raw(other)))

    def __add__(self, other: "Int | int") -> "Int":
        return self._with(self.code.add, other)

    def __sub__(self, other: "Int | int") -> "Int":
        return self._with(self.code.sub, other)

    def __mul__(self, other: "Int | int") -> "Int":
        return self._with(self.code.mul, other)

    def __floordiv__(self, other: "Int | int") -> "Int":
        """Neither side may be negative, here and in `%`."""
        return self._with(self.code.udiv, other)

    def __mod__(self, other: "Int | int") -> "Int":
        return self._with(self.code.urem, other)

    def compare(self, relation: str, other: "Int | int") -> Any:
        return self.code.icmp_signed(relation, self.value, _raw(other))

    def where(self, condition: Any, otherwise: "Int | int") -> "Int":
        return Int(self.code, self.code.select(condition, self.value, _raw(otherwise)))

    def at_least(self, other: "Int | int") -> "Int":
        return self.where(self.compare(">", other), other)

    def at_most(self, other: "Int | int") -> "Int":
        return self.where(self.compare("<", other), other)

    def lanes_below(self, lanes: int) -> Any:
        """A mask of the lanes whose number is less than this."""
        limit = _splat(self.code, self.code.trunc(self.value, I32), lanes)
        return self.code.icmp_signed("<", _constants(I32, range(lanes)), limit)


class Floats:
    """A vector of float32, which LLVM splits over registers. A number or a single lane is broadcast."""

    def __init__(self, code: Any, value: Any) -> None:
        self.code, self.value, self.lanes = code, value, value.type.count

    def _both(self, other: "Floats | float") -> tuple[Any, Any]:
        if not isinstance(other, Floats):
            return self.value, _constants(F32, [other] * self.lanes)
        lanes = max(self.lanes, other.lanes)
        left, right = (x if x.lanes == lanes else x.pick([0] * lanes) for x in (self, other))
        return left.value, right.value

    def _with(self, operation: Any, other: "Floats | float") -> "Floats":
        return Floats(self.code, operation(*self._both(other), flags=["contract"]))  # a * b + c may fuse

    def __add__(self, other: "Floats | float") -> "Floats":
        return self._with(self.code.fadd, other)

    def __sub__(self, other: "Floats | float") -> "Floats":
        return self._with(self.code.fsub, other)

    def __mul__(self, other: "Floats | float") -> "Floats":
        return self._with(self.code.fmul, other)

    def __truediv__(self, other: "Floats | float") -> "Floats":
        return self._with(self.code.fdiv, other)

    def pick(self, lanes: Sequence[int]) -> "Floats":
        return Floats(self.code, self.code.shuffle_vector(self.value, self.value, _constants(I32, lanes)))

    def where(self, mask: Any, otherwise: "Floats | float") -> "Floats":
        return Floats(self.code, self.code.select(mask, *self._both(otherwise)))

    def at_least(self, other: "Floats | float") -> "Floats":
        """A NaN stays, here and in `at_most`."""
        return self.where(self.code.fcmp_unordered(">", *self._both(other)), other)

    def at_most(self, other: "Floats | float") -> "Floats":
        return self.where(self.code.fcmp_unordered("<", *self._both(other)), other)

    def sum(self) -> "Floats":
        name, arguments = f"llvm.vector.reduce.fadd.v{self.lanes}f32", [F32(0), self.value]
        return Floats(self.code, _splat(self.code, call(self.code, name, F32, arguments, ["reassoc"]), 1))

    def max(self) -> "Floats":
        """Of a number of lanes that is a power of two."""
        half = self.lanes // 2
        return self.pick(range(half)).at_least(self.pick(range(half, self.lanes))).max() if half else self

    def sqrt(self) -> "Floats":
        return Floats(
            self.code, call(self.code, f"llvm.sqrt.v{self.lanes}f32", self.value.type, [self.value])
        )

    def exp(self) -> "Floats":
        """2^n * e^r, with n whole and |r| <= ln(2) / 2. It levels off at the ends of float32's range."""
        x = self.at_least(-87.0).at_most(88.0)
        rounder = 1.5 * 2**23 + 127  # adding it leaves n + 127, the exponent of 2^n, in the lowest bits
        shifted = x * math.log2(math.e) + rounder
        n, coarse = shifted - rounder, 355 / 512  # n times this much of ln(2) is exact
        r = x - n * coarse - n * (math.log(2) - coarse)
        series = r * (1 / math.factorial(7))
        for power in range(6, 0, -1):
            series = (series + 1 / math.factorial(power)) * r
        return (series + 1.0) * _from_bits(self.code, shifted.bits(), shift=23)

    def times_sigmoid(self, x: "Floats") -> "Floats":
        return self / ((x * -1.0).exp() + 1.0)

    def plus_pairs(self, left: "Floats", right: "Floats") -> "Floats":
        """AVX512-BF16's vdpbf16ps. Each lane of the two holds a pair of bfloat16, and adds both products."""
        # llvmlite has no type for bfloat16, so this is the older signature, which LLVM's parser upgrades.
        operands = [self.value, *(Floats(self.code, x).bits() for x in left._both(right))]
        return Floats(
            self.code, call(self.code, "llvm.x86.avx512bf16.dpbf16ps.512", self.value.type, operands)
        )

    def bits(self) -> Any:
        return self.code.bitcast(self.value, ir.VectorType(I32, self.lanes))


class Array:
    """Memory that holds `dtype`. Floats are widened as they are loaded, and rounded as they are stored."""

    def __init__(self, code: Any, pointer: Any, dtype: torch.dtype) -> None:
        self.code, self.pointer, self.dtype = code, pointer, dtype

    def __add__(self, offset: Int | int) -> "Array":
        moved = self.code.gep(self.pointer, [_raw(offset)], source_etype=_STORED[self.dtype])
        return Array(self.code, moved, self.dtype)

    def integer(self) -> Int:
        return Int(self.code, self.code.load(self.pointer, typ=I64))

    def load(self, lanes: int = 1) -> Floats:
        code = self.code
        stored = code.load(self.pointer, align=1, typ=ir.VectorType(_STORED[self.dtype], lanes))
        if self.dtype == torch.bfloat16:  # the upper half of a float32
            return _from_bits(code, code.zext(stored, ir.VectorType(I32, lanes)), shift=16)
        return Floats(code, code.fpext(stored, ir.VectorType(F32, lanes)))

    def load_alternate(self, lanes: int) -> list[Floats]:
        """The even and the odd ones of 2 x `lanes` bfloat16 values, which take one instruction each."""
        pairs = self.code.load(self.pointer, align=1, typ=ir.VectorType(I32, lanes))
        odd = self.code.and_(pairs, _constants(I32, [-1 << 16] * lanes))
        return [_from_bits(self.code, pairs, shift=16), _from_bits(self.code, odd, shift=0)]

    def store(self, x: Floats) -> None:
        code, stored = self.code, ir.VectorType(_STORED[self.dtype], x.lanes)
        if self.dtype == torch.bfloat16:  # to nearest, and a tie to even
            one, sixteen, half = (_constants(I32, [n] * x.lanes) for n in (1, 16, 0x7FFF))
            bits = x.where(code.fcmp_ordered("ord", x.value, x.value), math.nan).bits()
            rounded = code.add(code.add(bits, half), code.and_(code.lshr(bits, sixteen), one))
            value = code.trunc(code.lshr(rounded, sixteen), stored)
        else:
            value = code.fptrunc(x.value, stored)
        code.store(value, self.pointer, align=1)

    def prefetch(self) -> None:
        """Start to bring this line into the cache. Any address will do, even one that is not mapped."""
        call(self.code, "llvm.prefetch.p0", ir.VoidType(), [self.pointer, I32(0), I32(3), I32(1)])


Held = TypeVar("Held", Int, Floats)


class Variable(Generic[Held]):
    """A value that a loop changes. LLVM keeps it in registers."""

    def __init__(self, first: Held) -> None:
        self._first: Held = first
        with first.code.goto_entry_block():
            self._place = first.code.alloca(first.value.type)
        self.set(first)

    def get(self) -> Held:
        return type(self._first)(self._first.code, self._first.code.load(self._place))

    def set(self, x: Held) -> None:
        x.code.store(x.value, self._place)


class Kernel:
    """The function `void kernel(int64 *arguments, int64 thread, int64 threads)`, as it is being written."""

    def __init__(self, module: Any) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, I64, I64]), "kernel")
        self.code = code = ir.IRBuilder(function.append_basic_block())
        self._next = Array(code, function.args[0], torch.int64)
        self._thread, self._threads = (Int(code, value) for value in function.args[1:])

    def integer(self) -> Int:
        """The next argument."""
        argument, self._next = self._next.integer(), self._next + 1
        return argument

    def array(self, dtype: torch.dtype = torch.float32) -> Array:
        """The next argument, which is an address."""
        return Array(self.code, self.code.inttoptr(self.integer().value, POINTER), dtype)

    def scratch(self, count: int) -> Array:
        with self.code.goto_entry_block():
            place = self.code.alloca(F32, count)
            place.type, place.align = POINTER, 64
        return Array(self.code, place, torch.float32)

    def constant(self, value: int) -> Int:
        return Int(self.code, I64(value))

    def floats(self, values: Sequence[float]) -> Floats:
        return Floats(self.code, _constants(F32, values))

    def when(self, condition: Any) -> AbstractContextManager[object]:
        return self.code.if_then(condition)

    @contextmanager
    def loop(self, start: Int | int, end: Int | int, step: int = 1) -> Iterator[Int]:
        code = self.code
        counter = Variable(Int(code, _raw(start)))
        test, body, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        index = counter.get()
        code.cbranch(index.compare("<", end), body, after)
        code.position_at_end(body)
        yield index
        counter.set(index + step)
        code.branch(test)
        code.position_at_end(after)

    def share(self, count: Int) -> tuple[Int, Int]:
        """The start and the end of this thread's stretch of 0 to `count`."""
        return count * self._thread // self._threads, count * (self._thread + 1) // self._threads

    def shared_loop(self, count: Int) -> AbstractContextManager[Int]:
        return self.loop(*self.share(count))


def call(code: Any, name: str, result: Any, arguments: Sequence[Any], flags: Sequence[str] = ()) -> Any:
    """Call one of LLVM's intrinsics, or a function of this process."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = code.module.globals.get(name) or ir.Function(code.module, signature, name)
    return code.call(function, arguments, fastmath=flags)


def _raw(x: Int | int) -> Any:
    return x.value if isinstance(x, Int) else I64(x)


def _constants(kind: Any, values: Sequence[float]) -> Any:
    return ir.Constant(ir.VectorType(kind, len(values)), list(values))


def _splat(code: Any, scalar: Any, lanes: int) -> Any:
    single = code.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return code.shuffle_vector(single, single, _constants(I32, [0] * lanes))


def _from_bits(code: Any, bits: Any, shift: int) -> Floats:
    lanes = bits.type.count
    shifted = code.shl(bits, _constants(I32, [shift] * lanes))
    return Floats(code, code.bitcast(shifted, ir.VectorType(F32, lanes)))
