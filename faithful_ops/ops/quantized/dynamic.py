"""The layers of `quantize_dynamic`. Their weights are integers, and each call picks a grid for its own input."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.control_flow import iterate
from faithful_ops.onnx.graph import DOUBLE, FLOAT, cast, const, dtype_of, has_float64, node_of, op, shape_of, typed
from faithful_ops.onnx.sizes import reshape, scalar, size
from faithful_ops.onnx.terms import as_term
from faithful_ops.ops.quantized.fake import quantized_kernel
from faithful_ops.ops.quantized.fusing import SEVEN_BITS
from faithful_ops.ops.quantized.grids import UINT8, dequantize, reciprocal, shifted_to_bytes
from faithful_ops.ops.quantized.layers import quantized_op
from faithful_ops.ops.quantized.packed import Packed, unpacked
from faithful_ops.ops.quantized.storing import stored
from faithful_ops.ops.recurrent.kernels import next_states
from faithful_ops.ops.recurrent.packing import packed, padded
from faithful_ops.ops.recurrent.tracing import recurrent
from faithful_ops.registry import own_op, traced_as

_LEAST_SCALE = 6.1e-5
"""Eager takes no smaller one, so that a float16 could hold it."""
_BOUND = "each input's integer is eager's, or at a tie one step from it; the products of integers are exact"


def _steps(reduce_range: bool) -> int:
    """How many the input's range is cut into. QNNPACK ignores `reduce_range`."""
    return 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255


def _linear(x: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor, bias: Tensor | None, steps: int) -> Tensor:
    least, most = torch.cat([x.flatten(), x.new_zeros(1)]).double().aminmax()
    step = (most - least) / steps
    shift, step = (-least / step).nan_to_num().round(), step.clamp(min=_LEAST_SCALE).float()
    integers = (x.double() * (1 / step) + shift).float().round().clamp(0, 255) - shift
    sums = F.linear(integers.double(), weight.double() - zero_point.reshape(-1, 1)).to(x.dtype) * (step * scale)
    return sums if bias is None else sums + bias


@own_op(
    "dynamic_linear(Tensor x, Tensor weight, Tensor scale, Tensor zero_point, Tensor? bias, int steps) -> Tensor",
    eager=_linear,
)
def _traced_linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@dataclass(frozen=True)
class _Layer:
    columns: ir.Value
    scale: ir.Value
    zero_point: ir.Value
    bias: ir.Value | None

    @classmethod
    def of(cls, weight: ir.Value, *rest: Any) -> "_Layer":
        return cls(stored(typed(op.Transpose(weight), dtype_of(weight), shape_of(weight)[::-1])), *rest)

    def __call__(self, x: ir.Value, steps: int) -> ir.Value:
        # A symmetric range puts the zero point on a tie, which eager's float64 decides.
        wide, items = DOUBLE if has_float64() else FLOAT, as_term(x, FLOAT)
        below = (-items.apply("ReduceMin", keepdims=0)).apply("Max", 0).to(wide)
        step = (items.apply("ReduceMax", keepdims=0).apply("Max", 0).to(wide) + below) / steps
        shift = (below / step.apply("Max", 2.0**-126)).apply("Round").to(FLOAT).value
        scale = step.to(FLOAT).apply("Max", _LEAST_SCALE).value
        integers = shifted_to_bytes(x, reciprocal(scale), shift, UINT8, exact=False)
        # With scales of 1 the factors are small integers, whose products no runtime rounds.
        left = op.DequantizeLinear(integers, const(1, FLOAT), cast(shift, UINT8))
        if steps < 128:
            node_of(left).metadata_props[SEVEN_BITS] = "1"
        sums = op.MatMul(left, dequantize(self.columns, const(1, FLOAT), self.zero_point, axis=1))
        sums = op.Mul(sums, op.Mul(scale, self.scale))
        return sums if self.bias is None else op.Add(sums, self.bias)


@quantized_kernel("faithful_ops::dynamic_linear", bound=_BOUND)
def dynamic_linear(
    x: ir.Value, weight: ir.Value, scale: ir.Value, zero_point: ir.Value, bias: ir.Value | None, steps: int
) -> ir.Value:
    """dynamic_linear(Tensor x, Tensor weight, Tensor scale, Tensor zero_point, Tensor? bias, int steps) -> Tensor"""
    return _Layer.of(weight, scale, zero_point, bias)(x, steps)


@quantized_op("linear_dynamic", "linear_dynamic_fp16")
def _through(X: Tensor, W_prepack: Any, reduce_range: bool = False) -> Tensor:
    layer = unpacked(W_prepack)
    if "scale" not in layer.tensors:
        bias = layer.tensors.get("bias")
        return F.linear(X, layer.widened().to(X.dtype), None if bias is None else bias.to(X.dtype))
    return torch.ops.faithful_ops.dynamic_linear(X, *layer.operands, _steps(reduce_range))


@quantized_op("linear_relu_dynamic", "linear_relu_dynamic_fp16")
def _through_with_relu(X: Tensor, W_prepack: Any, reduce_range: bool = False) -> Tensor:
    return _through(X, W_prepack, reduce_range).relu()


