"""Repeating a step on matrices: written out if there are few steps, and as a Loop otherwise."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from faithful_ops.onnx.context import RefusedError, target_suffers
from faithful_ops.onnx.control_flow import choose, iterate
from faithful_ops.onnx.graph import INT64, op
from faithful_ops.onnx.sizes import Size, at_most, over, plus, scalar
from faithful_ops.onnx.target import Fault
from faithful_ops.ops.linalg.batch import Batch
from faithful_ops.ops.linalg.construction import joined
from faithful_ops.ops.linalg.entrywise import EntrywiseBatch
from faithful_ops.ops.linalg.matrices import Matrices

UNROLLED_STEPS = 4
PANEL = 32
"""How many columns are factorised one by one, before a matrix product applies them to all the others."""
_MOST_WITHOUT_LOOPS = 64

State: TypeAlias = Sequence[Matrices]


def _in_a_loop(name: str, most: Size, step: Callable[..., Any], start: State) -> tuple[State, list[ir.Value]]:
    """A Loop of `go_on, state, vectors = step(turn, *state)`. Gives the last state, and the vectors' parts."""

    def regrouped(values: Iterator[ir.Value]) -> State:
        return [x.holding(*(next(values) for _ in x.parts)) for x in start]

    def body(turn: ir.Value, *values: ir.Value) -> list[ir.Value | None]:
        go_on, state, vectors = step(op.Unsqueeze(turn, start[0].batch.vector(0)), *regrouped(iter(values)))
        for x in vectors:
            for part in x.parts:
                part.dtype = x.dtype
        state = [x.as_complex_as(like) for x, like in zip(state, start, strict=True)]
        return [go_on, *(part for x in (*state, *vectors) for part in x.parts)]

    results = iter(iterate(name, scalar(most), body, *((part, x.dtype) for x in start for part in x.parts)))
    return regrouped(results), list(results)


def until_done(name: str, most: Size, step: Callable[..., tuple[ir.Value | None, State]], *start: Matrices) -> State:
    """A Loop of `go_on, state = step(turn, *state)`. A matrix that will become complex must start so."""
    return _in_a_loop(name, most, lambda *args: (*step(*args), ()), start)[0]


def _must_unroll(count: Size) -> bool:
    """The steps leave less of the matrix each time, which the Loop of some targets cannot carry."""
    if not target_suffers(Fault.LOOP_STATES_NEED_ONE_SHAPE):
        return False
    if not at_most(count, _MOST_WITHOUT_LOOPS):
        raise RefusedError(
            f"for this target, a matrix must have a fixed size, with a side of at most {_MOST_WITHOUT_LOOPS}",
            "leave only the batch dynamic, or export for another target",
        )
    return True


def _is_unrolled(count: Size, batch: Batch) -> bool:
    return _must_unroll(count) or at_most(count, UNROLLED_STEPS) or isinstance(batch, EntrywiseBatch)


def in_steps(name: str, count: Size, step: Callable[..., State], *state: Matrices) -> State:
    """`state = step(turn, *state)`, `count` times."""
    return row_by_row(name, count, lambda *args: (step(*args), ()), state, ())[0]


def row_by_row(
    name: str,
    count: Size,
    step: Callable[..., tuple[State, State]],
    state: State,
    kinds: Sequence[tuple[Matrices, Size]],
) -> tuple[State, State]:
    """`state, vectors = step(turn, *state)`, `count` times. Gives the last state, and each vector's values as rows.

    `kinds` has, for each vector, something of its type, and its length. A vector may be a row or a column.
    """
    batch = state[0].batch
    if _is_unrolled(count, batch):
        rows = [[like.lifted(0).as_complex_as(like).spread(1, length).blank()] for like, length in kinds]
        for turn in range(count):  # type: ignore[arg-type]
            state, vectors = step(turn, *state)
            for column, x, (_, length) in zip(rows, vectors, kinds, strict=True):
                column.append(x.each(batch.as_row, length))
        return state, [joined(0, *column) for column in rows]
    state, values = _in_a_loop(name, count, lambda *args: (None, *step(*args)), state)
    parts = iter(values)
    return state, [like.holding(*(batch.stacked(next(parts), count, n) for _ in like.parts)) for like, n in kinds]


def if_needed(name: str, is_needed: ir.Value, compute: Callable[[], State], *otherwise: Matrices) -> State:
    """`compute()`, which runs only if the scalar `is_needed` is true. It is a Loop of one pass or none."""
    return until_done(name, op.Cast(is_needed, to=INT64), lambda *_: (None, compute()), *otherwise)


def is_one_panel(count: Size) -> bool:
    return _must_unroll(count) or at_most(count, PANEL)


def in_panels(name: str, count: Size, step: Callable[..., State], *state: Matrices) -> State:
    """`state = step(turn, *state)`, once for each PANEL of `count` columns. The last may have fewer."""
    return until_done(name, over(plus(count, PANEL - 1), PANEL), lambda *args: (None, step(*args)), *state)


def next_and_rest(count: int, forwards: bool) -> tuple[slice, slice]:
    """The slices for the first `count` items and those after them, or else for the last and those before."""
    return (slice(count), slice(count, None)) if forwards else (slice(-count, None), slice(-count))


def one_of(test: bool | ir.Value, then: Matrices, otherwise: Matrices) -> Matrices:
    """A choice between matrices of different shapes, by a test on sizes."""
    if isinstance(test, bool):
        return then if test else otherwise

    def chosen(a: ir.Value, b: ir.Value) -> ir.Value:
        return choose("orientation", test, lambda: op.Identity(a), lambda: op.Identity(b), then.dtype)

    return then.holding(*map(chosen, then.parts, otherwise.parts))
