"""Reductions whose `dtype`, `keepdim` or empty input the stock translations mishandle."""

import math
import re
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import (
    BOOL,
    DOUBLE,
    INT32,
    cast,
    const,
    dtype_of,
    narrow_to,
    op,
    opmath,
    rank_of,
    shape_of,
)
from faithful_ops.kernels.math.extremes import extreme_value, reduction_axes
from faithful_ops.kernels.math.real import Real, evaluate

Dims = int | Sequence[int] | None


def _reduced(x: ir.Value, dim: Dims) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim or range(rank_of(x))
    return [axis % rank_of(x) for axis in axes] if rank_of(x) else []


def _may_reduce_nothing(x: ir.Value, dim: Dims) -> bool:
    """A length is zero, or depends on data, as that of `x[mask]` does. torch names such lengths u0, u1 and so on."""
    return any(re.search(r"^0$|\bu\d", str(shape_of(x)[axis])) for axis in _reduced(x, dim))


def _item_count(x: ir.Value, dim: Dims, dtype: ir.DataType) -> Real:
    return Real.of(op.ReduceProd(op.Gather(op.Shape(x), const(_reduced(x, dim))), keepdims=0), dtype)


def _sum_along(x: Real, axes: ir.Value | None, keepdim: bool) -> Real:
    return Real(op.ReduceSum(x.value, axes, keepdims=keepdim), x.dtype)


def _widens_to_float64(x: ir.Value, dtype: int | None) -> bool:
    return dtype == DOUBLE and x.dtype != DOUBLE


@kernel(
    "aten::mean",
    "aten::mean.dim",
    family="arguments",
    fixes="the mean of nothing is 0, and `dtype` is applied after the sum",
    bound="that of the sum",
)
def aten_mean(self: ir.Value, dim: Dims = None, keepdim: bool = False, dtype: int = -1) -> ir.Value:
    """mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor"""
    result = ir.DataType(dtype) if dtype > 0 else dtype_of(self)
    converts = _widens_to_float64(self, dtype) or not dtype_of(self).is_floating_point()
    if not result.is_floating_point() or not (converts or _may_reduce_nothing(self, dim)):
        return NotImplemented
    total = _sum_along(Real.of(self, opmath(result)), reduction_axes(self, dim), keepdim)
    return narrow_to((total / _item_count(self, dim, total.dtype)).value, result)


@kernel("aten::mse_loss", family="arguments", fixes="the mean of nothing is 0", bound="that of the sum")
def aten_mse_loss(self: ir.Value, target: ir.Value, reduction: int = 1) -> ir.Value:
    """mse_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor"""
    if reduction != 1 or not _may_reduce_nothing(self, None):
        return NotImplemented

    def formula(x: Real, y: Real) -> Real:
        miss = x - y
        return _sum_along(miss * miss, None, keepdim=False) / Real.of(op.Size(miss.value), x.dtype)

    return evaluate(formula, self, target)


@kernel(
    "prims::var",
    family="arguments",
    fixes="the variance of nothing is 0, and a `correction` above the count makes it negative",
    bound="that of a two-pass variance",
)
def prims_var(inp: ir.Value, dims: Sequence[int] | None, correction: float | None = 1, **output: Any) -> ir.Value:
    """var(Tensor inp, int[]? dims, float? correction=1, *, ScalarType? output_dtype=None) -> Tensor"""
    if correction in (0, 1) and dims and not _may_reduce_nothing(inp, dims):
        return NotImplemented

    def formula(x: Real) -> Real:
        axes, count = reduction_axes(inp, dims), _item_count(inp, dims, x.dtype)
        centred = x - _sum_along(x, axes, keepdim=True) / count
        freedom = (count - (1 if correction is None else correction)).apply("Max", 0)
        return _sum_along(centred * centred, axes, keepdim=False) / freedom

    return evaluate(formula, inp)


def _any_true(flags: ir.Value, x: ir.Value, dim: Dims, keepdim: bool) -> ir.Value:
    if dim is not None and not isinstance(dim, int) and not dim:
        return flags
    largest = op.ReduceMax(op.Cast(flags, to=INT32), reduction_axes(x, dim), keepdims=keepdim)
    return op.Greater(largest, const(0, INT32))


