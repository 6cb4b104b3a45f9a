"""Maxima and minima that see a NaN, as eager's do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.control_flow import choose, replaced_if
from faithful_ops.onnx.graph import BOOL, FLOAT, INT32, INT64, cast, const, dtype_of, narrow_to, op, opmath, rank_of
from faithful_ops.onnx.rare_cases import finds_nan, is_worth_a_branch, may_hold_nan
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.entries import is_floating, math_kernel
from faithful_ops.ops.reductions.axes import reduction_axes
from faithful_ops.ops.reductions.integers import significant_bits
from faithful_ops.ops.tensors import Dims
from faithful_ops.registry import Call

_DROPS_NAN = "a NaN is skipped"
_DROPS_BITS = f"{_DROPS_NAN}; on a GPU, an int64 loses its low bits"
_BASE = 2**12


def _exact_extreme(reduce: Any, x: ir.Value, axes: ir.Value | None, keepdim: bool) -> ir.Value:
    """Of int64, in two steps that float64 holds: the high bits, then the low bits of the items that have those."""

    def in_two_steps() -> ir.Value:
        base, losing = const(_BASE), const(-_BASE if reduce == op.ReduceMax else _BASE)
        high = op.Div(x, base)
        best = reduce(high, axes, keepdims=1)
        low = op.Where(op.Equal(high, best), op.Sub(x, op.Mul(high, base)), losing)
        return op.Add(op.Mul(reduce(best, axes, keepdims=keepdim), base), reduce(low, axes, keepdims=keepdim))

    if not is_worth_a_branch(x):
        return in_two_steps()
    result = reduce(x, axes, keepdims=keepdim)
    is_large = op.GreaterOrEqual(op.ReduceL1(op.Cast(result, to=FLOAT), keepdims=0), const(2.0**53, FLOAT))
    return replaced_if("low_bits", is_large, [result], lambda: [in_two_steps()], INT64)[0]


def _may_lose_bits(x: ir.Value) -> bool:
    return x.dtype == INT64 and significant_bits(x) > 53 and target_suffers(Fault.INT64_EXTREMES_THROUGH_FLOAT64)


def _misses_an_item(call: Call) -> bool:
    return (is_floating(call) or _may_lose_bits(call.self)) and rank_of(call.self) > 0


def _misses_an_index(call: Call) -> bool:
    return is_floating(call) or (call.dim is None and call.keepdim)


def _minding_nan(
    x: ir.Value, with_nan: Callable[[], ir.Value], plain: Callable[[], ir.Value], dtype: ir.DataType
) -> ir.Value:
    if not may_hold_nan(x):
        return plain()
    return choose("nan", finds_nan(x), with_nan, plain, dtype) if is_worth_a_branch(x) else with_nan()


def extreme_value(reduce: Any, x: ir.Value, dim: Dims, keepdim: bool) -> ir.Value:
    dtype, axes = dtype_of(x), reduction_axes(x, dim)
    if dtype == BOOL:
        return op.Cast(reduce(op.Cast(x, to=INT32), axes, keepdims=keepdim), to=dtype)
    if _may_lose_bits(x) and rank_of(x):
        return _exact_extreme(reduce, x, axes, keepdim)
    if not dtype.is_floating_point() or not target_suffers(Fault.REDUCTIONS_SKIP_NAN):
        return reduce(x, axes, keepdims=keepdim)
    x, wide = cast(x, opmath(dtype)), opmath(dtype)

    def plain() -> ir.Value:
        return reduce(x, reduction_axes(x, dim), keepdims=keepdim)

    def with_nan() -> ir.Value:
        # A sum of squares is NaN only if a term is, and needs no tensor of the input's size.
        has_nan = op.IsNaN(op.ReduceSumSquare(x, reduction_axes(x, dim), keepdims=keepdim))
        return op.Where(has_nan, const(math.nan, wide), plain())

    return narrow_to(_minding_nan(x, with_nan, plain, wide), dtype)


def _extreme_index(find: Any, x: ir.Value, dim: int | None, keepdim: bool) -> ir.Value:
    dtype, rank = dtype_of(x), rank_of(x)
    x = cast(x, opmath(dtype))
    items = op.Reshape(x, [-1]) if (whole := dim is None or not rank) else x
    along = {"axis": 0 if whole else dim, "keepdims": keepdim and not whole}

    def plain() -> ir.Value:
        return find(items, **along)

    def with_nan() -> ir.Value:
        nans = op.Cast(op.IsNaN(items), to=FLOAT)
        has_nan = op.Cast(op.ReduceMax(nans, [along["axis"]], keepdims=along["keepdims"]), to=BOOL)
        return op.Where(has_nan, op.ArgMax(nans, **along), plain())

    may_skip = dtype.is_floating_point() and target_suffers(Fault.REDUCTIONS_SKIP_NAN)
    index = _minding_nan(x, with_nan, plain, INT64) if may_skip else plain()
    return op.Reshape(index, [1] * rank) if whole and keepdim and rank else index


@math_kernel("amax max", fixes=_DROPS_BITS, bound="exact")
def aten_amax(self: ir.Value, dim: Sequence[int] = (), keepdim: bool = False) -> ir.Value:
    """amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor"""
    return extreme_value(op.ReduceMax, self, dim, keepdim)


@math_kernel("amin min", fixes=_DROPS_BITS, bound="exact")
def aten_amin(self: ir.Value, dim: Sequence[int] = (), keepdim: bool = False) -> ir.Value:
    """amin(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor"""
    return extreme_value(op.ReduceMin, self, dim, keepdim)


@math_kernel("max.dim", fixes=_DROPS_BITS, bound="exact", when=_misses_an_item)
def aten_max_dim(self: ir.Value, dim: int, keepdim: bool = False) -> tuple[ir.Value, ir.Value]:
    """max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"""
    return extreme_value(op.ReduceMax, self, dim, keepdim), _extreme_index(op.ArgMax, self, dim, keepdim)


@math_kernel("min.dim", fixes=_DROPS_BITS, bound="exact", when=_misses_an_item)
def aten_min_dim(self: ir.Value, dim: int, keepdim: bool = False) -> tuple[ir.Value, ir.Value]:
    """min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"""
    return extreme_value(op.ReduceMin, self, dim, keepdim), _extreme_index(op.ArgMin, self, dim, keepdim)


_DROPS_KEEPDIM = f"{_DROPS_NAN}, and `keepdim` is dropped without `dim`"


@math_kernel("argmax", fixes=_DROPS_KEEPDIM, bound="exact", when=_misses_an_index)
def aten_argmax(self: ir.Value, dim: int | None = None, keepdim: bool = False) -> ir.Value:
    """argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor"""
    return _extreme_index(op.ArgMax, self, dim, keepdim)


@math_kernel("argmin", fixes=_DROPS_KEEPDIM, bound="exact", when=_misses_an_index)
def aten_argmin(self: ir.Value, dim: int | None = None, keepdim: bool = False) -> ir.Value:
    """argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor"""
    return _extreme_index(op.ArgMin, self, dim, keepdim)
