"""Means, variances, norms and `logsumexp`."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.graph import BOOL, DOUBLE, const, dtype_of, narrow_to, op, opmath, rank_of, typed
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import arguments_kernel, is_floating, math_kernel
from faithful_ops.ops.reductions.axes import (
    asked_type,
    item_count,
    may_reduce_nothing,
    reduction_axes,
    sum_along,
    widens_to_float64,
)
from faithful_ops.ops.reductions.extremes import extreme_value
from faithful_ops.ops.tensors import Dims
from faithful_ops.registry import Call


def _mean_departs(call: Call) -> bool:
    converts = widens_to_float64(call.self, call.dtype) or not is_floating(call)
    is_wanted = converts or may_reduce_nothing(call.self, call.dim)
    return is_wanted and asked_type(call.self, call.dtype).is_floating_point()


@arguments_kernel(
    "mean mean.dim",
    fixes="the mean of nothing is 0, and `dtype` is applied after the sum",
    bound="that of the sum",
    when=_mean_departs,
)
def aten_mean(self: ir.Value, dim: Dims = None, keepdim: bool = False, dtype: int = -1) -> ir.Value:
    """mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"""
    result = asked_type(self, dtype)
    total = sum_along(Term.of(self, opmath(result)), reduction_axes(self, dim), keepdim)
    return narrow_to((total / item_count(self, dim, total.dtype)).value, result)


@arguments_kernel(
    "prims::var",
    fixes="the variance of nothing is 0, and a `correction` above the count makes it negative",
    bound="that of a two-pass variance",
    when=lambda call: call.correction not in (0, 1) or not call.dims or may_reduce_nothing(call.inp, call.dims),
)
def prims_var(inp: ir.Value, dims: Sequence[int] | None, correction: float | None = 1, **output: Any) -> ir.Value:
    """var(Tensor inp, int[]? dims, float? correction=1, *, ScalarType? output_dtype=None) -> Tensor"""

    def formula(x: Term) -> Term:
        axes, count = reduction_axes(inp, dims), item_count(inp, dims, x.dtype)
        centred = x - sum_along(x, axes, keepdim=True) / count
        freedom = (count - (1 if correction is None else correction)).apply("Max", 0)
        return sum_along(centred * centred, axes, keepdim=False) / freedom

    return evaluate(formula, inp)


def _norm_departs(call: Call) -> bool:
    in_float64 = asked_type(call.self, call.dtype) == DOUBLE
    right_order = call.ord in (0, 1, 2) or (not in_float64 and math.isfinite(call.ord))
    return not right_order or not rank_of(call.self) or (call.dim is None and call.keepdim)


@arguments_kernel(
    "linalg_vector_norm",
    fixes="`keepdim` is dropped without `dim`, a float64 `ord` is a float32, and the infinity norms skip a NaN",
    bound="that of the sum of powers",
    when=_norm_departs,
)
def aten_linalg_vector_norm(
    self: ir.Value, ord: float = 2.0, dim: Dims = None, keepdim: bool = False, dtype: int = -1
) -> ir.Value:
    """linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)"""
    result = asked_type(self, dtype)
    x, axes = Term.of(self, opmath(result)), reduction_axes(self, dim)
    if math.isinf(ord):
        sizes = typed(abs(x).value, x.dtype, self.shape)
        norm = extreme_value(op.ReduceMax if ord > 0 else op.ReduceMin, sizes, dim, keepdim)
    elif ord in (1, 2):
        norm = (op.ReduceL1 if ord == 1 else op.ReduceL2)(x.value, axes, keepdims=keepdim)
    elif ord == 0:
        norm = sum_along(x.to(BOOL).to(x.dtype), axes, keepdim).value
    else:
        norm = sum_along(abs(x).apply("Pow", ord), axes, keepdim).apply("Pow", 1 / ord).value
    return narrow_to(norm, result)


@math_kernel(
    "logsumexp",
    fixes="an infinity hides a NaN",
    bound="that of the stock translation",
    when=lambda call: is_floating(call) and rank_of(call.self) and target_suffers(Fault.REDUCTIONS_SKIP_NAN),
)
def aten_logsumexp(self: ir.Value, dim: Sequence[int], keepdim: bool = False) -> ir.Value:
    """logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor"""
    zero_or_nan = op.ReduceSum(op.Min(op.Abs(self), const(0, dtype_of(self))), const(dim), keepdims=keepdim)
    return op.Add(op.ReduceLogSumExp(self, const(dim), keepdims=keepdim), zero_or_nan)
