"""Scatters that reduce, and the histograms that are such scatters."""

import math

import onnx_ir as ir

from faithful_ops.onnx.checks import require
from faithful_ops.onnx.context import branches_are_cheap, target_suffers
from faithful_ops.onnx.control_flow import choose
from faithful_ops.onnx.graph import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    cast,
    const,
    dtype_of,
    narrow_to,
    node_of,
    op,
    opmath,
    rank_of,
    typed,
)
from faithful_ops.onnx.marks import ANY_ORDER
from faithful_ops.onnx.sizes import Size, ints
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, as_term, evaluate
from faithful_ops.ops.entries import arguments_kernel, is_floating, missing_kernel
from faithful_ops.registry import Call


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
        base = typed(_scatter_into(base, dim, index, source, "none"), dtype, base.shape)
        node_of(base).meta[ANY_ORDER] = True

    def with_nan() -> ir.Value:
        # No NaN may enter the scatter itself: see Fault.SCATTER_OF_NAN_HANGS.
        tests = op.IsNaN(base), op.IsNaN(source)
        nans = _scatter_into(op.Cast(tests[0], to=FLOAT), dim, index, op.Cast(tests[1], to=FLOAT), "max")
        start, numbers = (op.Where(test, const(0, dtype), x) for test, x in zip(tests, (base, source), strict=True))
        extremes = _scatter_into(start, dim, index, numbers, reduction)
        return op.Where(op.Cast(nans, to=BOOL), const(math.nan, dtype), extremes)

    if not branches_are_cheap():
        return with_nan()
    may_have_nan = op.IsNaN(op.Add(op.ReduceSum(base, keepdims=0), op.ReduceSum(source, keepdims=0)))
    return choose(
        "scatter_nan", may_have_nan, with_nan, lambda: _scatter_into(base, dim, index, source, reduction), dtype
    )


def _scatter_product(
    base: ir.Value, dim: int, index: ir.Value, source: ir.Value, include_self: bool, dtype: ir.DataType
) -> ir.Value:
    if not include_self:
        base = _scatter_into(base, dim, index, _filled_like(index, 1, dtype), "none")

    def taken_apart(x: Term) -> tuple[ir.Value, ir.Value]:
        """A zero, an infinity or a NaN becomes its sign and the logarithm of its size. Other items stay as they are."""
        is_plain = x.is_regular()
        sign = Term.of(1, dtype).unless(x + 1 / x < 0, -1)
        return sign.unless(is_plain, x).value, abs(x).unless(is_plain, 1).apply("Log").value

    def without_nan() -> ir.Value:
        (start, start_logs), (factors, logs) = (taken_apart(as_term(x, dtype)) for x in (base, source))
        sizes = op.Exp(_scatter_into(start_logs, dim, index, logs, "add"))
        return op.Mul(_scatter_into(start, dim, index, factors, "mul"), sizes)

    if not branches_are_cheap():
        return without_nan()
    # Only a zero, an infinity or a NaN among the factors can make a NaN.
    logs = (op.ReduceSum(op.Log(op.Abs(x)), keepdims=0) for x in (base, source))
    is_plain = (abs(as_term(op.Add(*logs), dtype)) < math.inf).value
    return choose("scatter_nan", is_plain, lambda: _scatter_into(base, dim, index, source, "mul"), without_nan, dtype)


def _stock_falls_short(call: Call) -> bool:
    if call.reduce == "prod":
        return is_floating(call) and target_suffers(Fault.SCATTER_OF_NAN_HANGS)
    return call.reduce == "mean" or (call.reduce in ("amax", "amin") and is_floating(call))


@arguments_kernel(
    "scatter_reduce.two",
    fixes='"mean" keeps the last item; "amax" and "amin" skip a NaN and clip an infinity; on a GPU, NaN hangs the run',
    bound="that of the sum; the extremes are exact",
    when=_stock_falls_short,
)
def aten_scatter_reduce(
    self: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduce: str, include_self: bool = True
) -> ir.Value:
    """scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True)"""
    dtype = dtype_of(self)
    tensors = cast(self, opmath(dtype)), index, cast(src, opmath(dtype))
    base, index, source = (x if rank_of(x) else op.Reshape(x, [1]) for x in tensors)
    if tensors[1].shape != src.shape:
        source = typed(op.Slice(source, [0] * max(rank_of(src), 1), op.Shape(index)), opmath(dtype), index.shape)
    arguments = base, dim, index, source, include_self, opmath(dtype)
    way = {"mean": _scatter_mean, "prod": _scatter_product}.get(reduce)
    result = way(*arguments) if way else _scatter_extreme(*arguments, reduce[1:])
    return narrow_to(result if rank_of(self) else op.Squeeze(result), dtype)


@arguments_kernel(
    "histc",
    fixes="an item on the edge of a bin can go to its neighbour, and the default range does not export",
    bound="exact",
    when=is_floating,
)
def aten_histc(self: ir.Value, bins: int = 100, min: float = 0, max: float = 0) -> ir.Value:
    """histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor"""

    def formula(x: Term, low: Term, high: Term) -> Term:
        x = x.along("Reshape", [-1])
        if min == max:
            low, high = x.apply("ReduceMin", keepdims=0), x.apply("ReduceMax", keepdims=0)
            margin = low.equals(high).to(x.dtype)
            low, high = low - margin, high + margin
        inside = x.apply("GreaterOrEqual", low) & x.apply("LessOrEqual", high)
        # What lies outside is counted in one more bin, which is dropped.
        places = x.like(bins).unless(inside, ((x - low) * bins / (high - low)).apply("Min", bins - 1))
        index = op.Cast(places.value, to=INT64)
        counts = _scatter_into(op.Expand(const(0), [bins + 1]), 0, index, _filled_like(index, 1, INT64), "add")
        return Term.of(op.Slice(counts, [0], [bins]), x.dtype)

    return evaluate(formula, self, min, max)


@missing_kernel(
    "bincount",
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
