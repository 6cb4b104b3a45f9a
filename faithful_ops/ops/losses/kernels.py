"""Loss functions."""

import onnx_ir as ir

from faithful_ops.onnx.graph import INT64, cast, const, dtype_of, narrow_to, op, opmath, rank_of
from faithful_ops.onnx.terms import Term, evaluate
from faithful_ops.ops.entries import arguments_kernel
from faithful_ops.ops.reductions.axes import may_reduce_nothing, sum_along


@arguments_kernel(
    "cross_entropy_loss",
    fixes="`label_smoothing` is dropped, and probabilities as `target`, or an input with no batch, do not load",
    bound="that of the sums",
    when=lambda call: call.label_smoothing or dtype_of(call.target).is_floating_point() or rank_of(call.self) == 1,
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
    dtype, axis = opmath(dtype_of(self)), min(rank_of(self) - 1, 1)

    def total(x: Term, axes: list[int] | None = None) -> Term:
        return x.along("ReduceSum", axes, keepdims=0)

    terms = -Term.of(self, dtype).apply("LogSoftmax", axis=axis)
    if weight is not None:
        terms *= Term.of(weight, dtype).along("Reshape", [-1] + [1] * (rank_of(self) - 2))
    share = label_smoothing / Term.of(op.Gather(op.Shape(self), const(axis)), dtype)
    if soft:
        losses = total(terms * (Term.of(target, dtype) * (1 - label_smoothing) + share), [axis])
        count = Term.of(op.Size(losses.value), dtype)
    else:
        target = target if rank_of(self) > 1 else op.Reshape(target, const([]))
        ignored = op.Equal(cast(target, INT64), const(ignore_index))
        labels = op.Where(ignored, const(0), cast(target, INT64))
        own = terms.along("GatherElements", op.Unsqueeze(labels, [axis]), axis=axis).along("Squeeze", [axis])
        losses = (own * (1 - label_smoothing) + total(terms, [axis]) * share).unless(ignored, 0)
        weights = Term.of(1, dtype) if weight is None else Term.of(weight, dtype).along("Gather", labels)
        count = total(weights.unless(ignored, 0))
    result = losses if reduction == 0 else total(losses) / count if reduction == 1 else total(losses)
    return narrow_to(result.value, dtype_of(self))


@arguments_kernel(
    "mse_loss",
    fixes="the mean of nothing is 0",
    bound="that of the sum",
    when=lambda call: call.reduction == 1 and may_reduce_nothing(call.self, None),
)
def aten_mse_loss(self: ir.Value, target: ir.Value, reduction: int = 1) -> ir.Value:
    """mse_loss(Tensor self, Tensor target, int reduction=Mean) -> Tensor"""

    def formula(x: Term, y: Term) -> Term:
        miss = x - y
        return sum_along(miss * miss, None, keepdim=False) / Term.of(op.Size(miss.value), x.dtype)

    return evaluate(formula, self, target)
