"""Doing many transforms a block at a time, so that each step finds the last one's result in the cache."""

import functools
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from faithful_ops.context import target_has, target_suffers
from faithful_ops.ops.building.control_flow import subgraph
from faithful_ops.ops.building.graph import Size, const, ints, op, scalar
from faithful_ops.ops.fft.borders import Parts
from faithful_ops.targets import Fault


def count_of(sizes: Sequence[Size]) -> Size:
    """The product of sizes."""
    static = math.prod(size for size in sizes if isinstance(size, int))
    dynamic = [ints(size) for size in sizes if not isinstance(size, int)]
    return functools.reduce(op.Mul, dynamic + [const([static])] * (static != 1)) if dynamic else static


def size_plus(count: Size, more: int) -> Size:
    return count + more if isinstance(count, int) else op.Add(ints(count), const([more]))


def frames_to_block(batch: Size, count: Size) -> Size:
    """A block holds frames of one signal, so it is their count that decides, unless there is no signal at all."""
    if isinstance(batch, int):
        return count if batch else 0
    return count_of([op.Min(batch, const([1])), count])


def _results(first: ir.Value, count: int) -> Parts:
    """A node with a subgraph is made with one output, however many the subgraph has."""
    node = first.producer()
    assert node is not None
    node.resize_outputs(count)
    return list(node.outputs)


def whole_or_in_blocks(
    count: Size, block: int, whole: Callable[[], Parts], in_blocks: Callable[[], Parts], dtype: ir.DataType
) -> Parts:
    """Blocks pay from three on. If `count` is dynamic, the file holds both ways and picks one on each run."""
    if target_suffers(Fault.READING_BACK_WAITS) or not target_has("Scan", dtype):
        return whole()
    if isinstance(count, int):
        return in_blocks() if count > 2 * block else whole()
    many, few = subgraph("in_blocks", in_blocks), subgraph("whole", whole)
    for result in (*many.outputs, *few.outputs):
        result.dtype = dtype
    return _results(op.If(op.Greater(count, const([2 * block])), then_branch=many, else_branch=few), len(few.outputs))


def steps_to(end: Size, step: Size) -> ir.Value:
    return op.Range(const(0), scalar(end), scalar(step))


def for_each(
    items: Parts, item_type: ir.DataType, step: Callable[..., Parts], shape: Sequence[int], dtype: ir.DataType
) -> Parts:
    """The results of `step` for each index of the items' first axis, stacked. Each result has this shape.

    Unlike a Loop, a Scan writes its results in place, and has no condition to read back.
    """
    body = subgraph("block", step, *(ir.val(f"block_item_{k}", item_type) for k in range(len(items))))
    for result in body.outputs:
        result.dtype, result.shape = dtype, ir.Shape(shape)
    return _results(op.Scan(*items, body=body, num_scan_inputs=len(items)), len(body.outputs))
