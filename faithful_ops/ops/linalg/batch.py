"""How a batch of matrices lies in the graph, and the ops that depend on that."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import onnx_ir as ir
from onnxscript import evaluator

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import DOUBLE, INT32, INT64, const, emit, op
from faithful_ops.onnx.products import product
from faithful_ops.onnx.sizes import END, Size, arange, plus, times
from faithful_ops.onnx.target import Fault

Plane: TypeAlias = Any
"""The real or the imaginary parts of all the matrices, in the form that their `Batch` keeps."""


class Batch:
    """The batch axes of one call, flattened into one. A plane is a tensor [count, rows, columns].

    Axis 0 of a matrix runs down its rows, and axis 1 along them.
    """

    first_axis = 1

    def __init__(self, sizes: Sequence[Size], sides: Sequence[Size]) -> None:
        """`sizes` are the batch axes, and `sides` the numbers of rows and columns that the matrices have."""
        self.sizes, self.sides = list(sizes), sides
        self.count: Size = functools.reduce(times, sizes) if sizes else 1
        self._outermost_graph = evaluator.default()
        self._constants: dict[tuple[str, ir.DataType], ir.Value] = {}

    def constant(self, value: Any, dtype: ir.DataType = INT64) -> ir.Value:
        """One node, however many steps and loops use it."""
        if (key := (repr(value), dtype)) not in self._constants:
            with evaluator.default_as(self._outermost_graph):
                self._constants[key] = const(value, dtype)
        return self._constants[key]

    def vector(self, *sizes: Size) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        parts = [self.constant((size,)) if isinstance(size, int) else size for size in sizes]
        return op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def _shape(self, count: Size, rows: Size, columns: Size) -> ir.Value:
        return self.vector(count, rows, columns)

    def _axes(self, axes: Sequence[int]) -> ir.Value:
        return self.vector(*(self.first_axis + axis for axis in axes))

    def laid_out(self, x: ir.Value, rows: Size, columns: Size) -> Plane:
        """The plane for a tensor whose leading axes are the batch."""
        return op.Reshape(x, self.vector(self.count, rows, columns), allowzero=1)

    def as_tensor(self, x: Plane, dtype: ir.DataType) -> ir.Value:
        """The entries, in the order of [count, rows, columns]."""
        return x

    def stacked(self, x: ir.Value, rows: Size, columns: Size) -> Plane:
        """The plane for the vectors that the passes of a Loop gave, with one in each row."""
        return op.Transpose(op.Reshape(x, self.vector(rows, self.count, columns), allowzero=1), perm=[1, 0, 2])

    def number(self, value: float | Size, dtype: ir.DataType) -> Plane:
        if isinstance(value, ir.Value):
            return value
        # Some runtimes keep a constant where its readers outside Loops want it, and do not copy it for those inside.
        # So the two get different shapes, and neither is that of a Slice's bound. A scalar would broadcast slowly.
        return self.constant([[[value]]] if evaluator.default() is self._outermost_graph else [[value]], dtype)

    def numbers(self, count: Size, axis: int) -> Plane:
        return op.Reshape(arange(count), self._shape(1, *((1, count) if axis else (count, 1))), allowzero=1)

    def apply(self, op_type: str, dtype: ir.DataType, *planes: Plane, **attributes: Any) -> Plane:
        """An elementwise op on entries of type `dtype`."""
        return emit(op_type, *planes, **attributes)

    def flags(self, x: Plane) -> ir.Value:
        """A boolean tensor that has a true entry if the plane has."""
        return x

    def zeros_like(self, x: Plane, dtype: ir.DataType) -> Plane:
        return op.Expand(self.constant(0, dtype), op.Shape(x))

    def size(self, x: Plane, axis: int) -> Size:
        return op.Shape(x, start=self.first_axis + axis, end=self.first_axis + axis + 1)

    def spread(self, x: Plane, rows: Size, columns: Size) -> Plane:
        return op.Expand(x, self._shape(self.count, rows, columns))

    def transposed(self, x: Plane) -> Plane:
        return op.Transpose(x, perm=[0, 2, 1])

    def sliced(self, x: Plane, cuts: dict[int, slice]) -> Plane:
        starts = self.vector(*(0 if cut.start is None else cut.start for cut in cuts.values()))
        ends = self.vector(*(END if cut.stop is None else cut.stop for cut in cuts.values()))
        return op.Slice(x, starts, ends, self._axes(list(cuts)))

    def line(self, x: Plane, index: Size, axis: int) -> Plane:
        # As with `number`, the constant must not be one that a Slice uses too.
        return op.Gather(
            x, self.constant([index], INT32) if isinstance(index, int) else index, axis=self.first_axis + axis
        )

    def as_row(self, x: Plane, length: Size) -> Plane:
        return op.Reshape(x, self._shape(self.count, 1, length), allowzero=1)

    def diagonal(self, x: Plane, rows: Size, columns: Size) -> Plane:
        flat = self.as_row(x, times(rows, columns))
        end, stride = self.vector(times(columns, columns)), self.vector(plus(columns, 1))
        return op.Slice(flat, self.vector(0), end, self._axes([1]), stride)

    def joined(self, planes: Sequence[Plane], axis: int) -> Plane:
        return op.Concat(*planes, axis=self.first_axis + axis)

    def reduce(self, op_type: str, x: Plane, dtype: ir.DataType, axes: Sequence[int]) -> Plane:
        return emit(f"Reduce{op_type}", x, self._axes(axes))

    def argmax(self, x: Plane, dtype: ir.DataType) -> Plane:
        return op.ArgMax(x, axis=self.first_axis + 1)

    def take(self, x: Plane, dtype: ir.DataType, indices: Plane) -> Plane:
        return op.GatherElements(x, indices, axis=self.first_axis + 1)

    def put(self, x: Plane, dtype: ir.DataType, indices: Plane, values: Plane) -> Plane:
        return op.ScatterElements(x, indices, values, axis=self.first_axis + 1)

    def rows_in_order(self, x: Plane, dtype: ir.DataType, order: Plane) -> Plane:
        # With the whole batch's rows in one list, each row is one copy.
        if self.count != 1:
            matrices = op.Reshape(arange(self.count), self._shape(self.count, 1, 1), allowzero=1)
            order = op.Add(order, op.Mul(matrices, self.size(x, 0)))
        return op.Gather(op.Flatten(x, axis=2), op.Squeeze(order, self.vector(1)))

    def product(self, x: Plane, y: Plane, dtype: ir.DataType) -> Plane:
        if dtype == DOUBLE and target_suffers(Fault.FUSES_FLOAT64_TRANSPOSE):
            x, y = op.Sum(x), op.Sum(y)  # This does nothing, but it keeps a Transpose away from the product.
        return product(x, y, dtype, mind_infinities=False)


class InnermostBatch(Batch):
    """Many small matrices. A plane is [rows, columns, count], so that each op runs along the batch."""

    first_axis = 0

    def _shape(self, count: Size, rows: Size, columns: Size) -> ir.Value:
        return self.vector(rows, columns, count)

    def laid_out(self, x: ir.Value, rows: Size, columns: Size) -> Plane:
        # On two axes and behind a Flatten, or an optimiser would merge this Transpose and the next into a slow one.
        flat = op.Reshape(x, self.vector(self.count, times(rows, columns)), allowzero=1)
        return self.stacked(op.Flatten(op.Transpose(flat, perm=[1, 0])), rows, columns)

    def as_tensor(self, x: Plane, dtype: ir.DataType) -> ir.Value:
        return op.Transpose(op.Flatten(x, axis=2), perm=[1, 0])

    def stacked(self, x: ir.Value, rows: Size, columns: Size) -> Plane:
        return op.Reshape(x, self._shape(self.count, rows, columns), allowzero=1)

    def transposed(self, x: Plane) -> Plane:
        return op.Transpose(x, perm=[1, 0, 2])

    def reduce(self, op_type: str, x: Plane, dtype: ir.DataType, axes: Sequence[int]) -> Plane:
        # A reduction over the middle axis is ten times as fast as one over the first.
        x = super().reduce(op_type, x, dtype, [1]) if 1 in axes else x
        return self.transposed(super().reduce(op_type, self.transposed(x), dtype, [1])) if 0 in axes else x

    def rows_in_order(self, x: Plane, dtype: ir.DataType, order: Plane) -> Plane:
        return op.GatherElements(x, self.spread(self.transposed(order), 1, self.size(x, 1)), axis=0)

    def product(self, x: Plane, y: Plane, dtype: ir.DataType) -> Plane:
        return op.ReduceSum(op.Mul(op.Unsqueeze(x, self.vector(2)), y), self.vector(1), keepdims=0)
