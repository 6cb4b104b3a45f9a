"""ONNX Loops, and running totals along an axis of any length."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from faithful_ops.ops.building.graph import BOOL, INT64, Size, const, cut, ints, op, subgraph
from faithful_ops.scans import Scan

Binary: TypeAlias = Callable[[ir.Value, ir.Value], ir.Value]


def loop(count: ir.Value, states: Sequence[ir.Value], body: ir.Graph) -> list[ir.Value]:
    """A Loop of at most `count` passes. `body` maps (turn, go_on, *states) to (go_on, *states)."""
    node = op.Loop(count, const(True, BOOL), *states, body=body).producer()
    # torch's tracer repeats the first two inputs in front of the variadic ones, and makes one output only.
    for index, state in enumerate(states, 2):
        node.replace_input_with(index, state)
    node.resize_inputs(2 + len(states))
    node.resize_outputs(len(states))
    return list(node.outputs)


def repeat(name: str, count: ir.Value, step: Binary, state: ir.Value, dtype: ir.DataType) -> ir.Value:
    """`state = step(turn, state)`, `count` times."""

    def body(turn: ir.Value, go_on: ir.Value, carried: ir.Value) -> Sequence[ir.Value]:
        results = op.And(go_on, go_on), step(turn, carried)
        results[0].dtype, results[1].dtype = BOOL, dtype
        return results

    inputs = ir.val(f"{name}_turn", INT64, []), ir.val(f"{name}_go_on", BOOL, []), ir.val(f"{name}_state", dtype)
    return loop(count, [state], subgraph(name, body, *inputs))[0]


class _GraphScan(Scan[ir.Value]):
    def split(self, x: ir.Value, distance: Size) -> tuple[ir.Value, ir.Value, ir.Value]:
        return cut(x, self.axis, 0, distance), cut(x, self.axis, 0, op.Neg(ints(distance))), cut(x, self.axis, distance)

    def join(self, head: ir.Value, tail: ir.Value) -> ir.Value:
        return op.Concat(head, tail, axis=self.axis)


def running_totals(name: str, combine: Binary, x: ir.Value, axis: int, length: Size, dtype: ir.DataType) -> ir.Value:
    """The total of each prefix under `combine(later, earlier)`. A dynamic length takes a Loop of log2(n) passes."""
    scan = _GraphScan(lambda earlier, later: combine(later, earlier), axis)
    if isinstance(length, int):
        return scan.unrolled(x, length)
    distances = const([2**turn for turn in range(62)])
    turns = op.ReduceSum(op.Cast(op.Less(distances, length), to=INT64), keepdims=0)
    return repeat(name, turns, lambda turn, totals: scan.take_in(totals, op.Gather(distances, turn)), x, dtype)
