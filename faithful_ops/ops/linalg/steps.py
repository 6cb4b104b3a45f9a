"""Repeating a step on matrices: written out if there are few steps, and as a Loop otherwise."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from faithful_ops.ops.building.control_flow import choose, iterate
from faithful_ops.ops.building.graph import Size, op, scalar
from faithful_ops.ops.linalg.batch import at_most, over, plus
from faithful_ops.ops.linalg.matrices import Matrices

UNROLLED_STEPS = 4
PANEL = 32
"""How many columns are factorised one by one, before a matrix product applies them to all the others."""

State: TypeAlias = Sequence[Matrices]


def until_done(
    name: str, most: Size, step: Callable[..., tuple[ir.Value | None, State]], *start: Matrices
) -> list[Matrices]:
    """A Loop of `go_on, state = step(turn, *state)`. A matrix that will become complex must start so."""

    def regrouped(values: Sequence[ir.Value]) -> list[Matrices]:
        parts = iter(values)
        return [x.holding(*(next(parts) for _ in x.parts)) for x in start]

    def body(turn: ir.Value, *values: ir.Value) -> list[ir.Value | None]:
        go_on, state = step(op.Unsqueeze(turn, start[0].batch.vector(0)), *regrouped(values))
        return [go_on, *(part for x, like in zip(state, start, strict=True) for part in x.as_complex_as(like).parts)]

    return regrouped(iterate(name, scalar(most), body, *((part, x.dtype) for x in start for part in x.parts)))


def in_steps(name: str, count: Size, step: Callable[..., State], *state: Matrices) -> State:
    """`state = step(turn, *state)`, `count` times."""
    if isinstance(count, int) and count <= UNROLLED_STEPS:
        for turn in range(count):
            state = tuple(step(turn, *state))
        return state
    return until_done(name, count, lambda turn, *state: (None, step(turn, *state)), *state)


def is_one_panel(count: Size) -> bool:
    return at_most(count, PANEL)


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
