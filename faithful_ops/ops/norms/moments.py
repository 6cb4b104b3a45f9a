"""The mean and variance of rows of any length, without the drift of one long float32 sum."""

import onnx_ir as ir
import torch

from faithful_ops.onnx.control_flow import choose_all
from faithful_ops.onnx.graph import DOUBLE, FLOAT, const, op, rank_of
from faithful_ops.onnx.sizes import Size, cut, ints, reshape, size
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.entries import math_kernel
from faithful_ops.registry import own_op

_SHORT = 2**12
"""Up to this many items, one running sum stays within 1e-6."""
_PIECE = 2**10
Moments = tuple[Term, Term]


def _eager_moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return mean, variance


@own_op("row_moments(Tensor x) -> (Tensor, Tensor)", eager=_eager_moments)
def _traced_moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty((*x.shape[:-1], 1)), x.new_empty((*x.shape[:-1], 1))


def two_pass_moments(x: Term, axes: list[int]) -> Moments:
    mean = x.along("ReduceMean", axes)
    centred = x - mean
    return mean, (centred * centred).along("ReduceMean", axes)


def _of_short_rows(x: ir.Value) -> Moments:
    return two_pass_moments(as_term(x, FLOAT), [-1])


def _of_pieces(x: ir.Value, outer: ir.Value, count: Size, width: int) -> Moments:
    """[..., count], for rows of `count` pieces."""
    mean, spread = _of_short_rows(reshape(x, outer, count, width))
    return mean.along("Squeeze", [-1]), spread.along("Squeeze", [-1])


def _combined(means: Term, spreads: Term, shares: Term | float) -> Moments:
    """The variance is that within the pieces plus that between."""
    mean = (means * shares).along("ReduceSum", [-1])
    return mean, ((spreads + (means - mean) * (means - mean)) * shares).along("ReduceSum", [-1])


def _of_long_rows(x: ir.Value, length: Size) -> Moments:
    outer, last_axis = op.Shape(x, end=-1), rank_of(x) - 1
    if isinstance(length, int) and (width := max(n for n in range(1, _SHORT + 1) if length % n == 0)) >= _PIECE // 4:
        return _combined(*_of_pieces(x, outer, length // width, width), width / length)
    # Whole pieces, and a last one of at least one item.
    count = op.Div(op.Sub(ints(length), const([1])), const([_PIECE]))
    rest = op.Sub(ints(length), start := op.Mul(count, const([_PIECE])))
    whole = _of_pieces(cut(x, last_axis, 0, start), outer, count, _PIECE)
    last = _of_short_rows(cut(x, last_axis, start))
    means, spreads = (a.apply("Concat", b, axis=-1) for a, b in zip(whole, last, strict=True))
    widths = op.Concat(op.Expand(const([_PIECE]), count), rest, axis=0)
    return _combined(means, spreads, Term.of(widths, FLOAT) / Term.of(ints(length), FLOAT))


@math_kernel(
    "faithful_ops::row_moments",
    fixes="one float32 sum over a long row drifts",
    bound="that of a layer norm over 4,096 items",
)
def row_moments(x: ir.Value) -> list[ir.Value]:
    """row_moments(Tensor x) -> (Tensor mean, Tensor variance), for rows that have items"""
    length = size(x, rank_of(x) - 1)
    if x.dtype == DOUBLE:
        return [y.value for y in two_pass_moments(Term(x), [-1])]

    def short() -> list[ir.Value]:
        return [y.value for y in _of_short_rows(x)]

    def long() -> list[ir.Value]:
        return [y.value for y in _of_long_rows(x, length)]

    if isinstance(length, int):
        return short() if length <= _SHORT else long()
    return choose_all("moments", op.LessOrEqual(length, const([_SHORT])), short, long, FLOAT)
