"""Ops of no common kind, each with one option that its stock translation drops or misreads."""

import onnx_ir as ir

from faithful_ops.kernels.catalogue import kernel
from faithful_ops.kernels.graph import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT64,
    cast,
    const,
    dtype_of,
    ints,
    narrow_to,
    op,
    opmath,
    rank_of,
)
from faithful_ops.kernels.math.activations import exponential_unit
from faithful_ops.kernels.math.real import Real, evaluate


@kernel(
    "aten::elu",
    family="arguments",
    fixes="`input_scale` scales the positive side too; float64 does not load",
    bound="4 ULP",
)
def aten_elu(self: ir.Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> ir.Value:
    """elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor"""
    if input_scale == 1 and self.dtype != DOUBLE:
        return NotImplemented
    return evaluate(lambda x: exponential_unit(x, alpha, scale, input_scale), self)


@kernel(
    "aten::cross_entropy_loss",
    family="arguments",
    fixes="`label_smoothing` is dropped, and probabilities as `target` do not load",
    bound="that of the sums",
)
def aten_cross_entropy_loss(
    self: ir.Value,
    target: ir.Value,
    weight: ir.Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> ir.Value:
    """cross_entropy_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean, ...) -> Tensor"""
    soft = dtype_of(target).is_floating_point()
    if not soft and not label_smoothing:
        return NotImplemented
    dtype, axis = opmath(dtype_of(self)), min(rank_of(self) - 1, 1)

    def total(x: Real, axes: list[int] | None = None) -> Real:
        return Real(op.ReduceSum(x.value, axes, keepdims=0), dtype)

    terms = -Real(op.LogSoftmax(cast(self, dtype), axis=axis), dtype)
    if weight is not None:
        terms *= Real(op.Reshape(cast(weight, dtype), [-1] + [1] * (rank_of(self) - 2)), dtype)
    share = label_smoothing / Real.of(op.Gather(op.Shape(self), const(axis)), dtype)
    if soft:
        losses = total(terms * (Real.of(target, dtype) * (1 - label_smoothing) + share), [axis])
        count = Real.of(op.Size(losses.value), dtype)
    else:
        ignored = op.Equal(cast(target, INT64), const(ignore_index))
        labels = op.Where(ignored, const(0), cast(target, INT64))
        own = Real(op.Squeeze(op.GatherElements(terms.value, op.Unsqueeze(labels, [axis]), axis=axis), [axis]), dtype)
        losses = (own * (1 - label_smoothing) + total(terms, [axis]) * share).unless(ignored, 0)
        weights = Real.of(1, dtype) if weight is None else Real(op.Gather(cast(weight, dtype), labels), dtype)
        count = total(weights.unless(ignored, 0))
    result = losses if reduction == 0 else total(losses) / count if reduction == 1 else total(losses)
    return narrow_to(result.value, dtype_of(self))


def _scaled_sum(self: ir.Value, product: ir.Value, beta: float, alpha: float) -> ir.Value:
    dtype = dtype_of(self)
    result = op.Mul(product, const(alpha, dtype))
    return result if beta == 0 else op.Add(op.Mul(self, const(beta, dtype)), result)


_BETA = "with `beta=0`, a NaN in `self` gets through; in float64, `alpha` is a float32"


@kernel("aten::addmv", family="arguments", fixes=_BETA, bound="that of the matrix product, and two roundings")
def aten_addmv(self: ir.Value, mat: ir.Value, vec: ir.Value, beta: float = 1, alpha: float = 1) -> ir.Value:
    """addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor"""
    if beta != 0 and self.dtype != DOUBLE:
        return NotImplemented
    return _scaled_sum(self, op.MatMul(mat, vec), beta, alpha)


@kernel("aten::addbmm", family="arguments", fixes=_BETA, bound="that of the matrix product, and two roundings")
def aten_addbmm(self: ir.Value, batch1: ir.Value, batch2: ir.Value, beta: float = 1, alpha: float = 1) -> ir.Value:
    """addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor"""
    if beta != 0 and self.dtype != DOUBLE:
        return NotImplemented
    return _scaled_sum(self, op.ReduceSum(op.MatMul(batch1, batch2), [0], keepdims=0), beta, alpha)


def after_dropout(x: Real, p: float) -> tuple[Real, ir.Value]:
    """With the mask. ONNX Runtime keeps a Dropout whose mask is read, and has no RandomUniformLike from opset 22."""
    if p == 1:
        return x * 0, op.Expand(const(False, BOOL), op.Shape(x.value))
    kept = op.Dropout(x.value, const(p, FLOAT), const(True, BOOL))[1]
    return x * Real.of(kept, x.dtype) * (1 / (1 - p)), kept


@kernel(
    "aten::native_dropout",
    family="arguments",
    fixes="ONNX Runtime deletes a Dropout node even if `train` is true",
    bound="eager's distribution, from the runtime's own generator",
)
def aten_native_dropout(input: ir.Value, p: float, train: bool | None = True) -> tuple[ir.Value, ir.Value]:
    """native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)"""
    if train is False or p == 0:
        return NotImplemented
    result, kept = after_dropout(Real.of(input, opmath(dtype_of(input))), p)
    return narrow_to(result.value, dtype_of(input)), kept


@kernel(
    "aten::multinomial",
    family="arguments",
    fixes="it always draws with replacement",
    bound="eager's distribution, from the runtime's own generator",
)
def aten_multinomial(self: ir.Value, num_samples: int, replacement: bool = False) -> ir.Value:
    """multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, Generator? generator=None) -> Tensor"""
    if replacement or num_samples == 1:
        return NotImplemented
    # The order in which exponential clocks ring, at rates `self`, is that of drawing without replacement.
    rates = Real.of(self, DOUBLE)
    waits = -Real(op.RandomUniformLike(rates.value), DOUBLE).apply("Max", 1e-300).apply("Log")
    return op.TopK((rates / waits).value, ints(num_samples))[1]


@kernel(
    "quantized_decomposed::quantize_per_tensor",
    family="arguments",
    fixes="`quant_min` and `quant_max` are dropped",
    bound="that of QuantizeLinear",
)
def quantized_decomposed_quantize_per_tensor(
    input: ir.Value, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: int
) -> ir.Value:
    """quantize_per_tensor(Tensor input, float scale, int zero_point, int quant_min, int quant_max, ScalarType dtype)"""
    stored = ir.DataType(dtype)
    if not stored.is_integer() or (quant_min <= stored.min and quant_max >= stored.max):
        return NotImplemented
    # Clipping comes first, so that a runtime still finds QuantizeLinear next to its DequantizeLinear.
    inside = Real.of(input, FLOAT).apply("Clip", (quant_min - zero_point) * scale, (quant_max - zero_point) * scale)
    return op.QuantizeLinear(inside.value, const(scale, FLOAT), const(zero_point, stored))


@kernel(
    "aten::_local_scalar_dense", family="arguments", fixes="a float64 `item()` is rounded to float32", bound="exact"
)
def aten__local_scalar_dense(self: ir.Value) -> ir.Value:
    """_local_scalar_dense(Tensor self) -> Scalar"""
    if self.dtype != DOUBLE:
        return NotImplemented
    exact = op.Reshape(self, const([]))
    exact.dtype, exact.shape = DOUBLE, ir.Shape([])
    # The exporter records every symbolic float as float32. Kernels that take a scalar look for its twin.
    result = cast(exact, FLOAT)
    result.meta["exact"] = exact
    return result
