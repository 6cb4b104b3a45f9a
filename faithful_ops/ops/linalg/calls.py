"""Between a call's tensors and `Matrices`: entering a kernel, loading its arguments and storing its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from faithful_ops.catalogue import Function, kernel
from faithful_ops.context import context
from faithful_ops.ops.building.graph import DOUBLE, Size, const, dtype_of, op, opmath, require, reshape, shape_of, size
from faithful_ops.ops.linalg.batch import Batch, broadcast_sizes, times
from faithful_ops.ops.linalg.matrices import Matrices

BACKWARD_STABLE = "a residual within 4 n eps; see linalg.md"


def linalg_kernel(
    *ops: str, bound: str = BACKWARD_STABLE, fixes: str = "it does not export", with_complex: bool = False
) -> Callable[[Function], Function]:
    """Enter a kernel for real and complex tensors. `with_complex` gives it to the "complex" family as well."""

    def enter(function: Function) -> Function:
        if with_complex:
            kernel(*ops, family="complex", fixes=fixes, bound=bound, inputs=("complex",))(function)
        return kernel(*ops, family="linalg", fixes=fixes, bound=bound, inputs=("real", "complex"))(function)

    return enter


@dataclass(frozen=True)
class Tensors:
    """A tensor of the call, seen as matrices under some batch axes."""

    value: ir.Value
    dtype: ir.DataType
    is_pair: bool
    sizes: Sequence[Size]
    rows: Size
    columns: Size

    def own_batch(self) -> Batch:
        return Batch(self.sizes, (self.rows, self.columns))

    def nothing(self) -> ir.Value:
        """What eager gives for a result that was not asked for."""
        return const(np.zeros((0, 2) if self.is_pair else 0), self.dtype)

    def load(self, batch: Batch | None = None) -> Matrices:
        batch = batch or self.own_batch()
        parts = op.Split(self.value, axis=-1, num_outputs=2) if self.is_pair else [self.value]

        def laid_out(x: ir.Value) -> ir.Value:
            if list(self.sizes) != batch.sizes:
                x = reshape(x, *self.sizes, self.rows, self.columns)
                x = op.Expand(x, batch.vector(*batch.sizes, 1, 1))
            x = op.Reshape(x, batch.vector(batch.count, self.rows, self.columns), allowzero=1)
            return op.Transpose(x, perm=[1, 2, 0]) if batch.is_innermost else x

        return Matrices(batch, self.dtype, *map(laid_out, parts)).to(opmath(self.dtype))


class Arguments:
    """Reads a call's tensors. Sizes that tracing knows to be equal come out as one object, so `==` tells."""

    def __init__(self) -> None:
        self._sizes: dict[object, Size] = {}
        self.is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in context().traced.values())

    def _size(self, x: ir.Value, axis: int) -> Size:
        if isinstance(dim := shape_of(x)[axis], int) or dim.value is None:
            return size(x, axis)
        if dim.value not in self._sizes:
            self._sizes[dim.value] = size(x, axis)
        return self._sizes[dim.value]

    def __call__(self, x: ir.Value, axes: int = 2, real: bool = False) -> Tensors:
        """x as matrices. With one of its own `axes` each is a single row, and with none a single entry."""
        is_pair = self.is_complex and not real
        sizes = [self._size(x, axis) for axis in range(len(shape_of(x)) - is_pair)]
        rows, columns = [1, 1, *sizes[len(sizes) - axes :]][-2:]
        return Tensors(x, dtype_of(x), is_pair, sizes[: len(sizes) - axes], rows, columns)


def widest(x: Matrices) -> Matrices:
    """x in float64, if the target has it."""
    return x.to(DOUBLE) if context().target.has_type(DOUBLE) else x


def stored(x: Matrices, *sides: Size) -> ir.Value:
    """A result: the batch axes, and then the sides given. A complex one is a pair."""
    batch = x.batch
    parts = [op.Transpose(part, perm=[2, 0, 1]) if batch.is_innermost else part for part in x.parts]
    shape = batch.vector(*batch.sizes, *sides, *[1] * (len(parts) - 1))
    parts = [op.Reshape(part, shape, allowzero=1) for part in parts]
    return op.Concat(*parts, axis=-1) if len(parts) > 1 else parts[0]


def checked(x: Matrices, fails: Matrices, rule: str) -> Matrices:
    """x, in a run that stops with an error that names `rule` if any entry of `fails` is true."""
    return x - x.holding(op.Cast(require((~fails).re, rule), to=x.dtype))


def acting_on(
    work: Callable[..., Matrices], factors: Sequence[Matrices], other: Tensors, left: bool = True
) -> Matrices:
    """`work(*factors, b)`, where b is `other`. If not `left`, b and the result are transposed.

    `work` must treat each column of b by itself. The batches broadcast, and no factor is computed twice.
    """
    own, columns = factors[0].batch, other.columns if left else other.rows
    sizes = broadcast_sizes(own.sizes, other.sizes)
    batch = Batch(sizes, (*own.sides, other.rows, other.columns))
    b = other.load(batch) if left else other.load(batch).T
    if own.count != 1 or batch.count == 1:
        result = work(*(_moved(x, batch) for x in factors), b)
        return result if left else result.T

    # One matrix for the whole batch: the right-hand sides become the columns of one.
    def side_by_side(x: ir.Value) -> ir.Value:
        x = x if batch.is_innermost else op.Transpose(x, perm=[1, 2, 0])
        return reshape(x, 1, other.rows if left else other.columns, times(columns, batch.count))

    result = work(*factors, replace(b.each(side_by_side), batch=own))

    def apart(x: ir.Value) -> ir.Value:
        x = reshape(x, result.size(0), columns, batch.count)
        return x if batch.is_innermost else op.Transpose(x, perm=[2, 0, 1])

    result = replace(result.each(apart), batch=batch)
    return result if left else result.T


def _moved(x: Matrices, batch: Batch) -> Matrices:
    """x broadcast to another batch, and laid out as that one is."""
    if (x.batch.sizes, x.batch.is_innermost) == (batch.sizes, batch.is_innermost):
        return replace(x, batch=batch)
    sides = x.size(0), x.size(1)
    return Tensors(stored(x, *sides), x.dtype, x.im is not None, x.batch.sizes, *sides).load(batch)


def columns_of(vectors: Tensors) -> Tensors:
    """Single rows, seen as single columns."""
    return replace(vectors, rows=vectors.columns, columns=1)
