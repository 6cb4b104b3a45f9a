"""Noting each assumption about a size as tracing makes it, while the stack still tells whose it is.

torch's own record is not enough. It does not say who asked, and it leaves out whatever follows from a declared range,
from an earlier assumption or from the belief that no size is 0.
"""

import contextlib
import contextvars
import enum
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from faithful_ops.frontend import patching, private
from faithful_ops.frontend.nodes import last_own_line
from faithful_ops.onnx.context import holding


class Kind(enum.Enum):
    BRANCH = "the model's code, or a form or decomposition of ours, took one path by it"
    NUMBER = "a size was turned into a plain number"
    BROADCAST = "two sizes were taken to be equal, where one of them could also be 1"
    EQUAL = "torch took one path because two sizes were equal"
    FIXED = "torch came to hold a size as a constant, by a branch or a broadcast of its own"
    SLICE = "torch worked out a slice's length as if no size could be 0, or outside its declared range"
    RANGE = "the user declared it, and torch may have relied on that without a word"
    INTERNAL = "torch took one path by it"


@dataclass(frozen=True)
class Assumption:
    formula: sympy.Basic
    kind: Kind
    line: str | None
    by_model: bool = False
    """The model's own code made it, and no function that this called."""


class Decider(Protocol):
    """Answers the model's own conditions in torch's place, so that another trace can go the other way."""

    def truth(self, node: Any, formula: sympy.Basic, line: str | None) -> bool | None: ...
    def informs_torch(self, line: str | None) -> bool: ...
    def known(self, formula: sympy.Basic) -> bool | None: ...
    def number(self, node: Any, line: str | None) -> float | None: ...


Noted = dict[tuple[sympy.Basic, Kind], Assumption]
Notes = dict[Any, Noted]
"""By shape environment, of which each trace has its own."""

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
_COMMON_SHAPE = ("torch._subclasses.fake_impls", "infer_size")
_QUOTED = re.compile(r"# (.+:\d+) in \S+$")
# The names of torch's functions that broadcast (`__call__` is its C++ code), and of those that only work out strides.
_BROADCASTING = re.compile("infer_size|broadcast|expand|^__call__$")
_LAYOUT = re.compile("stride|contiguous|dense|memory_format|channels_last|_exec_fft|^conv|^__lt__$")
_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}

_notes: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("assumptions", default=None)
_decider: contextvars.ContextVar[Decider | None] = contextvars.ContextVar("decider", default=None)
_watcher: contextvars.ContextVar[Callable[[FrameType], None] | None] = contextvars.ContextVar("watcher", default=None)
_vet: contextvars.ContextVar[Callable[[Assumption], None]] = contextvars.ContextVar("vet", default=lambda _: None)


def own_formula(size: Any) -> sympy.Basic:
    """A symbolic size as it was made, before torch replaced any symbol by an equal one or by a number."""
    return sympy.sympify(private.first_formula(size.node))


def is_on_data(formula: sympy.Basic) -> bool:
    """torch's symbols for the inputs' sizes begin with an s."""
    return any(not symbol.name.startswith("s") for symbol in formula.free_symbols)


def with_zero(formula: sympy.Basic) -> Any:
    """The formula in sizes that may be 0. To torch each is positive, so that `n != 0` is simply true."""
    sizes = (symbol for symbol in formula.free_symbols if not is_on_data(symbol))
    return formula.xreplace({x: sympy.Symbol(x.name, integer=True, nonnegative=True) for x in sizes})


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


def is_model(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] not in _NOT_MODELS and not _is_generated(frame)


def source_line(frame: FrameType) -> str | None:
    for outer, line in traceback.walk_stack(frame):
        if _module(outer).startswith(("torch.onnx.", "torch.export.")):
            break
        if is_model(outer):
            return f"{outer.f_code.co_filename}:{line}"
    # The model's code has returned, and its graph is being traced again.
    return last_own_line(torch.fx.traceback.get_current_meta().get("stack_trace"))


def _note(node: Any, formula: sympy.Basic, kind: Kind, frame: FrameType) -> None:
    if (notes := _notes.get()) is not None and (formula, kind) not in (known := notes.setdefault(node.shape_env, {})):
        known[formula, kind] = Assumption(formula, kind, source_line(frame), is_model(frame))
        _vet.get()(known[formula, kind])


