"""The guards of an `ExportedProgram` as `program.module()` checks them."""

import ast
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.assumptions import (
    Assumption,
    Kind,
    is_on_data,
    own_formula,
    recorded_by_torch,
    with_zero,
)
from faithful_ops.frontend.guards.axes import FreeAxes
from faithful_ops.onnx.guards import Reason
from faithful_ops.onnx.size_formulas import is_computable

_OPERATORS: Mapping[type[ast.AST], Any] = {
    **{ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt, ast.GtE: sympy.Ge},
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not, ast.USub: operator.neg, ast.Mod: sympy.Mod},
    ast.FloorDiv: lambda a, b: private.FloorDiv(a, b),
}


def _formula(code: ast.AST, sizes: Mapping[str, sympy.Basic]) -> sympy.Basic:
    """A KeyError stands for code that is no formula of these sizes. The code comes from a file, and is never run."""
    match code:
        case ast.Constant(int(number)):
            return sympy.Integer(number)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](_formula(left, sizes), _formula(right, sizes))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_formula(operand, sizes))
        case ast.BoolOp(op, parts):
            return _OPERATORS[type(op)](*(_formula(part, sizes) for part in parts))
        case ast.Call(ast.Name("max" | "min" as name), parts):
            return (sympy.Max if name == "max" else sympy.Min)(*(_formula(part, sizes) for part in parts))
    return sizes[ast.unparse(code)]


def _stored(program: ExportedProgram, axes: FreeAxes) -> Iterable[sympy.Basic]:
    """A program that was loaded from a file has its guards as Python text only."""
    if not (lines := private.guards_as_text(program)) or not program.example_inputs:
        return
    inputs = private.combine_args(program.module(), *program.example_inputs)
    names = [f"L{private.keystr(path)}" for path, _ in private.tree_flatten_with_path(dict(inputs))[0]]
    sizes = {}
    for symbol, places in axes.in_call.items():
        for k, axis in places:
            # The module has a name for each item of `*args`, and the strict tracer has none for any input.
            for name in (names[k], re.sub(r"_(\d+)'\]", r"'][\1]", names[k], count=1), f"L['flat_args'][{k}]"):
                sizes[name if axis is None else f"{name}.size()[{axis}]"] = symbol
    for code in (ast.parse(line, mode="eval").body for line in lines):
        try:
            yield _formula(code, sizes)
        except KeyError:
            yield from (sympy.Eq(x, axes.example[x]) for text, x in sizes.items() if text in ast.unparse(code))


def guards_of_program(program: ExportedProgram) -> list[Assumption]:
    axes = FreeAxes(program)
    if not axes.example:
        return []
    found = recorded_by_torch(axes.shape_env.guards)
    # `module()` checks torch's own assumptions too, from torch 2.9.
    found = [x for x in found if x.kind is Kind.BRANCH or torch.__version__ >= "2.9"]
    formulas = [] if found else list(_stored(program, axes))
    ranges = {with_zero(size): bounds for size, bounds in program.range_constraints.items()}
    roots = {to: symbol for symbol, to in axes.traced_as.items() if to.is_Symbol and to not in axes.example}
    for symbol, size in axes.traced_as.items():
        formulas.append(sympy.Eq(symbol, size.xreplace(roots)))
        if (bounds := ranges.get(size)) is not None:
            formulas += [symbol >= bounds.lower] * bool(bounds.lower > 2)
            formulas += [symbol <= bounds.upper] if bounds.upper < 2**62 else []
    return found + [Assumption(formula, Kind.BRANCH, None) for formula in formulas]


def as_guards(assumptions: Iterable[Assumption], axes: FreeAxes) -> dict[sympy.Basic, Reason]:
    guards: dict[sympy.Basic, Reason] = {}
    for assumption in assumptions:
        formula = with_zero(assumption.formula)
        symbols = sorted(formula.free_symbols, key=str)
        if symbols and set(symbols) <= axes.example.keys():
            for part in [formula] if is_computable(formula) else (sympy.Eq(x, axes.example[x]) for x in symbols):
                guards.setdefault(part, Reason(assumption.line))
    return guards


def _only_excludes_0_or_1(formula: sympy.Basic) -> bool:
    moved = formula.xreplace({size: size + 1 for size in formula.free_symbols})
    return not is_on_data(formula) and (moved.expand() if isinstance(moved, sympy.Rel) else moved) is sympy.true


def make_self_contained(program: ExportedProgram, conditions: Iterable[sympy.Basic]) -> None:
    """Let a program of ours check what one from torch would: the conditions of its path, but no size for 0 or 1."""
    if (sizes := FreeAxes(program).shape_env) is None:
        return
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        truth = getattr(node.args[0], "meta", {}).get("val")
        if (
            isinstance(truth, torch.SymBool)
            and own_formula(truth).free_symbols
            and _only_excludes_0_or_1(own_formula(truth))
        ):
            program.graph.erase_node(node)
    program.graph_module.recompile()
    deferred = sizes.deferred_runtime_asserts.get(None, [])
    deferred[:] = [check for check in deferred if not _only_excludes_0_or_1(check.expr)]
    own = {with_zero(symbol): symbol for symbol in sizes.var_to_range}
    private.add_guards(program, sizes, [x for c in conditions if (x := c.xreplace(own)).free_symbols])
