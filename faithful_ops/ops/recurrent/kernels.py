"""One recurrent layer: ONNX's RNN, GRU or LSTM where that fits, and otherwise a Loop over the steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.context import target_has
from faithful_ops.onnx.control_flow import iterate
from faithful_ops.onnx.graph import DOUBLE, INT32, INT64, cast, const, dtype_of, op, shape_of
from faithful_ops.onnx.products import product
from faithful_ops.onnx.sizes import cut, pad_end, reshape, scalar, size
from faithful_ops.ops.entries import arguments_kernel

# ONNX's op for each cell, and where each of its gates is among PyTorch's.
_OPS = {"rnn_tanh": ("RNN", (0,)), "rnn_relu": ("RNN", (0,)), "gru": ("GRU", (1, 0, 2)), "lstm": ("LSTM", (0, 3, 1, 2))}

Results = tuple[ir.Value, ir.Value, ir.Value]


@dataclass(frozen=True)
class _Direction:
    """One direction's weights. Each has its gates one after another on the first axis."""

    of_input: ir.Value
    of_state: ir.Value
    biases: Sequence[ir.Value]
    """The input's and the state's, or neither."""
    projection: ir.Value | None


def _by_operator(
    cell: str, x: ir.Value, states: Sequence[ir.Value], directions: Sequence[_Direction], lengths: ir.Value | None
) -> Results:
    (op_type, order), width = _OPS[cell], int(str(shape_of(states[0])[2]))

    def stacked(*by_direction: Sequence[ir.Value]) -> ir.Value:
        gates = ([cut(w, 0, k * width, (k + 1) * width) for w in weights for k in order] for weights in by_direction)
        return op.Concat(*(op.Unsqueeze(op.Concat(*parts, axis=0), [0]) for parts in gates), axis=0)

    options: dict[str, Any] = {
        "rnn_relu": {"activations": ["Relu"] * len(directions)},
        "gru": {"linear_before_reset": 1},
    }
    y, *last = getattr(op, op_type)(
        x,
        stacked(*([d.of_input] for d in directions)),
        stacked(*([d.of_state] for d in directions)),
        stacked(*(d.biases for d in directions)) if directions[0].biases else None,
        None if lengths is None else cast(lengths, INT32),
        *states,
        hidden_size=width,
        direction="bidirectional" if directions[1:] else "forward",
        **options.get(cell, {}),
    )
    joined = op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 2 * width]) if directions[1:] else op.Squeeze(y, [1])
    return joined, last[0], last[-1]


def _with_a_spare_sequence(
    cell: str, x: ir.Value, states: Sequence[ir.Value], directions: Sequence[_Direction]
) -> Results:
    """A GRU or an LSTM of an empty batch can end the process, so such a batch gets one sequence of zeros."""
    batch = size(x, 1)
    spare = op.Cast(op.Equal(batch, const([0])), to=INT64)
    padded = [pad_end(state, 1, spare) for state in states]
    padded[0].shape = ir.Shape([shape_of(states[0])[0], None, shape_of(states[0])[2]])
    y, h, c = (
        cut(result, 1, 0, batch) for result in _by_operator(cell, pad_end(x, 1, spare), padded, directions, None)
    )
    return y, h, c


def next_states(cell: str, given: ir.Value, recalled: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
    """`given` and `recalled` are the step's input and the last state, each times its weights."""
    if cell == "lstm":
        keep_new, keep_old, new, show = op.Split(op.Add(given, recalled), axis=1, num_outputs=4)
        c = op.Add(op.Mul(op.Sigmoid(keep_old), states[1]), op.Mul(op.Sigmoid(keep_new), op.Tanh(new)))
        return [op.Mul(op.Sigmoid(show), op.Tanh(c)), c]
    if cell == "gru":
        a, b = (op.Split(x, axis=1, num_outputs=3) for x in (given, recalled))
        reset, keep_old = (op.Sigmoid(op.Add(a[k], b[k])) for k in (0, 1))
        new = op.Tanh(op.Add(a[2], op.Mul(reset, b[2])))
        return [op.Add(new, op.Mul(keep_old, op.Sub(states[0], new)))]
    return [(op.Tanh if cell == "rnn_tanh" else op.Relu)(op.Add(given, recalled))]


def _by_loop(
    cell: str, x: ir.Value, first: Sequence[ir.Value], weights: _Direction, lengths: ir.Value | None, backwards: bool
) -> list[ir.Value]:
    """The last states, and then every step's output."""
    dtype, steps, name = dtype_of(x), scalar(size(x, 0)), f"{cell}_{'back' if backwards else 'forth'}"
    given = product(x, op.Transpose(weights.of_input), dtype)
    given = op.Add(given, weights.biases[0]) if weights.biases else given
    of_state = op.Transpose(weights.of_state)
    projection = None if weights.projection is None else op.Transpose(weights.projection)
    ends = None if lengths is None else op.Unsqueeze(lengths, [1])

    def step(turn: ir.Value, *old: ir.Value) -> list[ir.Value | None]:
        time = op.Sub(op.Sub(steps, 1), turn) if backwards else turn
        recalled = product(old[0], of_state, dtype)
        recalled = op.Add(recalled, weights.biases[1]) if weights.biases else recalled
        new = next_states(cell, op.Gather(given, time), recalled, old)
        if projection is not None:
            new[0] = product(new[0], projection, dtype)
        if ends is not None:
            new = [op.Where(op.Less(time, ends), a, b) for a, b in zip(new, old, strict=True)]
        return [None, *new, new[0]]

    *last, stacked = iterate(name, steps, step, *((state, dtype) for state in first))
    y = reshape(stacked, steps, op.Shape(first[0]))  # ONNX's reference evaluator joins them without a new axis.
    return [*last, op.Slice(y, [-1], [-(2**63)], [0], [-1]) if backwards else y]


@arguments_kernel(
    "faithful_ops::recurrent",
    fixes="recurrent layers keep the example's length, take time to export for each step, or do not export at all",
    bound="that of each step's products and gates",
)
def recurrent_layer(
    x: ir.Value,
    h: ir.Value,
    c: ir.Value | None,
    weights: Sequence[ir.Value],
    lengths: ir.Value | None,
    cell: str,
    has_biases: bool,
) -> Results:
    """recurrent(Tensor x, Tensor h, Tensor? c, Tensor[] weights, Tensor? lengths, str cell, bool has_biases)

    The steps past a sequence's length leave its state as it was, and their output is unspecified.
    """
    states, count = [h] if c is None else [h, c], len(weights) // int(str(shape_of(h)[0]))
    groups = (weights[k : k + count] for k in range(0, len(weights), count))
    directions = [_Direction(w[0], w[1], w[2:4] if has_biases else (), w[-1] if count % 2 else None) for w in groups]
    # ONNX's ops have no projection, and runtimes have them in float32 at most.
    if directions[0].projection is None and x.dtype != DOUBLE and target_has(_OPS[cell][0], x.dtype):
        if cell in ("gru", "lstm") and lengths is None and not isinstance(shape_of(x)[1], int):
            return _with_a_spare_sequence(cell, x, states, directions)
        return _by_operator(cell, x, states, directions, lengths)
    runs = [
        _by_loop(cell, x, [op.Gather(state, const(k)) for state in states], direction, lengths, backwards=k == 1)
        for k, direction in enumerate(directions)
    ]
    last = [op.Concat(*(op.Unsqueeze(run[k], [0]) for run in runs), axis=0) for k in range(len(states))]
    return op.Concat(*(run[-1] for run in runs), axis=2), last[0], last[-1]