def _gated(cell: str, given: Tensor, recalled: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """The next states. `given` and `recalled` are the step's input and the last state, each through its layer."""
    if cell == "lstm":
        keep_new, keep_old, new, show = (given + recalled).chunk(4, -1)
        c = keep_old.sigmoid() * states[1] + keep_new.sigmoid() * new.tanh()
        return [show.sigmoid() * c.tanh(), c]
    if cell == "gru":
        a, b = given.chunk(3, -1), recalled.chunk(3, -1)
        new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
        return [new + (a[1] + b[1]).sigmoid() * (states[0] - new)]
    return [(torch.tanh if cell == "rnn_tanh" else torch.relu)(given + recalled)]


def _one_step(cell: str, input: Tensor, hx: Any, w_ih: Any, w_hh: Any, *_: Any) -> Any:
    states = [hx] if isinstance(hx, Tensor) else hx
    new = _gated(cell, _through(input, w_ih, reduce_range=True), _through(states[0], w_hh, reduce_range=True), states)
    return tuple(new) if cell == "lstm" else new[0]


for _cell in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    quantized_op(f"quantized_{_cell}_cell_dynamic")(functools.partial(_one_step, _cell))


def _sweep(
    given: Tensor,
    states: list[Tensor],
    layer: list[Any],
    lengths: Tensor | None,
    cell: str,
    steps: int,
    backwards: bool,
) -> list[Tensor]:
    outputs = given.new_empty((*given.shape[:2], states[0].shape[1]))
    for time in range(len(given))[:: -1 if backwards else 1]:
        is_live = given.new_ones((), dtype=torch.bool) if lengths is None else (time < lengths).unsqueeze(1)
        new = _gated(cell, given[time], _linear(states[0] * is_live, *layer, steps), states)  # type: ignore[call-arg]
        states = [torch.where(is_live, a, b) for a, b in zip(new, states, strict=True)]
        outputs[time] = states[0]
    return [*(x.clone() for x in states), outputs]


@own_op(
    "dynamic_sweep(Tensor given, Tensor[] states, Tensor?[] layer, Tensor? lengths, str cell, int steps, "
    "bool backwards) -> Tensor[]",
    eager=_sweep,
)
def _traced_sweep(given: Tensor, states: list[Tensor], *_: Any) -> list[Tensor]:
    """The last states, and then every step's output. `given` is the input through its layer, with time first."""
    return [*(x.new_empty(x.shape) for x in states), given.new_empty((*given.shape[:2], states[0].shape[1]))]


@quantized_kernel("faithful_ops::dynamic_sweep", bound=_BOUND)
def dynamic_sweep(
    given: ir.Value,
    states: Sequence[ir.Value],
    layer: Sequence[Any],
    lengths: ir.Value | None,
    cell: str,
    steps: int,
    backwards: bool,
) -> list[ir.Value]:
    """dynamic_sweep(Tensor given, Tensor[] states, Tensor?[] layer, Tensor? lengths, str cell, int steps, ...)"""
    through, count = _Layer.of(*layer), scalar(size(given, 0))
    ends = None if lengths is None else op.Unsqueeze(lengths, [1])

    def step(turn: ir.Value, *old: ir.Value) -> list[ir.Value | None]:
        time = op.Sub(op.Sub(count, 1), turn) if backwards else turn
        is_live = None if ends is None else op.Less(time, ends)
        # A sequence that is over has no part in the range.
        state = old[0] if is_live is None else op.Where(is_live, old[0], const(0, FLOAT))
        state = op.Reshape(state, [-1, shape_of(states[0])[1]])  # Not every runtime knows a carried value's rank.
        new = next_states(cell, op.Gather(given, time), through(state, steps), old)
        new = new if is_live is None else [op.Where(is_live, a, b) for a, b in zip(new, old, strict=True)]
        return [None, *new, new[0]]

    *last, stacked = iterate(f"dynamic_{cell}", count, step, *((state, FLOAT) for state in states))
    outputs = reshape(stacked, count, op.Shape(states[0]))
    return [*last, op.Slice(outputs, [-1], [-(2**63)], [0], [-1]) if backwards else outputs]


def _layers(
    cell: str, x: Tensor, sizes: Tensor | None, states: Sequence[Tensor], cells: Sequence[Packed], directions: int
) -> tuple[Tensor, ...]:
    """Time is x's first axis, or x is the data of a packed sequence. Its range is taken over all its steps at once."""
    finals = []
    for first in range(0, len(cells), directions):
        outputs = []
        for k in range(first, first + directions):
            (of_input, of_state), reduce_range = cells[k].parts, cells[k].reduce_range
            given, lengths = _through(x, of_input, reduce_range), None
            if sizes is not None:
                given, lengths = padded(given, sizes, states[0].shape[1])
            arguments = of_state.operands, lengths, cell, _steps(reduce_range), k > first
            *last, y = torch.ops.faithful_ops.dynamic_sweep(given, [state[k] for state in states], *arguments)
            outputs.append(y if lengths is None else packed(y, lengths, x.shape[0]))
            finals.append(last)
        x = torch.cat(outputs, -1)
    return x, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def _recurrent(cell: str, x: Tensor, *args: Any, **named: Any) -> tuple[Tensor, ...]:
    # The overload for packed sequences has the batch sizes after x, and no `batch_first` at the end.
    is_packed = isinstance(args[2], Sequence)
    every: Sequence[Any] = (*args, False) if is_packed else (None, *args)
    sizes, state, params, _, layers, _, _, bidirectional, batch_first = every
    cells = [unpacked(param) for param in params]
    if "scale" not in cells[0].parts[0].tensors:
        weights = [x for own in cells for x in (*(y.widened() for y in own.parts), *(y.operands[3] for y in own.parts))]
        options = state, weights, True, layers, 0.0, False, bidirectional
        return recurrent(cell, x, *((sizes, *options) if is_packed else (*options, batch_first)))
    states = [state] if isinstance(state, Tensor) else state
    y, *finals = _layers(cell, x.transpose(0, 1) if batch_first else x, sizes, states, cells, 1 + bidirectional)
    return y.transpose(0, 1) if batch_first else y, *finals


for _cell in ("lstm", "gru"):
    traced_as(getattr(torch.ops.aten, f"quantized_{_cell}"), family="quantized")(functools.partial(_recurrent, _cell))
