"""One pass through a loop's body, and the proof that the next one repeats it."""

import ast
import inspect
import textwrap
from types import FrameType
from typing import Any

from torch import Tensor

from faithful_ops.frontend import private
from faithful_ops.frontend.lowering.sizes import SYMBOLIC
from faithful_ops.frontend.paths.log import Call, flattened

Slot = tuple[int, int]
"""A call's position in its pass, and that of a tensor among its results."""


class CannotRollError(RuntimeError):
    pass


def need(condition: Any) -> None:
    if not condition:
        raise CannotRollError


class Turn:
    """The loop's index. It can only pick one place of a tensor's axis, so no Python code can depend on it."""

    def _refuse(self, *_: Any) -> Any:
        raise CannotRollError

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, SYMBOLIC) and isinstance(b, SYMBOLIC):
        return bool(a.node.expr == b.node.expr)
    is_plain = type(a) is type(b) and not isinstance(a, Tensor) and type(a).__module__ in ("builtins", "torch")
    return a is b or (is_plain and repr(a) == repr(b))


class Pass:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.tensors: dict[Slot, Tensor] = {}
        self._slots: dict[int, Slot] = {}
        self.variables: dict[str, tuple[list[Any], Any]] = {}
        """The leaves and the nesting of each local variable, as the pass has left it."""

    def add(self, call: Call, result: Any) -> None:
        for item, x in enumerate(flattened(result)[1]):
            need(x is None or isinstance(x, Tensor))
            if x is not None and all(x is not given for given in call.leaves):
                self._slots[id(x)] = slot = len(self.calls), item
                self.tensors[slot] = x
        self.calls.append(call)

    def slot_of(self, x: Any) -> Slot | None:
        return self._slots.get(id(x))

    def end(self, frame: FrameType) -> None:
        for name, value in frame.f_locals.items():
            self.variables[name] = private.tree_flatten(value)
            if not isinstance(value, Tensor | type | Turn) and isinstance(getattr(value, "__dict__", None), dict):
                self.variables[f"{name}."] = private.tree_flatten(dict(vars(value)))


def first_values(first: Pass, second: Pass) -> dict[Slot, Tensor]:
    """For each tensor that one pass hands to the next: what the first pass had in its place."""
    need(len(first.calls) == len(second.calls))
    found: dict[Slot, Tensor] = {}
    for earlier, later in zip(first.calls, second.calls, strict=True):
        need((earlier.func, earlier.nesting) == (later.func, later.nesting))
        for a, b in zip(earlier.leaves, later.leaves, strict=True):
            if slot := first.slot_of(b):
                need(isinstance(a, Tensor) and not first.slot_of(a) and found.setdefault(slot, a) is a)
            else:
                need(_is_next(first, second, a, b))
    return found


def _is_next(first: Pass, second: Pass, a: Any, b: Any) -> bool:
    if isinstance(a, Turn) or isinstance(b, Turn):
        return type(a) is type(b) and a is not b
    return first.slot_of(a) == second.slot_of(b) and (second.slot_of(b) is not None or _is_same(a, b))


def _harmless_uses(node: ast.AST) -> list[ast.expr]:
    """The names here that are given an empty list, are appended to, or are joined."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return [x for x, value in zip(targets, values, strict=False) if ast.unparse(value) == "[]"]
        case ast.Assign([name], ast.List([])) | ast.AnnAssign(name, value=ast.List([])):
            return [name]
        case ast.Call(ast.Attribute(name, "append")) | ast.Call(ast.Attribute(attr="stack" | "cat"), [name, *_]):
            return [name]
    return []


def _is_only_joined(name: str, frame: FrameType) -> bool:
    """The list will hold two items for all. So nothing may read it but `stack` and `cat`."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(frame.f_code)))))
    uses = {x for x in nodes if isinstance(x, ast.Name) and x.id == name}
    is_made_here = any(isinstance(x.ctx, ast.Store) for x in uses)
    return is_made_here and uses <= {x for node in nodes for x in _harmless_uses(node)}


def collected(first: Pass, second: Pass, frame: FrameType) -> list[Slot]:
    """The tensors that each pass appends to a list. Every other variable must be as it was a pass earlier."""
    need(first.variables.keys() == second.variables.keys())
    found = []
    for name, (leaves, nesting) in second.variables.items():
        earlier, earlier_nesting = first.variables[name]
        if name.endswith("."):
            need(nesting == earlier_nesting and all(map(_is_same, earlier, leaves)))
        elif nesting == earlier_nesting:
            need(all(_is_next(first, second, a, b) for a, b in zip(earlier, leaves, strict=True)))
        else:
            need(len(earlier) == 1 and len(leaves) == 2 and leaves[0] is earlier[0] and _is_only_joined(name, frame))
            need((slot := first.slot_of(leaves[0])) and slot == second.slot_of(leaves[1]))
            found += [slot] if slot else []
    return found