def _truth_is_plain(x: ir.Value, dim: Dims) -> bool:
    filled = all(isinstance(n := shape_of(x)[axis], int) and n for axis in _reduced(x, dim))
    return dim not in ([], ()) and x.dtype != ir.DataType.UINT8 and rank_of(x) > 0 and filled


def _as_truth_of(x: ir.Value, flags: ir.Value) -> ir.Value:
    """Eager answers a uint8 input in uint8."""
    return op.Cast(flags, to=ir.DataType.UINT8) if x.dtype == ir.DataType.UINT8 else flags


@kernel(
    "aten::any",
    "aten::any.dim",
    "aten::any.dims",
    family="arguments",
    fixes="any of nothing is true, and `dim=()` reduces every axis",
    bound="exact",
)
def aten_any(self: ir.Value, dim: Dims = None, keepdim: bool = False) -> ir.Value:
    """any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"""
    if _truth_is_plain(self, dim):
        return NotImplemented
    return _as_truth_of(self, _any_true(cast(self, BOOL), self, dim, keepdim))


@kernel(
    "aten::all",
    "aten::all.dim",
    "aten::all.dims",
    family="arguments",
    fixes="all of nothing can be false, and `dim=()` reduces every axis",
    bound="exact",
)
def aten_all(self: ir.Value, dim: Dims = None, keepdim: bool = False) -> ir.Value:
    """all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor"""
    if _truth_is_plain(self, dim):
        return NotImplemented
    return _as_truth_of(self, op.Not(_any_true(op.Not(cast(self, BOOL)), self, dim, keepdim)))


@kernel(
    "aten::linalg_vector_norm",
    family="arguments",
    fixes="`keepdim` is dropped without `dim`, a float64 `ord` is a float32, and the infinity norms skip a NaN",
    bound="that of the sum of powers",
)
def aten_linalg_vector_norm(
    self: ir.Value, ord: float = 2.0, dim: Dims = None, keepdim: bool = False, dtype: int = -1
) -> ir.Value:
    """linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)"""
    result = ir.DataType(dtype) if dtype > 0 else dtype_of(self)
    right_order = ord in (0, 1, 2) or (result != DOUBLE and math.isfinite(ord))
    if right_order and rank_of(self) and (dim is not None or not keepdim):
        return NotImplemented
    x, axes = Real.of(self, opmath(result)), reduction_axes(self, dim)
    if math.isinf(ord):
        sizes = abs(x).value
        sizes.dtype, sizes.shape = x.dtype, self.shape
        norm = extreme_value(op.ReduceMax if ord > 0 else op.ReduceMin, sizes, dim, keepdim)
    elif ord in (1, 2):
        norm = (op.ReduceL1 if ord == 1 else op.ReduceL2)(x.value, axes, keepdims=keepdim)
    elif ord == 0:
        norm = _sum_along(Real.of(cast(x.value, BOOL), x.dtype), axes, keepdim).value
    else:
        norm = _sum_along(abs(x).apply("Pow", ord), axes, keepdim).apply("Pow", 1 / ord).value
    return narrow_to(norm, result)


@kernel(
    "aten::softmax.int",
    "aten::special_softmax",
    family="arguments",
    fixes="a float64 `dtype` is applied after a float32 softmax",
    bound="that of the sum",
)
def aten_softmax(self: ir.Value, dim: int, dtype: int | None = None) -> ir.Value:
    """softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"""
    if not _widens_to_float64(self, dtype) or not rank_of(self):
        return NotImplemented
    return op.Softmax(cast(self, DOUBLE), axis=dim)


@kernel(
    "aten::log_softmax.int",
    "aten::special_log_softmax",
    family="arguments",
    fixes="a float64 `dtype` is applied after a float32 softmax; in float64, the rest of a row with a NaN is finite",
    bound="that of the sum",
)
def aten_log_softmax(self: ir.Value, dim: int, dtype: int | None = None) -> ir.Value:
    """log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor"""
    if (dtype if dtype and dtype > 0 else self.dtype) != DOUBLE:
        return NotImplemented
    axes, x = reduction_axes(self, dim), Real.of(self, DOUBLE)
    shifted = x - Real(op.ReduceMax(x.value, axes), DOUBLE)
    return (shifted - _sum_along(shifted.apply("Exp"), axes, keepdim=True).apply("Log")).value
