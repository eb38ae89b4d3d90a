"""A checkpoint's stored tensors, from which a format takes the parts of each weight."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from shard.checkpoint.headers import FLOATS, Tensor
from shard.checkpoint.quantised.packed import Cell, Coded, Grid, Packed, Scaled, cells_in
from shard.model.weights import Shape
from shard.types import SetupError

FP8 = ("F8_E4M3", "F8_E5M2")
EXPONENTS = ("U8", "F8_E8M0")
RESTORE = "download the checkpoint again, with the config.json that was saved with it."


class Shelf:
    """`content` gives the bytes of a small tensor."""

    def __init__(self, tensors: Mapping[str, Tensor], content: Callable[[str], bytes], where: str) -> None:
        self.tensors, self.content, self.where = tensors, content, where
        self._taken: list[str] = []

    def stems(self, ending: str, dtypes: Collection[str] = ()) -> Iterator[str]:
        """What precedes the ending, in each name that has it."""
        for name, tensor in self.tensors.items():
            if name.endswith(ending) and (not dtypes or tensor.dtype in dtypes):
                yield name.removesuffix(ending)

    def take(self, name: str, dtypes: Collection[str], *shapes: Shape) -> Shape:
        """The tensor's shape, which must be one of these if there are any."""
        if name not in self.tensors:
            raise SetupError(f"The quantised weights of {self.where} lack {name}", RESTORE)
        dtype, shape = self.tensors[name]
        if dtype not in dtypes:
            raise self.fault(name, f"holds {dtype} values, and its format has {' or '.join(dtypes)}")
        if shapes and shape not in shapes:
            implied = f"its weight and quantization_config imply {list(shapes[0])}"
            raise self.fault(name, f"has the shape {list(shape)}, and {implied}")
        self._taken.append(name)
        return shape

    def matrices(self, name: str, dtypes: Collection[str], axes: Collection[int] = (2,)) -> Shape:
        """The shape of a tensor from which the other parts' shapes follow."""
        shape = self.take(name, dtypes)
        if len(shape) not in axes or 0 in shape:
            raise self.fault(name, f"has the shape {list(shape)}, which no weight of its format has")
        return shape

    def grid(self, name: str, weight: Shape, cells: Iterable[Cell], dtypes: Collection[str] = FLOATS) -> Grid:
        """One number for each cell of the weight, by the first kind of cell that gives the stored shape."""
        *stack, rows, columns = weight
        forms: dict[Shape, tuple[tuple[int, int], Cell]] = {}
        for cell in cells:
            counts = cells_in(rows, cell[0]), cells_in(columns, cell[1])
            shapes = [(*stack, *counts)]
            if counts[1] == 1:  # axes of 1 are often left out
                shapes += [(*stack, counts[0])] + [(*stack,), (), (1,)] * (counts[0] == 1)
            for shape in shapes:
                forms.setdefault(shape, (counts, cell))
        counts, cell = forms[self.take(name, dtypes, *forms)]
        return Grid(name, counts, cell, "e8m0" if self.tensors[name].dtype in EXPONENTS else "plain")

    def groups(self, name: str, columns: int) -> str | None:
        if name not in self.tensors:
            return None
        self.take(name, ("I32", "I64"), (columns,))
        return name

    def packed(self, form: Scaled | Coded, is_turned: bool = False) -> Packed:
        """The weight whose parts were taken since the last one."""
        parts, self._taken = tuple(dict.fromkeys(self._taken)), []
        return Packed(form, parts, is_turned)

    def fault(self, name: str, fault: str) -> SetupError:
        return SetupError(f"In {self.where}, {name} {fault}", RESTORE)


Found = Iterator[tuple[str, Packed]]  # each under the name that the unquantised model gives it


class Format(NamedTuple):
    title: str
    find: Callable[[Shelf], Found]
