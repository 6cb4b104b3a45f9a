"""A Loop over one tensor, and the running totals that it gives for any associative op."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from faithful_ops.kernels.graph import BOOL, INT64, Size, const, cut, ints, op, subgraph

Binary: TypeAlias = Callable[[ir.Value, ir.Value], ir.Value]


def repeat(name: str, count: ir.Value, step: Binary, state: ir.Value, dtype: ir.DataType) -> ir.Value:
    """`state = step(turn, state)`, `count` times."""

    def body(turn: ir.Value, go_on: ir.Value, carried: ir.Value) -> Sequence[ir.Value]:
        results = op.And(go_on, go_on), step(turn, carried)
        results[0].dtype, results[1].dtype = BOOL, dtype
        return results

    inputs = ir.val(f"{name}_turn", INT64, []), ir.val(f"{name}_go_on", BOOL, []), ir.val(f"{name}_state", dtype)
    result = op.Loop(count, const(True, BOOL), state, body=subgraph(name, body, *inputs))
    # torch's tracer repeats the first two inputs in front of the variadic ones.
    result.producer().replace_input_with(2, state)
    result.producer().resize_inputs(3)
    return result


def running_totals(name: str, combine: Binary, x: ir.Value, axis: int, length: Size, dtype: ir.DataType) -> ir.Value:
    """Each item takes in the one a distance before it. Doubling that from 1 gives every prefix its total."""

    def take_in(totals: ir.Value, distance: Size) -> ir.Value:
        later, earlier = cut(totals, axis, distance), cut(totals, axis, 0, op.Neg(ints(distance)))
        return op.Concat(cut(totals, axis, 0, distance), combine(later, earlier), axis=axis)

    if isinstance(length, int):
        for turn in range(max(length - 1, 0).bit_length()):
            x = take_in(x, 2**turn)
        return x
    distances = const([2**turn for turn in range(62)])
    turns = op.ReduceSum(op.Cast(op.Less(distances, length), to=INT64), keepdims=0)
    return repeat(name, turns, lambda turn, totals: take_in(totals, op.Gather(distances, turn)), x, dtype)
