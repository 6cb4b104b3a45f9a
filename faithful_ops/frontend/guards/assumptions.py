"""Noting each assumption about a size as tracing makes it, while the stack still tells whose it is.

torch's own record is not enough. It does not say who asked, and it leaves out whatever follows from a declared range,
from an earlier assumption or from the belief that no size is 0.
"""

import contextlib
import contextvars
import enum
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch

from faithful_ops.frontend import patching, private
from faithful_ops.frontend.nodes import last_own_line
from faithful_ops.onnx.context import holding


class Kind(enum.Enum):
    BRANCH = "the model's code, or a form or decomposition of ours, took one path by it"
    NUMBER = "a size was turned into a plain number"
    COUNT = "it decides how many results an op has, which matters only if the model depends on that"
    BROADCAST = "two sizes were taken to be equal, where one of them could also be 1"
    EQUAL = "torch took one path because two sizes were equal"
    FIXED = "torch came to hold a size as a constant, by a branch or a broadcast of its own"
    SLICE = "torch worked out a slice's length as if no size could be 0, or outside its declared range"
    INTERNAL = "torch took one path by it"


@dataclass(frozen=True)
class Assumption:
    formula: sympy.Basic
    kind: Kind
    line: str | None


Notes = dict[Any, dict[tuple[sympy.Basic, Kind], Assumption]]
"""By shape environment, since a trace that fails is followed by another."""

_PLUMBING = (
    __name__,
    patching.__name__,
    "torch",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
)
_NOT_MODELS = ("torch", "faithful_ops", "contextlib", "functools")
_OUR_OPS = ("faithful_ops.ops.",)
_FORMS = "faithful_ops.frontend.forms"
_INPUT_CHECKS = "torch._export.utils"
_STRICT_TRACER = "torch._dynamo.variables.tensor"
_STRICT_FILE = str(Path(torch.__path__[0], *_STRICT_TRACER.split(".")[1:]))
_QUOTED = re.compile(r"# (.+:\d+) in \S+$")
# The names of torch's functions that broadcast (`__call__` is its C++ code), and of those that only work out strides.
_BROADCASTING = re.compile("infer_size|broadcast|expand|^__call__$")
_LAYOUT = re.compile("stride|contiguous|dense|memory_format|channels_last|_exec_fft|^conv|^__lt__$")
_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}

_notes: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("assumptions", default=None)


def own_formula(size: Any) -> sympy.Basic:
    """A symbolic size as it was made, before torch replaced any symbol by an equal one or by a number."""
    return sympy.sympify(private.first_formula(size.node))


def with_zero(formula: sympy.Basic) -> Any:
    """The formula in symbols that may be 0. To torch each size is positive, so that `n != 0` is simply true."""
    return formula.xreplace({x: sympy.Symbol(x.name, integer=True, nonnegative=True) for x in formula.free_symbols})


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back is not None and _module(frame) in _PLUMBING:
        frame = frame.f_back
    return frame


def _is_generated(frame: FrameType) -> bool:
    """Whether it is code that torch wrote: a traced graph's, or the assertions about a program's inputs."""
    code = frame.f_code
    return code.co_filename.startswith("<eval_with_key>") or (
        code.co_filename == "<string>" and "_assert" in code.co_names
    )


def _is_model(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] not in _NOT_MODELS and not _is_generated(frame)


def _source_line(frame: FrameType) -> str | None:
    for outer, line in traceback.walk_stack(frame):
        if _module(outer).startswith("torch.onnx."):
            break
        if _is_model(outer):
            return f"{outer.f_code.co_filename}:{line}"
    # The model's code has returned, and its graph is being traced again.
    return last_own_line(torch.fx.traceback.get_current_meta().get("stack_trace"))


def _note(node: Any, formula: sympy.Basic, kind: Kind, frame: FrameType) -> None:
    if (notes := _notes.get()) is not None and (formula, kind) not in (known := notes.setdefault(node.shape_env, {})):
        known[formula, kind] = Assumption(formula, kind, _source_line(frame))


def assume_count(condition: Any, unless_empty: Any = None) -> None:
    """For a traced form: it has the example's number of results where `condition` holds, or the other size is 0."""
    if isinstance(condition, torch.SymBool):
        empty = unless_empty is not None and sympy.Eq(with_zero(own_formula(unless_empty)), 0)
        _note(condition.node, sympy.Or(with_zero(own_formula(condition)), empty), Kind.COUNT, _caller())


def require_nonzero(size: Any) -> None:
    """For a traced form: the file must refuse this size at 0."""
    if isinstance(size, torch.SymInt):
        _note(size.node, sympy.Ne(with_zero(own_formula(size)), 0), Kind.NUMBER, _caller())


