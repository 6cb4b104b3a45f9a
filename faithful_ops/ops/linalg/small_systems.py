"""Many small systems whose factors nobody reads, by an elimination that never moves a row.

A pivot's row takes part in its own step, which leaves it all zeros, so no later step chooses it.
"""

from collections.abc import Callable

import onnx_ir as ir

from faithful_ops.onnx.context import branches_are_cheap
from faithful_ops.onnx.sizes import Size, at_most
from faithful_ops.ops.linalg.batch import InnermostBatch
from faithful_ops.ops.linalg.construction import any_true, joined
from faithful_ops.ops.linalg.loops import UNROLLED_STEPS, State, if_needed
from faithful_ops.ops.linalg.matrices import Matrices


def suits(a: Matrices, size: Size) -> bool:
    """Up to `UNROLLED_STEPS`, the usual way has no Loop, and this one would bring one."""
    is_in_range = isinstance(a.batch, InnermostBatch) and not at_most(size, UNROLLED_STEPS)
    return is_in_range and a.im is None and branches_are_cheap()


def _eliminated(a: Matrices, b: Matrices, size: int, columns: Size) -> list[tuple[Matrices, Matrices, Matrices]]:
    """For each step its pivot, and as columns the rest of that row of a, and that row of b."""
    # One column of b saves nodes by riding along with a, which is copied at each step.
    rides = columns == 1
    work, right, steps = joined(0, a.T, b.T) if rides else a.T, b.T, []
    for left in reversed(range(size)):
        column, work = work[:1], work[1:]
        chosen = column.magnitude().argmax()
        pivot, row = column.take(chosen), work.take(chosen.spread(left + rides, 1))
        factors, goal = column / pivot, row[left:] if rides else right.take(chosen.spread(columns, 1))
        steps.append((pivot, row[:left] if rides else row, goal))
        work, right = work - row * factors, right - goal * factors
    return steps


def _is_in_doubt(diagonal: Matrices) -> ir.Value:
    """Whether a pivot is 0 or not finite, or the runtime's x / x is not 1. Then a row was left over."""
    return any_true(~(diagonal / diagonal - 1).magnitude().sum(1).is_zero())


def solve_in_place(a: Matrices, b: Matrices, size: int, columns: Size, otherwise: Callable[[], State]) -> State:
    """x with a @ x = b, and the pivots as a row. If any matrix needs more care, `otherwise` gives both."""
    steps = _eliminated(a, b, size, columns)
    x = steps[-1][2] / steps[-1][0]
    for known, (pivot, row, goal) in enumerate(steps[-2::-1], 1):
        x = joined(1, (goal - (x * row.each(a.batch.as_row, known)).sum(1)) / pivot, x)
    diagonal = joined(1, *(pivot for pivot, *_ in steps))
    return if_needed("with_care", _is_in_doubt(diagonal), otherwise, x.T, diagonal)
