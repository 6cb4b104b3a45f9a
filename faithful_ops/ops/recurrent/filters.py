"""A recursive filter, y[n] = x[n] - a[1] y[n-1] - ... - a[p] y[n-p], at any length.

The signal is cut into blocks. One product with the impulse response filters all blocks as if each began at rest. A Loop
then carries the last p results from block to block, and one more product adds what they cause. It is all in float64,
since powers of the filter's matrix lose more digits than eager's steps do.
"""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.control_flow import iterate, refuse_where_loops_go_wrong
from faithful_ops.onnx.graph import dtype_of, op, typed
from faithful_ops.onnx.sizes import reshape, scalar, size
from faithful_ops.ops.entries import missing_kernel
from faithful_ops.registry import own_op

_LEAST_BLOCK = 128


def _states_in_turn(step: Tensor, pushes: Tensor) -> Tensor:
    states = [torch.zeros_like(pushes[0])]
    for push in pushes[:-1]:
        states.append(states[-1] @ step + push)
    return torch.stack(states)


@own_op("carried_states(Tensor step, Tensor pushes) -> Tensor", eager=_states_in_turn)
def _traced_states(step: Tensor, pushes: Tensor) -> Tensor:
    return pushes.new_empty(pushes.shape)


@missing_kernel(
    "faithful_ops::carried_states", fixes="a recursive filter is unrolled sample by sample", bound="that of the sums"
)
def carried_states(step: ir.Value, pushes: ir.Value) -> ir.Value:
    """carried_states(Tensor step, Tensor pushes) -> Tensor"""
    refuse_where_loops_go_wrong()
    dtype = dtype_of(pushes)

    def advance(turn: ir.Value, state: ir.Value) -> tuple[None, ir.Value, ir.Value]:
        return None, op.Add(op.MatMul(state, step), op.Gather(pushes, turn)), typed(op.Identity(state), dtype)

    rest = op.ConstantOfShape(op.Shape(pushes, start=1), value=ir.tensor([0], dtype=dtype))
    states = iterate("filter", scalar(size(pushes, 0)), advance, (rest, dtype))[1]
    return reshape(states, op.Shape(pushes))  # ONNX's reference evaluator joins the passes along an existing axis.


def _free_responses(feedback: Tensor, length: int) -> Tensor:
    """[channel, k, n]: result n of a block of silence, if the result k + 1 places before the block was 1."""
    channels, order = feedback.shape
    shift = torch.eye(order, dtype=feedback.dtype, device=feedback.device)[:-1].expand(channels, -1, -1)
    power, rows = torch.cat([-feedback.unsqueeze(1), shift], 1), -feedback.unsqueeze(1)
    while rows.shape[1] < length:
        rows, power = torch.cat([rows, rows @ power], 1), power @ power
    return rows.transpose(1, 2)


def filtered(x: Tensor, feedback: Tensor) -> Tensor:
    """x is [batch, channel, time], and `feedback` has a[1] to a[p] for each channel."""
    (batch, channels, length), order = x.shape, int(feedback.shape[1])
    block = max(_LEAST_BLOCK, 1 << (order - 1).bit_length())
    free = _free_responses(feedback.double(), block)
    places = torch.arange(block, device=x.device)
    impulse = torch.cat([free.new_zeros(channels, block), free.new_ones(channels, 1), free[:, 0]], 1)
    matrix = impulse[:, block + places - places.unsqueeze(1)]
    count = length // block + 2  # Tracing would hold on to a count of 1.
    is_finite = x.isfinite()  # A product would spread a NaN to the samples before it.
    signal = F.pad(x.masked_fill(~is_finite, 0).double(), (0, count * block - length))
    at_rest = signal.transpose(0, 1).reshape(channels, batch * count, block) @ matrix
    last = block - 1 - places[:order]
    pushes = at_rest.index_select(2, last).reshape(channels, batch, count, order).permute(2, 0, 1, 3)
    states = torch.ops.faithful_ops.carried_states(free.index_select(2, last), pushes)
    whole = at_rest + states.permute(1, 2, 0, 3).reshape(channels, batch * count, order) @ free
    times = torch.arange(length, device=x.device)
    result = whole.reshape(channels, batch, count * block).index_select(2, times).transpose(0, 1).to(x.dtype)
    bad_times = torch.cat([torch.where(is_finite, length, times), times.new_full((batch, channels, 1), length)], 2)
    first_bad = bad_times.amin(2, keepdim=True)
    return torch.where(times < first_bad, result, torch.where(times == first_bad, x, torch.nan))


def filter_in_place(x: Tensor, flipped: Tensor, padded: Tensor) -> None:
    """torchaudio's inner loop. It has the coefficients last to first, and writes behind p zeros."""
    order = flipped.shape[1] - 1
    padded.copy_(F.pad(filtered(x, flipped.flip(1)[:, 1:]), (order, 0)) if order else x)
