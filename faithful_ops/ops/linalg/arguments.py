"""Between a call's tensors and `Matrices`: entering a kernel, loading its arguments and storing its results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from faithful_ops.onnx.checks import require, zero_if_reported
from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import DOUBLE, const, dtype_of, has_float64, op, opmath, shape_of
from faithful_ops.onnx.sizes import Size, at_most, broadcast_sizes, reshape, size, times
from faithful_ops.ops.linalg.batch import Batch, InnermostBatch
from faithful_ops.ops.linalg.construction import any_true, filled, joined
from faithful_ops.ops.linalg.entrywise import EntrywiseBatch
from faithful_ops.ops.linalg.matrices import Matrices
from faithful_ops.registry import Function, kernel

BACKWARD_STABLE = "a residual within 4 n eps"

ENTRYWISE_ORDER = 4
"""Entry by entry, elimination takes some 400 nodes at this order, and their number grows with its cube."""
_SMALL_ORDER = 16
# A batch that is known to be shorter than these does not repay the layout. A dynamic one counts as long.
_FEWEST_ENTRYWISE, _FEWEST_INNERMOST = 256, 8


def linalg_kernel(
    *ops: str, bound: str = BACKWARD_STABLE, fixes: str = "it does not export", with_complex: bool = False
) -> Callable[[Function], Function]:
    """Enter a kernel for real and complex tensors. `with_complex` gives it to the "complex" family as well."""

    def enter(function: Function) -> Function:
        if with_complex:
            kernel(*ops, family="complex", fixes=fixes, bound=bound, inputs=("complex",))(function)
        return kernel(*ops, family="linalg", fixes=fixes, bound=bound, inputs=("real", "complex"))(function)

    return enter


def _batch_for(sizes: Sequence[Size], sides: Sequence[Size], dtype: ir.DataType, entrywise: int) -> Batch:
    """The fastest layout. Matrices with no side over `entrywise` may be taken apart, so they must not meet a Loop."""
    count = math.prod(size if isinstance(size, int) else math.inf for size in sizes)
    if count >= _FEWEST_ENTRYWISE and all(at_most(side, entrywise) and side != 0 for side in sides):
        return EntrywiseBatch(sizes, sides, opmath(dtype))
    is_small = count >= _FEWEST_INNERMOST and all(at_most(side, _SMALL_ORDER) for side in sides)
    return (InnermostBatch if is_small else Batch)(sizes, sides)


@dataclass(frozen=True)
class Tensors:
    """A tensor of the call, seen as matrices under some batch axes."""

    value: ir.Value
    dtype: ir.DataType
    is_pair: bool
    sizes: Sequence[Size]
    rows: Size
    columns: Size

    def nothing(self) -> ir.Value:
        """What eager gives for a result that was not asked for."""
        return const(np.zeros((0, 2) if self.is_pair else 0), self.dtype)

    def widest(self) -> "Tensors":
        """These in float64, if the target has it."""
        if self.dtype == DOUBLE or not has_float64():
            return self
        return replace(self, value=op.Cast(self.value, to=DOUBLE), dtype=DOUBLE)

    def load(self, batch: Batch | None = None, entrywise: int = ENTRYWISE_ORDER) -> Matrices:
        """The matrices, broadcast to `batch` or else in one of their own. `entrywise` is as for `_batch_for`."""
        batch = batch or _batch_for(self.sizes, (self.rows, self.columns), self.dtype, 0 if self.is_pair else entrywise)
        parts = op.Split(self.value, axis=-1, num_outputs=2) if self.is_pair else [self.value]
        if list(self.sizes) != batch.sizes:
            shape = batch.vector(*batch.sizes, 1, 1)
            parts = [op.Expand(reshape(x, *self.sizes, self.rows, self.columns), shape) for x in parts]
        planes = (batch.laid_out(x, self.rows, self.columns) for x in parts)
        return Matrices(batch, self.dtype, *planes).to(opmath(self.dtype))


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
    return x.to(DOUBLE) if has_float64() else x


def is_widened(x: Matrices) -> bool:
    """Whether x is in float64 though the call's results are of 32 bits."""
    return x.dtype == DOUBLE and any(r.dtype in (torch.float32, torch.complex64) for r in context().traced_results())


def stored(x: Matrices, *sides: Size) -> ir.Value:
    """A result: the batch axes, and then the sides given. A complex one is a pair."""
    batch = x.batch
    shape = batch.vector(*batch.sizes, *sides, *[1] * (len(x.parts) - 1))
    parts = [op.Reshape(batch.as_tensor(part, x.dtype), shape, allowzero=1) for part in x.parts]
    return op.Concat(*parts, axis=-1) if len(parts) > 1 else parts[0]


def checked(x: Matrices, fails: Matrices, rule: str) -> Matrices:
    """x, unless an entry of the row `fails` is true. Then the run stops and names `rule`, or that matrix is NaN."""
    if not x.dtype.is_floating_point():
        return x - x.lifted(op.Cast(require(op.Not(any_true(fails)), rule), to=x.dtype))
    failures = fails.to(x.dtype)
    failures = joined(1, filled(failures, 0, 1, 1), failures).sum(1)
    spoiler = (failures.lifted(0) - failures).sqrt() + failures.lifted(zero_if_reported(any_true(fails), rule, x.dtype))
    spoiler = moved(spoiler, x.batch, 1, 1)
    return x - x.holding(*[spoiler.re] * len(x.parts))


def moved(x: Matrices, batch: Batch, *sides: Size) -> Matrices:
    """x broadcast to another batch, and laid out as that one is. An entrywise one needs the `sides` as numbers."""
    if (x.batch.sizes, type(x.batch)) == (batch.sizes, type(batch)):
        return replace(x, batch=batch)
    sides = sides or (x.size(0), x.size(1))
    return Tensors(stored(x, *sides), x.dtype, x.im is not None, x.batch.sizes, *sides).load(batch)


def in_fastest_layout(x: Matrices, rows: Size, columns: Size) -> Matrices:
    batch = _batch_for(x.batch.sizes, (rows, columns), x.dtype, ENTRYWISE_ORDER if x.im is None else 0)
    return moved(x, batch, rows, columns)


def acting_on(
    work: Callable[..., Matrices], factors: Sequence[Matrices], other: Tensors, left: bool = True
) -> Matrices:
    """`work(*factors, b)`, where b is `other`. If not `left`, b and the result are transposed.

    `work` must treat each column of b by itself. The batches broadcast, and no factor is computed twice.
    """
    own, sides = factors[0].batch, (other.rows, other.columns)
    rows, columns = sides if left else sides[::-1]
    sizes = broadcast_sizes(own.sizes, other.sizes)
    if own.count != 1 or all(size == 1 for size in sizes):
        is_entrywise = isinstance(own, EntrywiseBatch) and at_most(columns, ENTRYWISE_ORDER)
        batch = _batch_for(sizes, (*own.sides, *sides), other.dtype, _SMALL_ORDER if is_entrywise else 0)
        b = other.load(batch)
        result = work(*(moved(x, batch) for x in factors), b if left else b.T)
        return result if left else result.T
    # One matrix for the whole batch. With the batch innermost, all the right-hand sides are the columns of one.
    batch = InnermostBatch(sizes, sides)
    b = other.load(batch) if left else other.load(batch).T
    result = work(*factors, replace(b.each(reshape, 1, rows, times(columns, batch.count)), batch=own))
    result = replace(result.each(reshape, result.size(0), columns, batch.count), batch=batch)
    return result if left else result.T
