"""Resampling one axis at a time, at the positions and with the weights that eager uses (ATen's UpSample.h)."""

import functools
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.context import RefusedError, target_is_slow_at
from faithful_ops.onnx.graph import DOUBLE, FLOAT, INT32, INT64, const, has_float64, op
from faithful_ops.onnx.sizes import Size, arange, ints, reshape, scalar
from faithful_ops.onnx.terms import Term, as_term


@dataclass(frozen=True)
class ResizedAxis:
    index: int
    before: Size
    after: Size
    scale: float | None
    """The factor that the caller gave, which need not be after / before."""

    def lengths(self, dtype: ir.DataType) -> tuple[Term, Term]:
        return Term.of(scalar(self.before), dtype), Term.of(scalar(self.after), dtype)

    def step(self, align_corners: bool, dtype: ir.DataType) -> Term:
        """How far apart the results lie, in items of the input."""
        before, after = self.lengths(dtype)
        if align_corners:
            return ((before - 1) / (after - 1).apply("Max", 1)).unless(after < 2, 0)
        return Term.of(1 / self.scale, dtype) if self.scale else before / after

    def positions(self, dtype: ir.DataType) -> Term:
        return Term.of(arange(self.after), dtype)

    def column(self, dtype: ir.DataType) -> Term:
        return self.positions(dtype).along("Unsqueeze", [1])


def _floor_to_index(position: Term, last: Term) -> ir.Value:
    return op.Cast(position.apply("Floor").apply("Max", 0).apply("Min", last).value, to=INT64)


def _gathered(x: ir.Value, indices: ir.Value, axis: int, is_last: bool) -> ir.Value:
    """A Gather by a vector of indices."""
    if not (is_last and target_is_slow_at("Gather")):
        return op.Gather(x, indices, axis=axis)
    return op.GatherElements(x, op.Expand(op.Cast(indices, to=INT32), ints(op.Shape(x, end=-1), 1)), axis=-1)


def take_nearest(x: ir.Value, axis: ResizedAxis, image: list[ResizedAxis]) -> ir.Value:
    (before, after), step = axis.lengths(FLOAT), axis.step(False, FLOAT)
    if axis.scale and len(image) == 2:
        # For a small image, eager ignores the factor along an axis that keeps or doubles its length.
        small = image[0].lengths(FLOAT)[1] + image[1].lengths(FLOAT)[1] < 129
        step = step.unless(small & (after.equals(before) | after.equals(2 * before)), before / after)
    return _gathered(x, _floor_to_index(axis.positions(FLOAT) * step, before - 1), axis.index, axis is image[-1])


def _filter(distance: Term, cubic_a: float | None) -> Term:
    """The triangle, or Keys's cubic."""
    d = abs(distance)
    if cubic_a is None:
        return (1 - d).apply("Max", 0)
    near, far = ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * cubic_a
    return far.unless(d < 1, near).unless(d > 2, 0)


def plain_taps(axis: ResizedAxis, align_corners: bool, cubic: bool, dtype: ir.DataType) -> tuple[ir.Value, Term]:
    """The indices and weights of each result's 2 or 4 sources. Past an end, the last item repeats."""
    (before, after), step, i = axis.lengths(dtype), axis.step(align_corners, dtype), axis.column(dtype)
    position = step * i
    if not align_corners:
        # Eager's multiply-add is fused, and rounds once.
        position = (step.to(DOUBLE) * (i.to(DOUBLE) + 0.5) - 0.5).to(dtype)
    if not cubic:
        position = position.apply("Max", 0).unless(after.equals(before), i)
    whole = position.apply("Floor").apply("Min", before - 1)
    offsets = i.like([-1, 0, 1, 2] if cubic else [0, 1])
    weights = _filter((position - whole).apply("Min", 1) - offsets, -0.75 if cubic else None)
    return _floor_to_index(whole + offsets, before - 1), weights


