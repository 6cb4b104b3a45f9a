"""Scatters that reduce, and the histograms that are such scatters."""

import math

import onnx_ir as ir

from faithful_ops.catalogue import kernel
from faithful_ops.ops.building.conditions import is_floating
from faithful_ops.ops.building.graph import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    Size,
    cast,
    const,
    dtype_of,
    ints,
    narrow_to,
    op,
    opmath,
    rank_of,
    require,
)
from faithful_ops.ops.building.real import Real, evaluate


def _scatter_into(base: ir.Value, dim: int, index: ir.Value, source: ir.Value, reduction: str) -> ir.Value:
    return op.ScatterElements(base, index, source, axis=dim, reduction=reduction)


def _filled_like(x: ir.Value, value: float, dtype: ir.DataType) -> ir.Value:
    return op.Expand(const(value, dtype), op.Shape(x))


def _scatter_mean(
    base: ir.Value, dim: int, index: ir.Value, source: ir.Value, include_self: bool, dtype: ir.DataType
) -> ir.Value:
    counts = _scatter_into(_filled_like(base, include_self, INT64), dim, index, _filled_like(index, 1, INT64), "add")
    if not include_self:
        base = op.Where(op.Greater(counts, const(0)), const(0, dtype), base)
    total, counts = _scatter_into(base, dim, index, source, "add"), op.Cast(op.Max(counts, const(1)), to=dtype)
    # Eager rounds the mean of integers down, and Div rounds toward zero.
    return op.Div(total if dtype.is_floating_point() else op.Sub(total, op.Mod(total, counts)), counts)


def _scatter_extreme(
    base: ir.Value, dim: int, index: ir.Value, source: ir.Value, include_self: bool, dtype: ir.DataType, reduction: str
) -> ir.Value:
    if not include_self:
        # Any one of a place's own sources will do as its start.
        base = _scatter_into(base, dim, index, source, "none")
    nans = _scatter_into(op.Cast(op.IsNaN(base), to=FLOAT), dim, index, op.Cast(op.IsNaN(source), to=FLOAT), "max")
    return op.Where(op.Cast(nans, to=BOOL), const(math.nan, dtype), _scatter_into(base, dim, index, source, reduction))


@kernel(
    "aten::scatter_reduce.two",
    family="arguments",
    fixes='"mean" keeps the last item; "amax" and "amin" skip a NaN, and turn an infinity into the largest float',
    bound="that of the sum; the extremes are exact",
    when=lambda call: call.reduce == "mean" or (call.reduce in ("amax", "amin") and is_floating(call)),
)
def aten_scatter_reduce(
    self: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduce: str, include_self: bool = True
) -> ir.Value:
    """scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True)"""
    dtype = dtype_of(self)
    tensors = cast(self, opmath(dtype)), index, cast(src, opmath(dtype))
    base, index, source = (x if rank_of(x) else op.Reshape(x, [1]) for x in tensors)
    if tensors[1].shape != src.shape:
        source = op.Slice(source, [0] * max(rank_of(src), 1), op.Shape(index))
    arguments = base, dim, index, source, include_self, opmath(dtype)
    result = _scatter_mean(*arguments) if reduce == "mean" else _scatter_extreme(*arguments, reduce[1:])
    return narrow_to(result if rank_of(self) else op.Squeeze(result), dtype)


@kernel(
    "aten::histc",
    family="arguments",
    fixes="an item on the edge of a bin can go to its neighbour, and the default range does not export",
    bound="exact",
    when=is_floating,
)
def aten_histc(self: ir.Value, bins: int = 100, min: float = 0, max: float = 0) -> ir.Value:
    """histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor"""

    def formula(x: Real, low: Real, high: Real) -> Real:
        x = Real(op.Reshape(x.value, [-1]), x.dtype)
        if min == max:
            low, high = (Real(reduce(x.value, keepdims=0), x.dtype) for reduce in (op.ReduceMin, op.ReduceMax))
            margin = Real.of(low.equals(high), x.dtype)
            low, high = low - margin, high + margin
        inside = op.And(op.GreaterOrEqual(x.value, low.value), op.LessOrEqual(x.value, high.value))
        # What lies outside is counted in one more bin, which is dropped.
        places = Real.of(bins, x.dtype).unless(inside, ((x - low) * bins / (high - low)).apply("Min", bins - 1))
        index = op.Cast(places.value, to=INT64)
        counts = _scatter_into(op.Expand(const(0), [bins + 1]), 0, index, _filled_like(index, 1, INT64), "add")
        return Real.of(op.Slice(counts, [0], [bins]), x.dtype)

    return evaluate(formula, self, min, max)


@kernel(
    "aten::bincount",
    family="missing",
    fixes="`weights` does not export, and the counts take memory for every pair of an item and a bin",
    bound="exact, or that of the sum",
    takes_half=True,
)
def aten_bincount(self: ir.Value, weights: ir.Value | None = None, minlength: Size = 0) -> ir.Value:
    """bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor"""
    index = cast(self, INT64)
    dtype = INT64 if weights is None else FLOAT if weights.dtype == FLOAT else DOUBLE
    bins = op.ReduceMax(op.Concat(op.Add(index, const(1)), ints(minlength), axis=0))
    bins = op.Add(bins, require(op.GreaterOrEqual(index, const(0)), "bincount: the input must not be negative"))
    amounts = _filled_like(index, 1, INT64) if weights is None else cast(weights, dtype)
    return _scatter_into(op.Expand(const(0, dtype), bins), 0, index, amounts, "add")
