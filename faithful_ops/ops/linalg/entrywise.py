"""Very many tiny matrices, with each entry a tensor of its own that runs along the batch.

Those tensors stay in the cache. Slicing and transposing take no nodes, and nor does arithmetic on known zeros and ones.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import BOOL, INT64, emit, op
from faithful_ops.onnx.sizes import Size
from faithful_ops.ops.linalg.batch import Batch, Plane

Item: TypeAlias = Any
"""One entry of every matrix: a Python number, a tensor [count], or a `Choice`."""

_FOLDED: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Less": operator.lt,
    "Greater": operator.gt,
    "Equal": operator.eq,
    "Cast": lambda x: x + 0,
}
_STEP_OF = {"Sum": "Add", "Prod": "Mul", "Max": "Max"}


@dataclass(frozen=True, eq=False)
class Choice:
    """An index, as a mask of ones and zeros for each value that it can have. To multiply is faster than to select."""

    masks: dict[int, Item]


def _is_number(x: Item) -> bool:
    return isinstance(x, int | float | np.number)


def _grid(rows: Iterable[Iterable[Item]]) -> np.ndarray:
    return np.array([list(row) for row in rows], dtype=object)


class EntrywiseBatch(Batch):
    """A plane is a NumPy matrix of items. It cannot pass through a Loop."""

    def __init__(self, sizes: Sequence[Size], sides: Sequence[Size], mask_type: ir.DataType) -> None:
        super().__init__(sizes, sides)
        self._mask_type = mask_type
        self._known: dict[tuple[Any, ...], ir.Value] = {}

    def _tensor(self, x: Item, dtype: ir.DataType, whole: bool = False) -> ir.Value:
        """The item as a value of the graph. A number is a scalar, unless it is wanted for the `whole` batch."""
        if isinstance(x, Choice):
            total = self._mix([(mask, value) for value, mask in x.masks.items()], self._mask_type)
            x = self._on_items("Cast", self._mask_type, total, to=dtype)
        if not _is_number(x):
            return x
        number = self.constant(x, dtype)
        return self._node("Expand", number, self.vector(self.count)) if whole else number

    def _node(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        if (key := (op_type, *inputs, *attributes.values())) not in self._known:
            self._known[key] = emit(op_type, *inputs, **attributes)
        return self._known[key]

    def _on_items(self, op_type: str, dtype: ir.DataType, *items: Item, **attributes: Any) -> Item:
        all_known = all(map(_is_number, items))
        if all_known and op_type in _FOLDED:
            return _FOLDED[op_type](*items)
        if op_type == "Where" and _is_number(items[0]):
            return items[1] if items[0] else items[2]
        for known, other in (items[::-1], items) if op_type in ("Add", "Mul") else ():
            if _is_number(known) and known == (op_type == "Mul"):
                return other
            if _is_number(known) and known == 0:
                return 0
        if op_type == "Sub" and _is_number(items[1]) and items[1] == 0:
            return items[0]
        whole = not any(isinstance(x, ir.Value) for x in items)
        return self._node(op_type, *(self._tensor(x, dtype, whole) for x in items), **attributes)

    def _mix(self, options: Sequence[tuple[Item, Item]], dtype: ir.DataType) -> Item:
        """For each matrix, the item whose mask is 1."""
        if dtype == INT64:
            masks = [(mask, self._masks(index, 0)) for mask, index in options]
            values = sorted({value for _, inner in masks for value in inner})
            return Choice(
                {v: self._mix([(mask, inner.get(v, 0)) for mask, inner in masks], self._mask_type) for v in values}
            )
        if dtype != self._mask_type:
            options = [(self._on_items("Cast", self._mask_type, mask, to=dtype), x) for mask, x in options]
        terms = (self._on_items("Mul", dtype, mask, x) for mask, x in options)
        return functools.reduce(functools.partial(self._on_items, "Add", dtype), terms)

    def _masks(self, index: Item, count: int) -> dict[int, Item]:
        if isinstance(index, ir.Value):
            tests = (self._on_items("Equal", INT64, index, value) for value in range(count))
            return dict(enumerate(self._node("Cast", test, to=self._mask_type) for test in tests))
        return index.masks if isinstance(index, Choice) else {index: 1}

    def laid_out(self, x: ir.Value, rows: Any, columns: Any) -> Plane:
        x = op.Reshape(x, self.vector(self.count, rows * columns), allowzero=1)
        x, places = op.Transpose(x, perm=[1, 0]), np.arange(rows * columns).reshape(rows, columns)
        return _grid((op.Gather(x, self.constant(int(place))) for place in row) for row in places)

    def as_tensor(self, x: Plane, dtype: ir.DataType) -> ir.Value:
        entries = op.Concat(*(self._tensor(item, dtype, True) for item in x.flat), axis=0)
        return op.Transpose(op.Reshape(entries, self.vector(x.size, self.count), allowzero=1), perm=[1, 0])

    def number(self, value: float | Size, dtype: ir.DataType) -> Plane:
        return _grid([[value]])

    def numbers(self, count: Any, axis: int) -> Plane:
        return _grid([range(count)]) if axis else _grid([range(count)]).T

    def apply(self, op_type: str, dtype: ir.DataType, *planes: Plane, **attributes: Any) -> Plane:
        return np.frompyfunc(functools.partial(self._on_items, op_type, dtype, **attributes), len(planes), 1)(*planes)

    def flags(self, x: Plane) -> ir.Value:
        return self._tensor(functools.reduce(functools.partial(self._on_items, "Or", BOOL), x.flat), BOOL)

    def size(self, x: Plane, axis: int) -> Size:
        return x.shape[axis]

    def spread(self, x: Plane, rows: Any, columns: Any) -> Plane:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, (rows, columns)))

    def transposed(self, x: Plane) -> Plane:
        return x.T

    def sliced(self, x: Plane, cuts: dict[int, slice]) -> Plane:
        return x[cuts.get(0, slice(None)), cuts.get(1, slice(None))]

    def line(self, x: Plane, index: Size, axis: int) -> Plane:
        return x.take([index], axis)

    def as_row(self, x: Plane, length: Size) -> Plane:
        return x.reshape(1, length)

    def diagonal(self, x: Plane, rows: Size, columns: Size) -> Plane:
        return x.diagonal()[None]

    def joined(self, planes: Sequence[Plane], axis: int) -> Plane:
        return np.concatenate(planes, axis)

    def reduce(self, op_type: str, x: Plane, dtype: ir.DataType, axes: Sequence[int]) -> Plane:
        step = np.frompyfunc(functools.partial(self._on_items, _STEP_OF[op_type], dtype), 2, 1)
        return functools.reduce(lambda x, axis: step.reduce(x, axis, keepdims=True), axes, x)

    def argmax(self, x: Plane, dtype: ir.DataType) -> Plane:
        def first_largest(row: Sequence[Item]) -> Choice:
            # From the end: an entry wins if it is as large as all after it, and none before it has won.
            best, wins = row[-1], []
            for item in row[-2::-1]:
                wins.append(self._on_items("GreaterOrEqual", dtype, item, best))
                best = self._on_items("Max", dtype, item, best)
            masks, undecided = [], 1
            for test in reversed(wins):
                masks.append(self._on_items("Mul", kind, undecided, self._node("Cast", test, to=kind)))
                undecided = self._on_items("Sub", kind, undecided, masks[-1])
            return Choice(dict(enumerate([*masks, undecided])))

        kind = self._mask_type
        return _grid([first_largest(row)] for row in x)

    def take(self, x: Plane, dtype: ir.DataType, indices: Plane) -> Plane:
        return _grid(
            [self._mix([(mask, row[i]) for i, mask in self._masks(index, len(row)).items()], dtype) for index in wanted]
            for row, wanted in zip(x, indices, strict=True)
        ).reshape(indices.shape)

    def put(self, x: Plane, dtype: ir.DataType, indices: Plane, values: Plane) -> Plane:
        (row,) = x.copy()
        for index, value in zip(indices.flat, values.flat, strict=True):
            for i, mask in self._masks(index, len(row)).items():
                row[i] = self._mix([(self._on_items("Sub", self._mask_type, 1, mask), row[i]), (mask, value)], dtype)
        return row[None]

    def rows_in_order(self, x: Plane, dtype: ir.DataType, order: Plane) -> Plane:
        return self.take(x.T, dtype, self.spread(order, x.shape[1], 1)).T

    def product(self, x: Plane, y: Plane, dtype: ir.DataType) -> Plane:
        return self.reduce("Sum", self.apply("Mul", dtype, x[:, :, None], y), dtype, [1])[:, 0]
