"""How a batch of matrices lies in the graph, and arithmetic on sizes that may be known only at run time."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import evaluator

from faithful_ops.ops.building.graph import INT64, Size, const, op

SMALL_ORDER = 16
"""Matrices with no side longer than this are held with the batch innermost, so that each op runs along it."""
_FEWEST_INNERMOST = 8
"""A batch that is known to be shorter than this makes too short an inner axis."""


def _on_sizes(on_ints: Callable[[int, int], int], op_type: str) -> Callable[[Size, Size], Size]:
    def combine(a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return on_ints(a, b)
        if a is b and op_type in ("Min", "Max"):
            return a
        return getattr(op, op_type)(*(const([x]) if isinstance(x, int) else x for x in (a, b)))

    return combine


plus = _on_sizes(operator.add, "Add")
minus = _on_sizes(operator.sub, "Sub")
times = _on_sizes(operator.mul, "Mul")
over = _on_sizes(operator.floordiv, "Div")
smaller = _on_sizes(min, "Min")
larger = _on_sizes(max, "Max")


def at_most(size: Size, limit: int) -> bool:
    """Whether the size is known at export, and within the limit."""
    return isinstance(size, int) and size <= limit


def broadcast_sizes(first: Sequence[Size], second: Sequence[Size]) -> list[Size]:
    def both(a: Size, b: Size) -> Size:
        if a == b or b == 1 or (isinstance(a, int) and a != 1):
            return a
        return b if a == 1 or isinstance(b, int) else op.Where(op.Equal(a, const([1])), b, a)

    rank = max(len(first), len(second))
    return list(map(both, *([*[1] * (rank - len(sizes)), *sizes] for sizes in (first, second))))


class Batch:
    """The batch axes of one call, flattened into one. Each tensor is [count, rows, columns] or [rows, columns, count].

    It also keeps the call's constants, so that each is one node however many steps use it.
    """

    def __init__(self, sizes: Sequence[Size], sides: Sequence[Size]) -> None:
        """`sizes` are the batch axes, and `sides` the numbers of rows and columns that the matrices have."""
        self.sizes, self.sides = list(sizes), sides
        self.count: Size = functools.reduce(times, sizes) if sizes else 1
        is_small = all(at_most(side, SMALL_ORDER) for side in sides)
        self.is_innermost = is_small and not at_most(self.count, _FEWEST_INNERMOST - 1)
        self.row_axis, self.column_axis = (0, 1) if self.is_innermost else (1, 2)
        self._outermost_graph = evaluator.default()
        self._constants: dict[tuple[str, ir.DataType], ir.Value] = {}

    def constant(self, value: Any, dtype: ir.DataType = INT64) -> ir.Value:
        if (key := (repr(value), dtype)) not in self._constants:
            with evaluator.default_as(self._outermost_graph):
                self._constants[key] = const(value, dtype)
        return self._constants[key]

    def vector(self, *sizes: Size) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        parts = [self.constant((size,)) if isinstance(size, int) else size for size in sizes]
        return op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def shape(self, rows: Size, columns: Size, shared: bool = False) -> ir.Value:
        """The shape of such matrices. One that is `shared` by the whole batch has 1 for the count."""
        count = 1 if shared else self.count
        return self.vector(rows, columns, count) if self.is_innermost else self.vector(count, rows, columns)
