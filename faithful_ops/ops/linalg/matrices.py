"""A batch of real or complex matrices with Python's operators, so that each algorithm is written once for both."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.graph import BOOL, INT64
from faithful_ops.onnx.sizes import Size
from faithful_ops.onnx.terms import Comparisons
from faithful_ops.ops.linalg.batch import Batch, Plane

Entries: TypeAlias = "Matrices | float | ir.Value"
"""A value of the graph is one number for all entries."""


@dataclass(frozen=True, eq=False)
class Matrices(Comparisons):
    """Indices and masks are `Matrices` too, and a vector is a single row or column. Operators broadcast."""

    batch: Batch
    dtype: ir.DataType
    re: Plane
    im: Plane | None = None
    is_blank: bool = field(default=False, kw_only=True)
    """It has no entries, and only stands ready for a loop to join its results to."""

    @property
    def parts(self) -> list[Plane]:
        return [self.re] if self.im is None else [self.re, self.im]

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype.numpy()).eps)

    @property
    def tiny(self) -> float:
        return float(np.finfo(self.dtype.numpy()).tiny)

    def holding(self, *parts: Plane, dtype: ir.DataType | None = None) -> "Matrices":
        return Matrices(self.batch, dtype or self.dtype, *parts)

    def each(self, function: Callable[..., Plane], *args: object) -> "Matrices":
        """`function(plane, *args)`, for the real and the imaginary part alike."""
        return self.holding(*(function(plane, *args) for plane in self.parts))

    def lifted(self, other: Entries) -> "Matrices":
        return other if isinstance(other, Matrices) else self.holding(self.batch.number(other, self.dtype))

    def _op(self, op_type: str) -> Callable[..., Plane]:
        return functools.partial(self.batch.apply, op_type, self.dtype)

    def apply(self, op_type: str, *others: Entries) -> "Matrices":
        """An elementwise op on real entries."""
        dtype = BOOL if op_type in ("Equal", "Greater", "Less") else None
        return self.holding(self._op(op_type)(self.re, *(self.lifted(x).re for x in others)), dtype=dtype)

    def to(self, dtype: ir.DataType) -> "Matrices":
        if dtype == self.dtype:
            return self
        return self.holding(*(self._op("Cast")(x, to=dtype) for x in self.parts), dtype=dtype)

    def as_complex_as(self, other: "Matrices") -> "Matrices":
        if self.im is not None or other.im is None:
            return self
        return replace(self, im=self.batch.zeros_like(self.re, self.dtype))

    @property
    def real(self) -> "Matrices":
        return self.holding(self.re)

    @property
    def conj(self) -> "Matrices":
        return self if self.im is None else self.holding(self.re, self._op("Neg")(self.im))

    @property
    def T(self) -> "Matrices":
        return self.each(self.batch.transposed)

    @property
    def H(self) -> "Matrices":
        return self.T.conj

    def __neg__(self) -> "Matrices":
        return self.each(self._op("Neg"))

    def __add__(self, other: Entries) -> "Matrices":
        other = self.lifted(other)
        sums = list(map(self._op("Add"), self.parts, other.parts))
        return self.holding(*sums, *self.parts[len(sums) :], *other.parts[len(sums) :])

    def __sub__(self, other: Entries) -> "Matrices":
        other = self.lifted(other)
        gaps = list(map(self._op("Sub"), self.parts, other.parts))
        return self.holding(*gaps, *self.parts[len(gaps) :], *map(self._op("Neg"), other.parts[len(gaps) :]))

    def _bilinear(self, other: "Matrices", multiply: Callable[[Plane, Plane], Plane]) -> "Matrices":
        terms = [multiply(x, y) for x in self.parts for y in other.parts]
        if len(terms) < 4:
            return self.holding(*terms)
        return self.holding(self._op("Sub")(terms[0], terms[3]), self._op("Add")(terms[1], terms[2]))

    def __mul__(self, other: Entries) -> "Matrices":
        return self._bilinear(self.lifted(other), self._op("Mul"))

    def __matmul__(self, other: "Matrices") -> "Matrices":
        return self._bilinear(other, functools.partial(self.batch.product, dtype=self.dtype))

    def __truediv__(self, other: Entries) -> "Matrices":
        divisor = self.lifted(other)
        if divisor.im is None:
            return self.each(self._op("Div"), divisor.re)
        # Scaled so that no square overflows, and so that z / z is exactly 1.
        scale = divisor.larger_part()
        unit = divisor / scale
        return self / scale * unit.conj / unit.squared()

    def _over_parts(self, each: Callable[[Plane], Plane], both: str) -> "Matrices":
        return self.holding(functools.reduce(self._op(both), map(each, self.parts)))

    def squared(self) -> "Matrices":
        """The squared modulus."""
        return self._over_parts(lambda x: self._op("Mul")(x, x), "Add")

    def magnitude(self) -> "Matrices":
        """|re| + |im|, which is what LAPACK compares pivots by."""
        return self._over_parts(self._op("Abs"), "Add")

    def larger_part(self) -> "Matrices":
        return self._over_parts(self._op("Abs"), "Max")

    def sqrt(self) -> "Matrices":
        return self.apply("Sqrt")

    def is_zero(self) -> "Matrices":
        return (self if self.im is None else self.magnitude()).equals(0)

    def unless(self, condition: "Matrices", other: Entries) -> "Matrices":
        """`other` where the condition holds. It is many times slower than a product with a mask, but keeps NaN out."""
        choices = self.lifted(other).parts, self.parts
        count = max(map(len, choices))
        padded = (parts if len(parts) == count else [*parts, self.lifted(0).re] for parts in choices)
        return self.holding(*map(functools.partial(self._op("Where"), condition.re), *padded))

    def reduce(self, op_type: str, *axes: int) -> "Matrices":
        """By "Sum", "Prod" or "Max". The reduced axes stay, with one entry."""
        return self.each(functools.partial(self.batch.reduce, op_type), self.dtype, axes)

    def sum(self, *axes: int) -> "Matrices":
        return self.reduce("Sum", *axes)

    def max(self, *axes: int) -> "Matrices":
        return self.reduce("Max", *axes)

    def argmax(self) -> "Matrices":
        """The position of each row's first largest entry."""
        return self.holding(self.batch.argmax(self.re, self.dtype), dtype=INT64)

    def size(self, axis: int) -> Size:
        return self.batch.size(self.re, axis)

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "Matrices":
        """Slices of rows and of columns. Their bounds may be dynamic, and are clamped as Python's are."""
        cuts = index if isinstance(index, tuple) else [index]
        return self.each(self.batch.sliced, {axis: cut for axis, cut in enumerate(cuts) if cut != slice(None)})

    def row(self, index: Size) -> "Matrices":
        return self.each(self.batch.line, index, 0)

    def column(self, index: Size) -> "Matrices":
        return self.each(self.batch.line, index, 1)

    def diagonal(self, rows: Size, columns: Size) -> "Matrices":
        """As a row."""
        return self.each(self.batch.diagonal, rows, columns)

    def blank(self, axis: int = 0) -> "Matrices":
        """None of the rows, or none of the columns."""
        return replace(self[:, :0] if axis else self[:0], is_blank=True)

    def take(self, indices: "Matrices") -> "Matrices":
        """As `torch.gather` along each row."""
        return self.each(self.batch.take, self.dtype, indices.re)

    def put(self, indices: "Matrices", values: "Matrices") -> "Matrices":
        """As `torch.scatter`, on a single row of indices."""
        return self.holding(self.batch.put(self.re, self.dtype, indices.re, values.re))

    def rows_in_order(self, order: "Matrices") -> "Matrices":
        """Row i of the result is row `order[i]` of this. `order` is a row."""
        return self.each(self.batch.rows_in_order, self.dtype, order.re)

    def spread(self, rows: Size = 1, columns: Size = 1) -> "Matrices":
        """Broadcast to this many rows and columns, and to the whole batch."""
        return self.each(self.batch.spread, rows, columns)