def branch(formula: sympy.Basic, answer: bool, size: Any) -> bool:
    """For a traced form: a condition on a size whose other side is traced too. `answer` is the example's."""
    node, decider = size.node.wrap_bool(answer), _decider.get()
    if decider and (given := decider.truth(node, formula, source_line(_caller()))) is not None:
        return given
    _note(size.node, formula if answer else sympy.Not(formula), Kind.BRANCH, _caller())
    return answer


def require(condition: Any) -> None:
    """For a traced form: the file must refuse the sizes at which this is false."""
    if isinstance(condition, torch.SymBool):
        _note(condition.node, own_formula(condition), Kind.BRANCH, _caller())


def require_nonzero(size: Any) -> None:
    """For a traced form: the file must refuse this size at 0."""
    if isinstance(size, torch.SymInt):
        _note(size.node, sympy.Ne(with_zero(own_formula(size)), 0), Kind.NUMBER, _caller())


def _broadcast_one(*sizes: Any) -> Any:
    """The size that is 1 in the example, if it meets one that is not. torch would take the two to be equal."""
    ones = [node for node in sizes if node.hint == 1]
    is_plain = len(ones) != 1 or ones[0].expr.is_number or any(node.hint is None for node in sizes)
    return None if is_plain else ones[0]


def _compare(relation: Any, original: Callable[..., Any], node: Any, other: Any) -> Any:
    """A comparison such as `n == 0` comes out as a plain truth, so it has to be caught before it is made."""
    result = original(node, other)
    left, right, answer = map(private.first_formula, (node, other, result))
    if not (left.free_symbols or right.free_symbols):
        return result
    frame, known = _caller(), None if answer.free_symbols else answer
    is_broadcast = relation is sympy.Eq and (_module(frame), frame.f_code.co_name) == _COMMON_SHAPE
    if is_broadcast and (one := _broadcast_one(node, other)):
        one.eq(one.wrap_int(1)).expect_true("", 0)
        return node.wrap_bool(True)
    if known is None and is_model(frame) and (decider := _decider.get()) and not is_on_data(answer):
        # `n > 1 and flag` gives the comparison itself if that is false, and most functions take only a plain bool.
        if decider.known(asked := with_zero(answer)) is None or decider.informs_torch(line := source_line(frame)):
            return result
        return node.wrap_bool(decider.truth(result, asked, line))
    is_slicing = not is_model(frame) and "slice" in frame.f_code.co_name
    if is_slicing and known is None:
        known = private.known_value(node.shape_env, answer)
    if known is not None and (is_slicing or is_model(frame)):
        formula = relation(left, right, evaluate=False)
        if not is_slicing and (decider := _decider.get()):
            if not (asked := with_zero(formula).doit()).free_symbols:
                return result
            if (truth := decider.truth(node.wrap_bool(bool(known)), asked, source_line(frame))) is not None:
                return node.wrap_bool(truth)
        _note(node, formula if known else formula.negated, Kind.SLICE if is_slicing else Kind.BRANCH, frame)
    return result


def _kind_of(formula: sympy.Basic, frame: FrameType, is_check: bool) -> Kind | None:
    """A check is a condition without which eager raises an error."""
    module, function = _module(frame), frame.f_code.co_name
    if is_model(frame) or (not is_check and module != _FORMS and module.startswith((_STRICT_TRACER, *_OUR_OPS))):
        return Kind.BRANCH
    if _LAYOUT.search(function) or _is_generated(frame) or module == _INPUT_CHECKS:
        return None
    if is_check:
        return Kind.BROADCAST if _BROADCASTING.search(function) else None
    return Kind.EQUAL if _equates_axes(formula) else Kind.INTERNAL


def _equates_axes(formula: sympy.Basic) -> bool:
    return isinstance(formula, sympy.Eq) and all(side.is_Symbol for side in formula.args)


def _ask_decider(decider: Decider, node: Any, formula: sympy.Basic, frame: FrameType) -> Any:
    """None leaves the question to torch."""
    if node.pytype is not bool:
        return decider.number(node, source_line(frame)) if node.hint is None else None
    if not (is_model(frame) or _module(frame) == _STRICT_TRACER):
        return decider.known(with_zero(formula)) if node.hint is None else None
    line = source_line(frame)
    answer = decider.truth(node, with_zero(formula), line)
    if answer is not None and answer == node.hint and decider.informs_torch(line):
        node.shape_env.evaluate_expr(node.expr, node.hint)
    return answer


