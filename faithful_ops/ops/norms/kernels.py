"""Batch norm that uses the batch's statistics when told to, and layer norm in float64."""

from collections.abc import Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.graph import DOUBLE, const, dtype_of, op, opmath, rank_of
from faithful_ops.onnx.terms import Term
from faithful_ops.ops.entries import arguments_kernel, is_float64, shorthand
from faithful_ops.ops.norms.moments import two_pass_moments
from faithful_ops.registry import Call, kernel

_IGNORES_TRAINING = "`training=True` normalises by the running statistics, and `eps` is a float32"
_TWO_PASSES = "that of a two-pass variance"
_norm_kernel = shorthand(kernel, family="arguments", bound=_TWO_PASSES)


def _inverse_deviation(variance: Term, eps: float) -> Term:
    return (variance + eps).apply("Sqrt").apply("Reciprocal")


def _stock_falls_short(call: Call) -> bool:
    """Outside training, that is so in float64, and if the model reads the saved statistics."""
    return is_float64(call) or bool({1, 2} & set(context().results_read))


def _batch_norm(
    input: ir.Value,
    affine: tuple[ir.Value | None, ir.Value | None],
    running: tuple[ir.Value | None, ir.Value | None],
    training: bool,
    momentum: float,
    eps: float,
) -> list[ir.Value]:
    """The result, the batch's mean and inverse deviation, and the new running statistics if there are any."""
    dtype, rank = opmath(dtype_of(input)), rank_of(input)
    saved_type = next(dtype_of(x) for x in (*affine, *running, input) if x is not None)

    def per_channel(x: ir.Value) -> Term:
        return Term.of(x, dtype).along("Reshape", [1, -1] + [1] * (rank - 2))

    def flat(x: Term, to: ir.DataType) -> ir.Value:
        return op.Reshape(x.to(to).value, [-1])

    x, kept = Term.of(input, dtype), [value for value in running if value is not None]
    mean, variance = two_pass_moments(x, [0, *range(2, rank)]) if training else map(per_channel, kept)
    scale, (weight, bias) = _inverse_deviation(variance, eps), affine
    result = (x - mean) * (scale if weight is None else scale * per_channel(weight))
    output = (result if bias is None else result + per_channel(bias)).to(dtype_of(input)).value
    if not training:
        return [output, const([], saved_type), const([], saved_type), *kept]
    count = Term.of(op.Div(op.Size(input), op.Shape(input, start=1, end=2)), dtype)
    updated = [
        flat((1 - momentum) * per_channel(old) + momentum * new, dtype_of(old))
        for old, new in zip(kept, (mean, variance * count / (count - 1)), strict=False)
    ]
    return [output, flat(mean, saved_type), flat(scale, saved_type), *updated]


@_norm_kernel(
    "_native_batch_norm_legit_functional",
    fixes=_IGNORES_TRAINING,
    when=lambda call: call.training or _stock_falls_short(call),
)
def aten__native_batch_norm_legit_functional(
    input: ir.Value,
    weight: ir.Value | None,
    bias: ir.Value | None,
    running_mean: ir.Value,
    running_var: ir.Value,
    training: bool,
    momentum: float,
    eps: float,
) -> list[ir.Value]:
    """_native_batch_norm_legit_functional(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, ...)"""
    return _batch_norm(input, (weight, bias), (running_mean, running_var), training, momentum, eps)


@arguments_kernel(
    "_native_batch_norm_legit_no_training",
    fixes="the saved statistics are not empty, and `eps` is a float32",
    bound="four roundings",
    when=_stock_falls_short,
)
def aten__native_batch_norm_legit_no_training(
    input: ir.Value,
    weight: ir.Value | None,
    bias: ir.Value | None,
    running_mean: ir.Value,
    running_var: ir.Value,
    momentum: float,
    eps: float,
) -> list[ir.Value]:
    """_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, ...)"""
    return _batch_norm(input, (weight, bias), (running_mean, running_var), False, momentum, eps)[:3]


@_norm_kernel(
    "_native_batch_norm_legit.no_stats",
    fixes="in float64, `eps` and the saved statistics are float32",
    when=is_float64,
)
def aten__native_batch_norm_no_stats(
    input: ir.Value, weight: ir.Value | None, bias: ir.Value | None, training: bool, momentum: float, eps: float
) -> list[ir.Value]:
    """_native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training, ...)"""
    return _batch_norm(input, (weight, bias), (None, None), True, momentum, eps)


_FLOAT32_INSIDE = "in float64, `eps` and the statistics are float32"


@_norm_kernel("native_layer_norm", fixes=_FLOAT32_INSIDE, when=is_float64)
def aten_native_layer_norm(
    input: ir.Value, normalized_shape: Sequence[int], weight: ir.Value | None, bias: ir.Value | None, eps: float
) -> list[ir.Value]:
    """native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps)"""
    x = Term(input)
    mean, variance = two_pass_moments(x, list(range(-len(normalized_shape), 0)))
    scale = _inverse_deviation(variance, eps)
    result = (x - mean) * scale
    result = result if weight is None else result * Term.of(weight, DOUBLE)
    return [(result if bias is None else result + Term.of(bias, DOUBLE)).value, mean.value, scale.value]


@_norm_kernel("layer_norm", fixes=_FLOAT32_INSIDE, when=is_float64)
def aten_layer_norm(
    input: ir.Value,
    normalized_shape: Sequence[int],
    weight: ir.Value | None = None,
    bias: ir.Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> ir.Value:
    """layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, ...) -> Tensor"""
    return aten_native_layer_norm(input, normalized_shape, weight, bias, eps)[0]
