"""Connectionist temporal classification: the likelihood of a label sequence, summed over all its alignments."""

import math

import onnx_ir as ir
import torch

from faithful_ops.onnx.checks import require
from faithful_ops.onnx.control_flow import refuse_where_loops_go_wrong, repeat
from faithful_ops.onnx.graph import const, dtype_of, op, rank_of
from faithful_ops.onnx.sizes import arange, cut, ints, size
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.elementwise.exponentials import stable_logaddexp
from faithful_ops.ops.entries import missing_kernel
from faithful_ops.registry import own_op


@own_op(
    "ctc_losses(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank) -> Tensor",
    eager=lambda *args: torch.ops.aten._ctc_loss.Tensor(*args)[0],
)
def _traced_ctc_losses(log_probs: torch.Tensor, *_: object) -> torch.Tensor:
    return log_probs.new_empty(log_probs.shape[1])


def _labels_between_blanks(targets: ir.Value, lengths: ir.Value, blank: int) -> ir.Value:
    """A row of blank, label, blank, ... for each sequence. `targets` has a row for each, or holds them end to end."""
    if rank_of(targets) == 2:
        width, starts = size(targets, 1), op.Mul(arange(size(targets, 0)), ints(size(targets, 1)))
    else:
        width, starts = op.ReduceMax(lengths), op.CumSum(lengths, const(0), exclusive=1)
    states = arange(op.Add(op.Mul(ints(width), const(2)), const(1)))
    labels = op.Div(states, const(2))
    is_label = op.And(op.Equal(op.Mod(states, const(2)), const(1)), op.Less(labels, op.Unsqueeze(lengths, [1])))
    places = op.Where(is_label, op.Add(op.Unsqueeze(starts, [1]), labels), const(-1))
    return op.Gather(op.Concat(op.Reshape(targets, [-1]), const([blank]), axis=0), places)


@missing_kernel("faithful_ops::ctc_losses", bound="3 roundings for each frame")
def ctc_losses(
    log_probs: ir.Value, targets: ir.Value, input_lengths: ir.Value, target_lengths: ir.Value, blank: int
) -> ir.Value:
    """A Loop over the frames. Its state is the log-probability of having reached each blank and label."""
    refuse_where_loops_go_wrong()
    dtype = dtype_of(log_probs)
    symbols = _labels_between_blanks(targets, target_lengths, blank)

    def moved_on(x: ir.Value, steps: int, start: ir.Value) -> ir.Value:
        front = op.Expand(start, ints(size(log_probs, 1), steps))
        return cut(op.Concat(front, x, axis=1), 1, 0, -steps)

    # A blank can be skipped only between two different labels.
    cannot_skip = op.Equal(symbols, moved_on(symbols, 2, const(blank)))
    frames = op.Unsqueeze(input_lengths, [1])

    def step(frame: ir.Value, reached: ir.Value) -> ir.Value:
        never = const(-math.inf, dtype)
        stay, walk, skip = (
            as_term(x, dtype) for x in (reached, moved_on(reached, 1, never), moved_on(reached, 2, never))
        )
        skip = skip.unless(cannot_skip, -math.inf)
        peak = stay.apply("Max", walk, skip, float(stay.limits.min))
        total = (stay - peak).apply("Exp") + (walk - peak).apply("Exp") + (skip - peak).apply("Exp")
        emitted = Term(log_probs).along("Gather", frame).along("GatherElements", symbols, axis=1)
        return op.Where(op.Less(frame, frames), (total.apply("Log") + peak + emitted).value, reached)

    is_first = op.Expand(op.Equal(arange(op.Shape(symbols, start=1)), const(0)), op.Shape(symbols))
    count = op.ReduceMax(op.Concat(input_lengths, const([0]), axis=0), keepdims=0)
    if rank_of(targets) == 2:
        fits = op.LessOrEqual(target_lengths, ints(size(targets, 1)))
        count = op.Add(count, require(fits, "ctc_loss: a target length must not exceed the width of the targets"))
    reached = repeat("ctc", count, step, op.Log(op.Cast(is_first, to=dtype)), dtype)
    # An alignment ends on the last label, or on the blank after it.
    end = op.Unsqueeze(op.Mul(target_lengths, const(2)), [1])
    before = moved_on(reached, 1, const(-math.inf, dtype))
    on_blank, on_label = (as_term(x, dtype).along("GatherElements", end, axis=1) for x in (reached, before))
    return op.Squeeze((-stable_logaddexp(on_blank, on_label)).value, [1])
