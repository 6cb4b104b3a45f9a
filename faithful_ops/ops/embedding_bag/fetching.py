"""Reading a table for a large batch, without holding a row for each index.

A quantiser shrinks only a table that a Gather of the main graph reads, so one Gather fetches all the rows that a run
needs. With more indices than the table has rows, it fetches each row of the table once instead.
"""

from collections.abc import Callable

import onnx_ir as ir

from faithful_ops.onnx.context import branches_are_cheap
from faithful_ops.onnx.control_flow import repeat
from faithful_ops.onnx.graph import const, op
from faithful_ops.onnx.sizes import Size, ints, larger, over, plus, scalar, shares, times

_TILE_ITEMS = 2**18
"""So many float32 items fit in a core's second-level cache."""
TILES_WORTH_A_LOOP = 5
_LEAST_BLOCK = 2**14


def tile_rows(dim: Size) -> Size:
    return larger(over(_TILE_ITEMS, larger(dim, 1)), 1)


def block_rows(dim: Size) -> Size:
    """So many rows are always fetched as they come. No way of reducing that skips the tiles takes more."""
    return plus(larger(times(tile_rows(dim), TILES_WORTH_A_LOOP), _LEAST_BLOCK), 1)


def may_exceed(count: Size | None, most: Size) -> bool:
    return branches_are_cheap() and not (isinstance(count, int) and isinstance(most, int) and count < most)


def exceeds(count: Size | None, most: Size, counted: Callable[[], ir.Value]) -> ir.Value | None:
    """Whether the scalar `counted()`, about `count`, is over `most`. None if the file need not provide for that."""
    return op.Greater(counted(), scalar(most)) if may_exceed(count, most) else None


def every_row(height: ir.Value, ids: ir.Value, first: int = 0) -> ir.Value:
    """For more `ids` than the table has rows. The Min keeps an optimiser from storing the range in the file."""
    return op.Range(const(first), op.Min(height, op.Size(ids)), const(1))


def in_pieces(
    width: ir.Value,
    total: Size | None,
    dim: Size,
    reduce: Callable[[ir.Value, ir.Value], ir.Value],
    dtype: ir.DataType,
    combine: Callable[[ir.Value, ir.Value], ir.Value],
    neutral: float,
) -> ir.Value:
    """Bags of `width` slots, with `total` indices. `reduce(first, count)` takes at most a block of slots at a time."""
    if not may_exceed(total, block_rows(dim)):
        return reduce(const([0]), width)
    piece = ints(block_rows(dim))

    def step(turn: ir.Value, so_far: ir.Value) -> ir.Value:
        first = op.Mul(turn, piece)
        return combine(so_far, reduce(first, op.Min(piece, op.Sub(width, first))))

    return repeat("bag_piece", scalar(shares(width, piece)), step, const([[neutral]], dtype), dtype)
