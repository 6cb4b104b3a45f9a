"""What a kernel, a decomposition or a pass can know beyond its arguments, and how it refuses a call."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from faithful_ops.onnx.target import TARGETS, Fault, Target

Value = TypeVar("Value")


@dataclass(frozen=True)
class Context:
    """The facts about one call. Outside an export they have these defaults."""

    target: Target = field(default_factory=lambda: TARGETS["cpu"])
    reference: str = "opmath"
    opset: int = 18
    op: Any = None
    """The overload that was called, for a function that serves several."""
    stock: Callable[..., Any] | None = None
    """The stock translation, for a kernel that corrects its result."""
    traced: Mapping[str, Any] = field(default_factory=dict)
    """The call's arguments by name, as tracing saw them: fake tensors, with their strides and symbolic sizes."""
    traced_results: Callable[[], Sequence[torch.Tensor]] = tuple
    """Gives the call's results as fake tensors. It is a function because a decomposition must run the op to know."""
    results_read: Collection[int] = ()
    """The positions of the results that the model uses, if the op has several."""
    apart: bool = False
    """Some complex argument of a decomposition is held as two real tensors, and not as a pair."""

    @property
    def result_dtype(self) -> torch.dtype:
        return self.traced_results()[0].dtype

    @property
    def device(self) -> str:
        """The type of the device that the model was traced on."""
        return next((result.device.type for result in self.traced_results()), "cpu")

    def is_complex(self, argument: str) -> bool:
        return isinstance(value := self.traced.get(argument), torch.Tensor) and value.is_complex()


_CURRENT: contextvars.ContextVar[Context | None] = contextvars.ContextVar("faithful_ops.context", default=None)


def context() -> Context:
    """The context of the call that is being exported."""
    return _CURRENT.get() or Context()


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def using(facts: Context) -> contextlib.AbstractContextManager[None]:
    return holding(_CURRENT, facts)


def target_has(op_type: str, dtype: ir.DataType | None) -> bool:
    """Whether the file may hold this ONNX op in this element type."""
    return context().target.has(op_type, dtype)


def target_suffers(fault: Fault) -> bool:
    return fault in context().target.faults


def target_may_meet(fault: Hashable) -> bool:
    """Whether the runtime that the file is tuned for is free of this fault, though another that may run it is not."""
    return fault in context().target.borrowed_faults


def target_is_slow_at(op_type: str) -> bool:
    return op_type in context().target.slow_ops


def branches_are_cheap() -> bool:
    """Whether a rare case is best found by a test of the data, and handled inside an If or a Loop."""
    return context().target.branches_on_data


class RefusedError(ValueError):
    """A call that cannot be exported faithfully. The exporter fills in the op and the user's line."""

    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(cause, way_out)
        self.cause, self.way_out = cause, way_out
        self.op: str = "this call"
        self.line: str | None = None

    def at(self, op: str, line: str | None) -> "RefusedError":
        self.op, self.line = op, line
        return self

    def __str__(self) -> str:
        where = f" at {self.line}" if self.line else ""
        return f"faithful_ops cannot export {self.op}{where}: {self.cause}; {self.way_out}"
