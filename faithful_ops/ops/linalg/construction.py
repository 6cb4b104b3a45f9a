"""Making matrices, and taking them apart and together."""

import onnx_ir as ir

from faithful_ops.onnx.graph import FLOAT, INT32, INT64, op
from faithful_ops.onnx.sizes import Size
from faithful_ops.ops.linalg.batch import Batch
from faithful_ops.ops.linalg.matrices import Matrices


def numbers_along(batch: Batch, count: Size, axis: int = 1) -> Matrices:
    """0, 1, 2 and so on, in one row, or for axis 0 in one column. The whole batch shares it."""
    return Matrices(batch, INT64, batch.numbers(count, axis))


def as_entry(batch: Batch, size: Size) -> Matrices:
    return Matrices(batch, INT64, batch.number(size, INT64))


def filled(like: Matrices, value: float, rows: Size, columns: Size) -> Matrices:
    return like.lifted(value).spread(rows, columns)


def identity(like: Matrices, rows: Size, columns: Size) -> Matrices:
    """A real identity that the whole batch shares."""
    return numbers_along(like.batch, rows, 0).equals(numbers_along(like.batch, columns)).to(like.dtype)


def above_diagonal(batch: Batch, rows: Size, columns: Size) -> Matrices:
    return numbers_along(batch, rows, 0) < numbers_along(batch, columns)


def triangle(x: Matrices, rows: Size, columns: Size, upper: bool, strict: bool = False) -> Matrices:
    """One triangle, with zeros in place of the other, whatever that held."""
    offset = int(strict) if upper else -int(strict)
    if type(x.batch) is Batch:
        return x.each(lambda part: op.Trilu(part, x.batch.constant(offset), upper=int(upper)))
    rise = numbers_along(x.batch, columns) - numbers_along(x.batch, rows, 0)
    return x.unless(rise < offset if upper else rise > offset, 0)


def joined(axis: int, *pieces: Matrices) -> Matrices:
    """The pieces one under another, or for axis 1 side by side."""
    model = max(pieces, key=lambda piece: len(piece.parts))
    kept = [piece.as_complex_as(model) for piece in pieces if not piece.is_blank]
    if len(kept) < 2:
        return (*kept, *pieces)[0]
    return model.holding(*(model.batch.joined(parts, axis) for parts in zip(*(x.parts for x in kept), strict=True)))


def minus_one_if(condition: Matrices, like: Matrices) -> Matrices:
    """-1 where the condition holds, and 1 elsewhere."""
    return condition.to(like.dtype) * -2 + 1


def first_true(flags: Matrices) -> Matrices:
    """The position of the first true entry of a row, counted from 1, or 0 if there is none: LAPACK's `info`."""
    scores = flags.to(FLOAT)
    return joined(1, filled(scores, 0.5, 1, 1), scores).argmax().to(INT32)


def any_true(flags: Matrices) -> ir.Value:
    """A scalar: whether any entry of any matrix is true."""
    count = op.ReduceSum(op.Cast(flags.batch.flags(flags.re), to=FLOAT), keepdims=0)
    return op.Greater(count, flags.batch.constant(0, FLOAT))


def scale_of(x: Matrices, *axes: int) -> Matrices:
    """A positive number near the largest entry. After a division by it, no square overflows and not all vanish."""
    return x.larger_part().max(*axes).apply("Max", x.tiny)


def lengths_of(x: Matrices, *axes: int) -> Matrices:
    """The Euclidean norm."""
    scale = scale_of(x, *axes)
    return (x / scale).squared().sum(*axes).sqrt() * scale


def polar_form(x: Matrices) -> tuple[Matrices, Matrices]:
    """Each entry's modulus, and its sign or phase, which is 0 for a zero."""
    if x.im is None:
        return x.magnitude(), x.apply("Sign")
    scale = x.larger_part().apply("Max", x.tiny)
    length = (unit := x / scale).squared().sqrt()
    return length * scale, unit / length.apply("Max", x.tiny)
