"""Conditions on sizes, which tracing gives as SymPy expressions: as Python text, and as ONNX nodes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx_ir as ir
import sympy

from faithful_ops.onnx.graph import DOUBLE, INT64, const, emit, op


@dataclass(frozen=True)
class _Operation:
    text: str
    """An infix operator if it has spaces around it, and otherwise the name of a function."""
    steps: str | Callable[..., ir.Value]
    """The ONNX ops to apply in turn, or a function of the operands."""
    in_floats: bool = False
    """Its operands are floats even if they are whole."""


def _floor_division(a: ir.Value, b: ir.Value) -> ir.Value:
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _log2(x: ir.Value) -> ir.Value:
    """Exact at powers of two, where a ceiling or a floor of it turns."""
    two = const(2.0, DOUBLE)
    rough = op.Div(op.Log(x), op.Log(two))
    whole = op.Round(rough)
    return op.Where(op.Equal(op.Pow(two, whole), x), whole, rough)


# By the names of SymPy's classes, and of torch's additions to them.
_OPERATIONS = {
    "Equality": _Operation(" == ", "Equal"),
    "Unequality": _Operation(" != ", "Equal Not"),
    "StrictLessThan": _Operation(" < ", "Less"),
    "LessThan": _Operation(" <= ", "LessOrEqual"),
    "StrictGreaterThan": _Operation(" > ", "Greater"),
    "GreaterThan": _Operation(" >= ", "GreaterOrEqual"),
    "And": _Operation(" and ", "And"),
    "Or": _Operation(" or ", "Or"),
    "Not": _Operation("not", "Not"),
    "Add": _Operation(" + ", "Add"),
    "Mul": _Operation(" * ", "Mul"),
    **dict.fromkeys(("Pow", "PowByNatural"), _Operation(" ** ", "Pow")),
    "FloatPow": _Operation(" ** ", "Pow", in_floats=True),
    **dict.fromkeys(("Mod", "PythonMod"), _Operation(" % ", "Mod")),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _Operation(" // ", _floor_division)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _Operation(" / ", "Div", in_floats=True)),
    "Max": _Operation("max", "Max"),
    "Min": _Operation("min", "Min"),
    "Abs": _Operation("abs", "Abs"),
    "ToFloat": _Operation("float", "Identity", in_floats=True),
    "TruncToInt": _Operation("int", lambda x: op.Cast(x, to=INT64)),
    **dict.fromkeys(("FloorToInt", "floor"), _Operation("floor", "Floor", in_floats=True)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _Operation("ceil", "Ceil", in_floats=True)),
    "RoundToInt": _Operation("round", "Round", in_floats=True),
    "OpaqueUnaryFn_sqrt": _Operation("sqrt", "Sqrt", in_floats=True),
    "OpaqueUnaryFn_log2": _Operation("log2", _log2, in_floats=True),
}


def is_computable(formula: sympy.Basic) -> bool:
    return all(part.is_Atom or type(part).__name__ in _OPERATIONS for part in sympy.preorder_traversal(formula))


def text_of(formula: sympy.Basic, names: Mapping[sympy.Symbol, str], around: str = "") -> str:
    """`around` is the operator whose operand this is."""
    if formula.is_Atom:
        return names.get(formula) or str(int(formula) if formula.is_Integer else float(formula))
    spelling = _OPERATIONS[type(formula).__name__].text
    if not spelling.startswith(" "):
        return f"{spelling}({', '.join(text_of(part, names) for part in formula.args)})"
    if formula.is_Mul and formula.args[0] == -1:
        return f"-{text_of(-formula, names, spelling)}"
    parts = formula.as_ordered_terms() if formula.is_Add else formula.args
    text = spelling.join(text_of(part, names, spelling) for part in parts).replace("+ -", "- ")
    is_logic = isinstance(formula, sympy.And | sympy.Or)
    binds_tighter = around.strip() in ("and", "or", "==", "!=", "<", "<=", ">", ">=") and not is_logic
    return text if not around or binds_tighter else f"({text})"


def value_of(formula: sympy.Basic, sizes: Callable[[sympy.Symbol], ir.Value]) -> ir.Value:
    """A scalar: BOOL for a condition, INT64 for a whole number, and DOUBLE for any other, as in Python."""
    if formula.is_Symbol:
        return sizes(formula)
    if formula.is_Atom:
        return const(int(formula)) if formula.is_Integer else const(float(formula), DOUBLE)
    operation = _OPERATIONS[type(formula).__name__]
    operands = [value_of(part, sizes) for part in formula.args]
    in_floats = operation.in_floats or any(isinstance(x, sympy.Expr) and not x.is_integer for x in formula.args)
    if in_floats:
        operands = [op.Cast(x, to=DOUBLE) for x in operands]
    if isinstance(operation.steps, str):
        first, *others = operation.steps.split()
        result = functools.reduce(functools.partial(emit, first), operands) if operands[1:] else emit(first, *operands)
        result = functools.reduce(lambda x, step: emit(step, x), others, result)
    else:
        result = operation.steps(*operands)
    return op.Cast(result, to=INT64) if in_floats and getattr(formula, "is_integer", False) else result
