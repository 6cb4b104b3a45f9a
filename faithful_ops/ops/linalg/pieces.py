"""Making matrices, and taking them apart and together."""

import functools

import onnx_ir as ir

from faithful_ops.ops.building.graph import FLOAT, INT32, INT64, Size, arange, op
from faithful_ops.ops.linalg.batch import Batch, plus, times
from faithful_ops.ops.linalg.matrices import Matrices


def numbers_along(batch: Batch, count: Size, axis: int = 1) -> Matrices:
    """0, 1, 2 and so on, in one row, or for axis 0 in one column. The whole batch shares it."""
    shape = batch.shape(*((1, count) if axis else (count, 1)), shared=True)
    return Matrices(batch, INT64, op.Reshape(arange(count), shape, allowzero=1))


def as_entry(batch: Batch, size: Size) -> Matrices:
    return Matrices(batch, INT64, batch.vector(size))


def filled(like: Matrices, value: float, rows: Size, columns: Size) -> Matrices:
    return like.lifted(value).spread(rows, columns)


def identity(like: Matrices, rows: Size, columns: Size) -> Matrices:
    """A real identity that the whole batch shares."""
    return numbers_along(like.batch, rows, 0).equals(numbers_along(like.batch, columns)).to(like.dtype)


def triangle(x: Matrices, rows: Size, columns: Size, upper: bool, strict: bool = False) -> Matrices:
    """One triangle, with zeros in place of the other, whatever that held."""
    offset = int(strict) if upper else -int(strict)
    if not x.batch.is_innermost:
        return x.each(lambda part: op.Trilu(part, x.batch.constant(offset), upper=int(upper)))
    rise = numbers_along(x.batch, columns) - numbers_along(x.batch, rows, 0)
    return x.unless(rise < offset if upper else rise > offset, 0)


def diagonal_of(x: Matrices, rows: Size, columns: Size) -> Matrices:
    """The diagonal, as a row."""
    return x.reshaped(1, times(rows, columns))[:, : times(columns, columns) : plus(columns, 1)]


def joined(axis: int, *pieces: Matrices) -> Matrices:
    """The pieces one under another, or for axis 1 side by side."""
    model = max(pieces, key=lambda piece: len(piece.parts))
    kept = [piece.as_complex_as(model) for piece in pieces if not piece.is_blank]
    if len(kept) < 2:
        return (*kept, *pieces)[0]
    concat = functools.partial(op.Concat, axis=model.batch.row_axis + axis)
    return model.holding(*map(concat, *(piece.parts for piece in kept)))


def rows_in_order(x: Matrices, order: Matrices) -> Matrices:
    """Row i of the result is row `order[i]` of x. `order` is a row with an entry for each row of x."""
    batch = x.batch
    if batch.is_innermost:
        return x.take(order.T.spread(1, x.size(1)), axis=0)
    # With the batch's rows in one list, each row is one copy.
    firsts = op.Mul(op.Reshape(arange(batch.count), batch.shape(1, 1), allowzero=1), x.size(0))
    places = op.Squeeze(order.re if batch.count == 1 else op.Add(order.re, firsts), batch.vector(1))
    return x.each(lambda part: op.Gather(op.Flatten(part, axis=2), places))


def first_true(flags: Matrices) -> Matrices:
    """The position of the first true entry of a row, counted from 1, or 0 if there is none: LAPACK's `info`."""
    scores = flags.to(FLOAT)
    return joined(1, filled(scores, 0.5, 1, 1), scores).argmax(1).to(INT32)


def any_true(flags: Matrices) -> ir.Value:
    """A scalar: whether any entry of any matrix is true."""
    count = op.ReduceSum(flags.to(FLOAT).re, keepdims=0)
    return op.Greater(count, flags.batch.constant(0, FLOAT))


def scale_of(x: Matrices, *axes: int) -> Matrices:
    """A positive number near the largest entry. After a division by it, no square overflows and not all vanish."""
    return x.larger_part().max(*axes).apply("Max", x.limits.tiny)


def lengths_of(x: Matrices, *axes: int) -> Matrices:
    """The Euclidean norm."""
    scale = scale_of(x, *axes)
    return (x / scale).squared().sum(*axes).sqrt() * scale


def polar_form(x: Matrices) -> tuple[Matrices, Matrices]:
    """Each entry's modulus, and its sign or phase, which is 0 for a zero."""
    if x.im is None:
        return x.magnitude(), x.apply("Sign")
    scale = x.larger_part().apply("Max", x.limits.tiny)
    length = (unit := x / scale).squared().sqrt()
    return length * scale, unit / length.apply("Max", x.limits.tiny)