def antialiased_taps(axis: ResizedAxis, align_corners: bool, cubic: bool, dtype: ir.DataType) -> tuple[ir.Value, Term]:
    """The filter widens with the step. It is cut off at the ends, and scaled to sum to 1."""
    before, after = axis.lengths(dtype)
    step = axis.step(align_corners, dtype).unless(after.equals(before), 1)
    width = step.apply("Max", 1)
    reach, centre = width * (2 if cubic else 1), step * (axis.column(dtype) + 0.5)
    first = (centre - reach + 0.5).apply("Floor").apply("Max", 0)
    last = (centre + reach + 0.5).apply("Floor").apply("Min", before) - 1
    count = op.Cast((2 * reach.apply("Ceil") + 1).apply("Min", before).value, to=INT64)
    sources = first + Term.of(arange(count), dtype)
    weights = _filter((sources - centre + 0.5) / width, -0.5 if cubic else None).unless(sources > last, 0)
    total = weights.along("ReduceSum", [1])
    return _floor_to_index(sources, last), weights / total.unless(total.equals(0), 1)


def apply_taps(
    x: ir.Value, rank: int, axis: ResizedAxis, indices: ir.Value, weights: Term, count: int | None = None
) -> ir.Value:
    """If the `count` of taps is known and small, they are added one by one, which is quicker."""
    taps, factors, is_last = op.Transpose(indices), op.Transpose(weights.value), axis.index == rank - 1
    if trailing := list(range(2, rank + 1 - axis.index)):
        factors = op.Unsqueeze(factors, trailing)
    if count is not None:
        picks = ((op.Gather(taps, const(k)), op.Gather(factors, const(k))) for k in range(count))
        return functools.reduce(op.Add, (op.Mul(_gathered(x, i, axis.index, is_last), w) for i, w in picks))
    # With the taps outermost, the sum adds whole rows.
    if is_last and target_is_slow_at("Gather"):
        terms = reshape(_gathered(x, op.Reshape(taps, [-1]), axis.index, True), op.Shape(x, end=-1), op.Shape(taps))
    else:
        terms = op.Gather(x, taps, axis=axis.index)
    return op.ReduceSum(op.Mul(terms, factors), [axis.index], keepdims=0)


def _merge_repeats(indices: ir.Value, weights: Term) -> Term:
    """Taps that read the same item give all their weight to the first of them."""
    same = Term.of(op.Equal(op.Unsqueeze(indices, [2]), op.Unsqueeze(indices, [1])), DOUBLE)
    earlier = same.along("Trilu", const(-1), upper=0).along("ReduceSum", [2], keepdims=0)
    return (same * weights.along("Unsqueeze", [1])).along("ReduceSum", [2], keepdims=0).unless(earlier > 0, 0)


def resample_bytes(
    x: ir.Value, rank: int, axis: ResizedAxis, align_corners: bool, cubic: bool, antialias: bool
) -> ir.Value:
    """Eager's fixed point: the weights are rounded to as many bits as int16 holds, and each pass to whole bytes."""
    if not has_float64() and not (isinstance(axis.before, int) and isinstance(axis.after, int)):
        cause = "the weights that resize a uint8 image need float64, which this target lacks"
        raise RefusedError(cause, "give the image a fixed size, or resize `image.float()`")
    indices, weights = (antialiased_taps if antialias else plain_taps)(axis, align_corners, cubic, DOUBLE)
    weights = weights if antialias else _merge_repeats(indices, weights)
    units = weights.like([2.0**bits for bits in range(23)])
    too_large = weights.apply("ReduceMax", keepdims=0) * units + 0.5 > 2**15 - 2**-30
    unit = units.unless(too_large, 1).apply("ReduceMax", keepdims=0)
    weights = (abs(weights) * unit + 0.5).apply("Floor") * weights.apply("Sign") / unit
    total = as_term(apply_taps(op.Cast(x, to=DOUBLE), rank, axis, indices, weights), DOUBLE)
    return (total + 0.5).apply("Floor").apply("Clip", 0, 255).value
