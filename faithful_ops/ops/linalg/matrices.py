"""A batch of real or complex matrices with Python's operators, so that each algorithm is written once for both."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from faithful_ops.context import target_suffers
from faithful_ops.ops.building.graph import BOOL, DOUBLE, END, INT64, Size, op
from faithful_ops.ops.building.products import product
from faithful_ops.ops.linalg.batch import Batch
from faithful_ops.targets import Fault

Entries: TypeAlias = "Matrices | float"


@dataclass(frozen=True, eq=False)
class Matrices:
    """Indices and masks are `Matrices` too, and a vector is a single row or column. Operators broadcast."""

    batch: Batch
    dtype: ir.DataType
    re: ir.Value
    im: ir.Value | None = None
    is_blank: bool = field(default=False, kw_only=True)
    """It has no entries, and only stands ready for a loop to join its results to."""

    @property
    def parts(self) -> list[ir.Value]:
        return [self.re] if self.im is None else [self.re, self.im]

    @property
    def limits(self) -> np.finfo:
        return np.finfo(self.dtype.numpy())

    def holding(self, *parts: ir.Value, dtype: ir.DataType | None = None) -> "Matrices":
        return Matrices(self.batch, dtype or self.dtype, *parts)

    def each(self, function: Callable[[ir.Value], ir.Value]) -> "Matrices":
        """Apply a function to the real and the imaginary part alike."""
        return self.holding(*map(function, self.parts))

    def lifted(self, other: Entries) -> "Matrices":
        return other if isinstance(other, Matrices) else self.holding(self.batch.constant(other, self.dtype))

    def apply(self, op_type: str, *others: Entries, dtype: ir.DataType | None = None) -> "Matrices":
        """An elementwise op on real entries."""
        return self.holding(getattr(op, op_type)(self.re, *(self.lifted(x).re for x in others)), dtype=dtype)

    def to(self, dtype: ir.DataType) -> "Matrices":
        return self if dtype == self.dtype else self.holding(*(op.Cast(x, to=dtype) for x in self.parts), dtype=dtype)

    def as_complex_as(self, other: "Matrices") -> "Matrices":
        if self.im is not None or other.im is None:
            return self
        return replace(self, im=op.Expand(self.lifted(0).re, op.Shape(self.re)))

    @property
    def real(self) -> "Matrices":
        return self.holding(self.re)

    @property
    def conj(self) -> "Matrices":
        return self if self.im is None else self.holding(self.re, op.Neg(self.im))

    @property
    def T(self) -> "Matrices":
        return self.each(lambda x: op.Transpose(x, perm=[1, 0, 2] if self.batch.is_innermost else [0, 2, 1]))

    @property
    def H(self) -> "Matrices":
        return self.T.conj

    def __neg__(self) -> "Matrices":
        return self.each(op.Neg)

    def __add__(self, other: Entries) -> "Matrices":
        other = self.lifted(other)
        sums = list(map(op.Add, self.parts, other.parts))
        return self.holding(*sums, *self.parts[len(sums) :], *other.parts[len(sums) :])

    def __sub__(self, other: Entries) -> "Matrices":
        other = self.lifted(other)
        gaps = list(map(op.Sub, self.parts, other.parts))
        return self.holding(*gaps, *self.parts[len(gaps) :], *map(op.Neg, other.parts[len(gaps) :]))

    def _bilinear(self, other: "Matrices", multiply: Callable[[ir.Value, ir.Value], ir.Value]) -> "Matrices":
        terms = [multiply(x, y) for x in self.parts for y in other.parts]
        if len(terms) < 4:
            return self.holding(*terms)
        return self.holding(op.Sub(terms[0], terms[3]), op.Add(terms[1], terms[2]))

    def __mul__(self, other: Entries) -> "Matrices":
        return self._bilinear(self.lifted(other), op.Mul)

    def __matmul__(self, other: "Matrices") -> "Matrices":
        def across_the_batch(x: ir.Value, y: ir.Value) -> ir.Value:
            terms = op.Mul(op.Unsqueeze(x, self.batch.vector(2)), y)
            return op.ReduceSum(terms, self.batch.vector(1), keepdims=0)

        def whole(x: ir.Value, y: ir.Value) -> ir.Value:
            if self.dtype == DOUBLE and target_suffers(Fault.FUSES_FLOAT64_TRANSPOSE):
                x, y = op.Sum(x), op.Sum(y)  # This does nothing, but it keeps a Transpose away from the product.
            return product(x, y, self.dtype, mind_infinities=False)

        return self._bilinear(other, across_the_batch if self.batch.is_innermost else whole)

    def __truediv__(self, other: Entries) -> "Matrices":
        divisor = self.lifted(other)
        if divisor.im is None:
            return self.each(lambda x: op.Div(x, divisor.re))
        # Scaled so that no square overflows, and so that z / z is exactly 1.
        scale = divisor.larger_part()
        unit = divisor / scale
        return self / scale * unit.conj / unit.squared()

    def _over_parts(self, each: Callable[[ir.Value], ir.Value], both: Callable[..., ir.Value]) -> "Matrices":
        return self.holding(functools.reduce(both, map(each, self.parts)))

    def squared(self) -> "Matrices":
        """The squared modulus."""
        return self._over_parts(lambda x: op.Mul(x, x), op.Add)

    def magnitude(self) -> "Matrices":
        """|re| + |im|, which is what LAPACK compares pivots by."""
        return self._over_parts(op.Abs, op.Add)

    def larger_part(self) -> "Matrices":
        return self._over_parts(op.Abs, op.Max)

    def sqrt(self) -> "Matrices":
        return self.apply("Sqrt")

    def __lt__(self, other: Entries) -> "Matrices":
        return self.apply("Less", other, dtype=BOOL)

    def __gt__(self, other: Entries) -> "Matrices":
        return self.apply("Greater", other, dtype=BOOL)

    def equals(self, other: Entries) -> "Matrices":
        return self.apply("Equal", other, dtype=BOOL)

    def is_zero(self) -> "Matrices":
        return (self if self.im is None else self.magnitude()).equals(0)

    def __and__(self, other: "Matrices") -> "Matrices":
        return self.apply("And", other)

    def __or__(self, other: "Matrices") -> "Matrices":
        return self.apply("Or", other)

    def __invert__(self) -> "Matrices":
        return self.apply("Not")

    def unless(self, condition: "Matrices", other: Entries) -> "Matrices":
        """`other` where the condition holds."""
        choices = self.lifted(other).parts, self.parts
        count = max(map(len, choices))
        padded = (parts if len(parts) == count else [*parts, self.lifted(0).re] for parts in choices)
        return self.holding(*map(functools.partial(op.Where, condition.re), *padded))

    def _axes(self, axes: tuple[int, ...]) -> ir.Value:
        return self.batch.vector(*(self.batch.row_axis + axis for axis in axes))

    def reduce(self, op_type: str, *axes: int) -> "Matrices":
        """Axis 0 runs down the rows, and axis 1 along them. The reduced axes stay, with one entry."""
        return self.each(lambda x: getattr(op, op_type)(x, self._axes(axes)))

    def sum(self, *axes: int) -> "Matrices":
        return self.reduce("ReduceSum", *axes)

    def max(self, *axes: int) -> "Matrices":
        return self.reduce("ReduceMax", *axes)

    def argmax(self, axis: int) -> "Matrices":
        return self.holding(op.ArgMax(self.re, axis=self.batch.row_axis + axis), dtype=INT64)

    def size(self, axis: int) -> ir.Value:
        return op.Shape(self.re, start=self.batch.row_axis + axis, end=self.batch.row_axis + axis + 1)

    def __getitem__(self, index: Any) -> "Matrices":
        """Slices of rows and of columns. Their bounds may be dynamic, and are clamped as Python's are."""
        cuts = {axis: cut for axis, cut in enumerate(np.index_exp[index]) if cut != slice(None)}
        starts = self.batch.vector(*(0 if cut.start is None else cut.start for cut in cuts.values()))
        ends = self.batch.vector(*(END if cut.stop is None else cut.stop for cut in cuts.values()))
        steps = [1 if cut.step is None else cut.step for cut in cuts.values()]
        strides = [self.batch.vector(*steps)] if any(step != 1 for step in steps) else []
        return self.each(lambda x: op.Slice(x, starts, ends, self._axes(tuple(cuts)), *strides))

    def blank(self, axis: int = 0) -> "Matrices":
        """None of the rows, or none of the columns."""
        return replace(self[:, :0] if axis else self[:0], is_blank=True)

    def take(self, indices: "Matrices", axis: int = 1) -> "Matrices":
        """As `torch.gather`."""
        return self.each(lambda x: op.GatherElements(x, indices.re, axis=self.batch.row_axis + axis))

    def spread(self, rows: Size = 1, columns: Size = 1) -> "Matrices":
        """Broadcast to this many rows and columns, and to the whole batch."""
        shape = self.batch.shape(rows, columns)
        return self.each(lambda x: op.Expand(x, shape))

    def reshaped(self, rows: Size, columns: Size) -> "Matrices":
        shape = self.batch.shape(rows, columns)
        return self.each(lambda x: op.Reshape(x, shape, allowzero=1))