def _asks_if_empty(formula: sympy.Basic) -> bool:
    return isinstance(formula, sympy.Eq | sympy.Ne) and formula.rhs == 0 and formula.lhs.is_integer


def _show_number(watch: Callable[[FrameType], None], frame: FrameType) -> None:
    """The model asks for a number itself, or through a method of a tensor."""
    frames = [outer for outer, _ in itertools.takewhile(lambda x: not is_model(x[0]), traceback.walk_stack(frame))]
    method = getattr(frames[-1].f_locals.get("func"), "__name__", "") if frames else "__int__"
    if method in ("__int__", "__float__") and (caller := frames[-1].f_back if frames else frame):
        watch(caller)


def _decide(is_check: bool, original: Callable[..., Any], node: Any, *args: Any, **kwargs: Any) -> Any:
    formula = sympy.sympify(private.first_formula(node))
    if not formula.free_symbols:
        return original(node, *args, **kwargs)
    frame, sizes = _caller(), node.shape_env
    if is_check and node.hint is False:  # torch would notice only at the end of the trace.
        _vet.get()(Assumption(sympy.false, Kind.FIXED, None))
    decider = None if is_check else _decider.get()
    if node.pytype is not bool and (watch := _watcher.get()) and not node.expr.is_number:
        _show_number(watch, frame)
    if decider and (answer := _ask_decider(decider, node, formula, frame)) is not None:
        return answer
    free = [symbol for symbol in formula.free_symbols if not sizes.replace(symbol).is_number]
    held = formula if node.pytype is not bool or is_check or node.hint else sympy.Not(formula)
    kind = _kind_of(held, frame, is_check) if node.pytype is bool else Kind.NUMBER
    # Sizes or strides that happen to be equal, as those of a square image are, must not become one symbol.
    is_chance = kind in (None, Kind.EQUAL) and not is_check and isinstance(held, sympy.Eq) and node.hint is not None
    # A check comes here a second time, as a question.
    with sizes.suppress_guards() if is_chance else contextlib.nullcontext(), holding(_decider, None):
        try:
            value = original(node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if is_model(frame) or not _asks_if_empty(node.expr):
                raise
            # torch has a shortcut for no items. The file goes the usual way, and checks that it may.
            value = isinstance(node.expr, sympy.Ne)
            (node if value else node.sym_not()).expect_true("", 0)
            return value
    # torch looks at the example's numbers for its own ends too, and then has its guards turned off.
    if kind is None or (private.assumes_nothing(sizes) and not is_model(frame)):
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


def watching_numbers(watch: Callable[[FrameType], None]) -> contextlib.AbstractContextManager[None]:
    """`watch` gets each frame of the model's code that is about to turn something traced into a plain number."""
    return holding(_watcher, watch)


def vetting(vet: Callable[[Assumption], None]) -> contextlib.AbstractContextManager[None]:
    """`vet` gets each new assumption, and may end the trace by raising."""
    return holding(_vet, vet)


def deciding(decider: Decider) -> contextlib.AbstractContextManager[None]:
    return holding(_decider, decider)


@contextlib.contextmanager
def noting_apart(shape_env: Any) -> Iterator[Noted]:
    """For code that runs on the sizes of a finished trace, and must leave that trace as it is."""
    noted: Noted = {}
    with holding(_notes, {shape_env: noted}), shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
        yield noted


def recorded_by_torch(guards: Sequence[Any]) -> list[Assumption]:
    """From a shape environment's own record. Whose each one is can no longer be told for certain."""
    found = []
    for guard in guards:
        place = guard.sloc.framework_loc
        line = f"{place.filename}:{place.lineno}" if isinstance(place, traceback.FrameSummary) else None
        is_own = line is not None and not line.startswith((torch.__path__[0], "<"))
        # The strict tracer takes the model's branches itself, and quotes the model's line.
        if line and line.startswith(_STRICT_FILE) and (quoted := _QUOTED.search(guard.sloc.maybe_user_loc or "")):
            line, is_own = quoted[1], True
        kind = Kind.BROADCAST if _equates_axes(guard.expr) else Kind.BRANCH if is_own else Kind.INTERNAL
        found.append(Assumption(guard.expr, kind, line if is_own else None))
    return found
