"""Doing many transforms a block at a time, so that each step finds the last one's result in the cache."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from faithful_ops.onnx.context import target_has, target_suffers
from faithful_ops.onnx.control_flow import Way, choose_all, subgraph, with_results
from faithful_ops.onnx.graph import const, op, typed
from faithful_ops.onnx.probes import probe
from faithful_ops.onnx.products import chosen_first, needs_a_probe, redone_if_rounded, with_products_in
from faithful_ops.onnx.sizes import Size, count_of, scalar
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.fft.parts import Parts


def frames_to_block(batch: Size, count: Size) -> Size:
    """A block holds frames of one signal, so it is their count that decides, unless there is no signal at all."""
    if isinstance(batch, int):
        return count if batch else 0
    return count_of([op.Min(batch, const([1])), count])


def whole_or_in_blocks(
    x: ir.Value, count: Size, block: int, whole: Way, in_blocks: Way, dtype: ir.DataType, single: Way | None = None
) -> Parts:
    """Blocks of the data x pay from three on. If `count` is dynamic, the file holds each way and picks one on each run.

    `single` is a quicker way for a count of 1. A runtime that rounds its products is a GPU, so it gets no blocks.
    """

    def at_once() -> Parts:
        return redone_if_rounded(whole, dtype)

    if target_suffers(Fault.READING_BACK_WAITS) or not target_has("Scan", dtype):
        return at_once()
    if isinstance(count, int):
        return chosen_first(x, whole, dtype, in_blocks) if count > 2 * block else at_once()
    if needs_a_probe(dtype):
        count = op.Where(probe(x), const([0]), count)
        in_blocks, single = with_products_in(dtype, in_blocks), single and with_products_in(dtype, single)

    def several() -> Parts:
        return choose_all("in_blocks", op.Greater(count, const([2 * block])), in_blocks, at_once, dtype)

    return choose_all("single", op.Equal(count, const([1])), single, several, dtype) if single else several()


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
        typed(result, dtype, shape)
    return with_results(op.Scan(*items, body=body, num_scan_inputs=len(items)), len(body.outputs))
