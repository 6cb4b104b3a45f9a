"""The dynamic axes of a program's inputs, and other sizes for them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch.export.graph_signature import ConstantArgument, InputKind

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.assumptions import own_formula, with_zero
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
        mode = private.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
        self.shape_env: Any = mode and mode.shape_env
        pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        count = 0
        for position, (node, spec) in enumerate(pair for pair in pairs if pair[1].kind == InputKind.USER_INPUT):
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(size, torch.SymInt) and (symbol := with_zero(own_formula(size))).free_symbols:
                    if symbol in self.in_file or not symbol.is_Symbol:  # As in a program that was stored.
                        symbol = with_zero(sympy.Symbol(f"s_{position}_{axis}"))
                    self.in_file[symbol], self.in_graph[symbol] = Axis(count, axis), node
                    self.in_call[symbol] = [(position, axis)]
                    self.example[symbol], self.traced_as[symbol] = size.node.hint, with_zero(size.node.expr)
            count += not isinstance(spec.arg, ConstantArgument)

    def with_equated(self, fixed: Mapping[sympy.Basic, sympy.Basic]) -> dict[sympy.Basic, sympy.Basic]:
        """These sizes, and those of the axes that tracing has equated with theirs, such as a cache's lengths."""
        roots = {to: n for symbol, n in fixed.items() if (to := self.traced_as.get(symbol, symbol)).is_Symbol}
        known = {**fixed, **roots}
        return known | {symbol: known[to] for symbol, to in self.traced_as.items() if to in known}

    def moved(self, changes: Point, start: Point | None = None) -> Point:
        """The sizes of `start` or the example with these changed, and with them those that tracing tied to them."""
        start = dict(start or self.example)
        roots = {self.traced_as[symbol]: n for symbol, n in changes.items() if self.traced_as[symbol].is_Symbol}
        tied = {x: value_at(to, start | roots) for x, to in self.traced_as.items() if to.has(*roots)}
        return start | {symbol: int(n) for symbol, n in tied.items() if n is not None} | dict(changes)
