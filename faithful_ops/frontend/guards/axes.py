"""The dynamic axes of a program's inputs, and other sizes for them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch.export.graph_signature import ConstantArgument, InputKind

from faithful_ops.frontend.guards.assumptions import own_formula, with_zero
from faithful_ops.frontend.guards.trials import Sizes
from faithful_ops.onnx.guards import Axis

Point: TypeAlias = Mapping[sympy.Symbol, int]
"""A size for each dynamic axis."""


def value_at(formula: sympy.Basic, point: Point) -> Any:
    """None if it has none, as `8 // n` at 0, or if it depends on data."""
    try:
        return formula.xreplace({symbol: sympy.Integer(point[symbol]) for symbol in formula.free_symbols})
    except (ArithmeticError, AssertionError, KeyError, TypeError, ValueError):
        return None


def holds(formula: sympy.Basic, point: Point) -> bool:
    return value_at(formula, point) is sympy.true


class FreeAxes:
    """Each axis has a symbol of its own here, even if tracing has since equated it with another."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.in_file: dict[sympy.Symbol, Axis] = {}
        self.in_graph: dict[sympy.Symbol, torch.fx.Node] = {}
        self.in_call: dict[sympy.Symbol, list[tuple[int, int | None]]] = {}
        self.example: dict[sympy.Symbol, int] = {}
        self.traced_as: dict[sympy.Symbol, sympy.Basic] = {}
        """What the graph has in place of each: itself, a number, or a formula of the others."""
        self.shape_env: Any = None
        pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        count = 0
        for position, (node, spec) in enumerate(pair for pair in pairs if pair[1].kind == InputKind.USER_INPUT):
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(size, torch.SymInt) and (symbol := with_zero(own_formula(size))).is_Symbol:
                    self.in_file.setdefault(symbol, Axis(count, axis))
                    self.in_graph.setdefault(symbol, node)
                    self.in_call.setdefault(symbol, []).append((position, axis))
                    self.example[symbol], self.traced_as[symbol] = size.node.hint, with_zero(size.node.expr)
                    self.shape_env = size.node.shape_env
            count += not isinstance(spec.arg, ConstantArgument)

    def moved(self, changes: Point) -> Point:
        """The example's sizes with these changed, and with them those that tracing has tied to them."""
        roots = {self.traced_as[symbol]: n for symbol, n in changes.items() if self.traced_as[symbol].is_Symbol}
        tied = {x: value_at(to, self.example | roots) for x, to in self.traced_as.items() if to.has(*roots)}
        return self.example | {symbol: int(n) for symbol, n in tied.items() if n is not None} | dict(changes)

    def sizes(self, point: Point) -> Sizes:
        changed = (symbol for symbol, size in point.items() if size != self.example[symbol])
        return {place: point[symbol] for symbol in changed for place in self.in_call[symbol]}
