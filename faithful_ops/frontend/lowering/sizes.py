"""FX nodes for the symbolic sizes that a decomposition computes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node

from faithful_ops.onnx.context import RefusedError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class Sizes:
    """Each size is read from the first tensor that has it, so that no later one is computed for its shape alone."""

    def __init__(self, call: Callable[..., Node]) -> None:
        """`call(target, args, value)` adds a node to the graph."""
        self._call = call
        self._makers: dict[sympy.Basic, Callable[[], Any]] = {}

    def learn(self, value: Any, source: Callable[[], Node]) -> None:
        """Note that `source()` gives `value`: a symbolic number, or a tensor with the same leading sizes."""
        if isinstance(value, SYMBOLIC):
            self._add(value, source)
        elif isinstance(value, torch.Tensor):
            for axis, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    self._add(size, functools.partial(self._read, source, axis, size))

    def _read(self, source: Callable[[], Node], axis: int, size: torch.SymInt) -> Node:
        return self._call(torch.ops.aten.sym_size.int, (source(), axis), size)

    def _add(self, value: Any, make: Callable[[], Node]) -> None:
        expr = value.node.expr
        self._makers.setdefault(expr, functools.cache(make))
        # An input's size can be derived, as 2 * n + 1 is, from a symbol that no tensor has.
        offset, term = expr.as_coeff_Add() if isinstance(value, torch.SymInt) else (0, expr)
        factor, symbol = term.as_coeff_Mul() if isinstance(value, torch.SymInt) else (1, term)
        if symbol.is_Symbol and symbol not in self._makers:
            self._makers[symbol] = lambda: self._apply(
                operator.floordiv, self._apply(operator.sub, self._makers[expr](), int(offset)), int(factor)
            )

    def _apply(self, function: Callable[..., Any], *args: Any) -> Node:
        return self._call(function, args, function(*(x.meta["val"] if isinstance(x, Node) else x for x in args)))

    def argument(self, expr: sympy.Basic) -> Node | int | float:
        if expr.is_number:
            return int(expr) if expr.is_integer else float(expr)
        if expr in self._makers:
            return self._makers[expr]()
        name, terms = type(expr).__name__, expr.args
        if name in ("Pow", "PowByNatural") and terms[1].is_Integer and terms[1] > 0:
            name, terms = "Mul", (terms[0],) * int(terms[1])
        if name not in _OPERATORS:
            raise RefusedError(f"the size {expr} cannot be computed from the graph's tensors", "give it a fixed value")
        node = functools.reduce(functools.partial(self._apply, _OPERATORS[name]), map(self.argument, terms))
        self._makers[expr] = lambda: node
        return node