def _compare(relation: Any, original: Callable[..., Any], node: Any, other: Any) -> Any:
    """A comparison such as `n == 0` comes out as a plain truth, so it has to be caught before it is made."""
    result = original(node, other)
    left, right, answer = map(private.first_formula, (node, other, result))
    if not (left.free_symbols or right.free_symbols):
        return result
    frame, known = _caller(), None if answer.free_symbols else answer
    is_slicing = not _is_model(frame) and "slice" in frame.f_code.co_name
    if is_slicing and known is None:
        known = private.known_value(node.shape_env, answer)
    if known is not None and (is_slicing or _is_model(frame)):
        formula = relation(left, right, evaluate=False)
        _note(node, formula if known else formula.negated, Kind.SLICE if is_slicing else Kind.BRANCH, frame)
    return result


def _kind_of(formula: sympy.Basic, frame: FrameType, is_check: bool) -> Kind | None:
    """A check is a condition without which eager raises an error."""
    module, function = _module(frame), frame.f_code.co_name
    if _is_model(frame) or (not is_check and module != _FORMS and module.startswith((_STRICT_TRACER, *_OUR_OPS))):
        return Kind.BRANCH
    if _LAYOUT.search(function) or _is_generated(frame) or module == _INPUT_CHECKS:
        return None
    if is_check:
        return Kind.BROADCAST if _BROADCASTING.search(function) else None
    return Kind.EQUAL if _equates_axes(formula) else Kind.INTERNAL


def _equates_axes(formula: sympy.Basic) -> bool:
    return isinstance(formula, sympy.Eq) and all(side.is_Symbol for side in formula.args)


def _decide(is_check: bool, original: Callable[..., Any], node: Any, *args: Any, **kwargs: Any) -> Any:
    formula = sympy.sympify(private.first_formula(node))
    if not formula.free_symbols:
        return original(node, *args, **kwargs)
    frame, sizes = _caller(), node.shape_env
    free = [symbol for symbol in formula.free_symbols if not sizes.replace(symbol).is_number]
    held = formula if node.pytype is not bool or is_check or node.hint else sympy.Not(formula)
    kind = _kind_of(held, frame, is_check) if node.pytype is bool else Kind.NUMBER
    # Sizes or strides that happen to be equal, as those of a square image are, must not become one symbol.
    is_chance = kind in (None, Kind.EQUAL) and not is_check and isinstance(held, sympy.Eq) and node.hint is not None
    with sizes.suppress_guards() if is_chance else contextlib.nullcontext():
        value = original(node, *args, **kwargs)
    # torch looks at the example's numbers for its own ends too, and then has its guards turned off.
    if kind is None or (private.assumes_nothing(sizes) and not _is_model(frame)):
        return value
    _note(node, sympy.Eq(formula, value) if kind is Kind.NUMBER else held, kind, frame)
    # Bounds from both sides, as in `while i < n`, add up to one size.
    for symbol in free:
        if (size := sizes.replace(symbol)).is_number:
            _note(node, sympy.Eq(symbol, size), Kind.NUMBER if kind is Kind.BRANCH else Kind.FIXED, frame)
    return value


_HOOKS = {
    "evaluate_size": functools.partial(_decide, False),
    "expect_of_size": functools.partial(_decide, True),
    **{f"size_{name}": functools.partial(_compare, relation) for name, relation in _RELATIONS.items()},
}


@contextlib.contextmanager
def noting(notes: Notes) -> Iterator[None]:
    # torch's errors quote the innermost line that is not in this set, which must not be one of these hooks.
    hidden, ours = private.uninteresting_files(), {__file__, patching.__file__}
    with holding(_notes, notes), patching.patched(_HOOKS), contextlib.ExitStack() as after:
        after.callback(hidden.difference_update, ours - hidden)
        hidden.update(ours)
        yield


def recorded_by_torch(shape_env: Any) -> list[Assumption]:
    """For a program that was traced before the export. Whose each one is can no longer be told for certain."""
    found = []
    for guard in shape_env.guards:
        place = guard.sloc.framework_loc
        line = f"{place.filename}:{place.lineno}" if isinstance(place, traceback.FrameSummary) else None
        is_own = line is not None and not line.startswith((torch.__path__[0], "<"))
        # The strict tracer takes the model's branches itself, and quotes the model's line.
        if line and line.startswith(_STRICT_FILE) and (quoted := _QUOTED.search(guard.sloc.maybe_user_loc or "")):
            line, is_own = quoted[1], True
        kind = Kind.BROADCAST if _equates_axes(guard.expr) else Kind.BRANCH if is_own else Kind.INTERNAL
        found.append(Assumption(guard.expr, kind, line if is_own else None))
    return found
