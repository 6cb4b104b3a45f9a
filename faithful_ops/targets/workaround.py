"""The record of one fault of a runtime, with the way around it."""

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import onnx_ir as ir

from faithful_ops.onnx.target import Fault

Rewrite: TypeAlias = Callable[[ir.Model], object]
EVERY_TARGET = "*"

Step = enum.Flag("Step", "TRANSLATED CHECKS KERNEL_TYPES FUSIONS NODES FORMULAS COMPILER LATE CONTROL_FLOW TOOLS LAST")
"""The places for rewrites among the passes. passes.py orders them, and says what each is for."""


@dataclass(frozen=True, eq=False)
class Workaround:
    remedy: Rewrite | Fault
    """A rewrite, whose docstring tells the fault, or the flag by which kernels ask for it."""
    versions: str
    """Those of the runtime that have the fault, from the oldest that we have tried."""
    reproducer: str | None
    """A graph in ONNX's text form, which the runtime runs otherwise than `onnx.reference`.

    An input with no value is random. A node's name stands for the op that it was translated from. A constant named
    `right` is the result, where the reference is wrong too.
    """
    step: Step = Step(0)  # noqa: RUF009
    upstream: str = ""
    flag: Fault | None = None
    """For a rewrite whose fault kernels ask about too."""
    also: str = ""
    """Another target that takes the way around, or EVERY_TARGET."""
    but: Collection[str] = ()
    """The targets that do without it."""
    on: str = ""
    """The build, setting or tool that has the fault, if the runtime does not always have it."""


def reproducer(text: str) -> Callable[[Rewrite], Callable[..., Workaround]]:
    """Turn a rewrite into a function that makes its record, from the versions, the step and any other fields."""
    return lambda remedy: lambda versions, step, **x: Workaround(remedy, versions, x.pop("reproducer", text), step, **x)


def workaround(versions: str, step: Step, **fields: Any) -> Callable[[Callable[..., Workaround]], Workaround]:
    """Calls that function, as a decorator above `reproducer`."""
    return lambda make: make(versions, step, **fields)


def workarounds_in(*modules: ModuleType) -> list[Workaround]:
    """Their records in the order in which they are written, whether they stand alone or in a tuple."""
    groups = (x if isinstance(x, tuple) else [x] for module in modules for x in vars(module).values())
    return [x for group in groups for x in group if isinstance(x, Workaround)]
