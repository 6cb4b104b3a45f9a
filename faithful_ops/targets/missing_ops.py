"""Formulas for the ops and the half types that a target lacks."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.context import context, target_suffers
from faithful_ops.onnx.editing import Inserter, all_nodes, constant_of
from faithful_ops.onnx.graph import BOOL, FLOAT, HALF_TYPES, INT32, INT64
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.onnx.type_inference import infer_types
from faithful_ops.targets.replacing import FROM_FORMULAS, as_it_stands, formula


def exact_rest(a: Term, quotient: Term, b: Term) -> Term:
    """a - quotient * b without rounding, for a quotient near a / b. Each product is of two 12-bit parts."""
    high_q, high_b = quotient.leading(12), b.leading(12)
    low_q, low_b = quotient - high_q, b - high_b
    return a - high_q * high_b - high_q * low_b - low_q * high_b - low_q * low_b


def float_remainder(a: Term, b: Term, **_: Any) -> Term:
    """C's fmod. Each round takes 21 bits off the quotient, so one past 2^63 gives NaN."""
    # The split overflows near the largest float, so large operands are scaled down. That is exact.
    large = (abs(a) > 2.0**100) & (abs(b) > 2.0**-60)
    scale = a.like(1).unless(large, 2.0**-32)
    rest, unit = abs(a) * scale, abs(b) * scale
    for _round in range(3):
        rest = exact_rest(rest, (rest / unit + 0.5).apply("Floor"), unit)
    rest = rest.unless(rest < 0, rest + unit)
    size = a.like(math.nan).unless((rest < unit) & ~(rest < 0), rest * a.like(1).unless(large, 2.0**32))
    small = abs(a) < abs(b)
    return abs(size).unless(small, abs(a)) * sign(a)


def nearest_whole(x: Term) -> Term:
    """Adding 2^23 rounds to even. The other operand is not a constant, so no optimiser cancels the two steps."""
    size = abs(x)
    shift = x.like(0).unless(size < 2.0**23, 2.0**23)
    return (size + shift - shift) * sign(x)


def sign(x: Term) -> Term:
    return x.unless(x > 0, 1).unless(x < 0, -1)


def is_infinite(x: Term, detect_negative: int = 1, detect_positive: int = 1) -> Term:
    if detect_negative and detect_positive:
        return abs(x).equals(math.inf)
    return x.equals(-math.inf if detect_negative else math.inf if detect_positive else math.nan)


def total(first: Term, *others: Term) -> Term:
    """A Sum is there because an Add of a tiny constant would be deleted. A Sub from that constant is not."""
    for other in others:
        first = other - first.apply("Neg")
    return first


def log_softmax(x: Term, axis: int = -1) -> Term | None:
    if x.add.anchor.graph.opset_imports.get("", 18) < 18:
        return None
    shifted = x - x.along("ReduceMax", [axis])
    return shifted - shifted.apply("Exp").along("ReduceSum", [axis]).apply("Log")


def slice_by_gather(x: Term, *bounds: Term) -> Term | None:
    """The positions are sliced in place of the items. They depend on sizes only."""
    axes = constant_of(bounds[2].value, most=64) if len(bounds) > 2 else None
    for index, axis in enumerate(() if axes is None else axes.tolist()):
        start, end, _, *step = (bound.along("Gather", [index]) for bound in bounds)
        length = x.along("Shape").along("Gather", axis)
        places = length.like(0).apply("Range", length, 1).apply("Slice", start, end, start * 0, *step)
        x = x.apply("Gather", places, axis=axis)
    return None if axes is None else x


def through_integers(*inputs: Term, **attributes: Any) -> Term | None:
    """For an op on booleans."""
    if len(inputs[0].add.anchor.outputs) > 1:
        return None
    numbers = (x.to(INT32) if x.dtype == BOOL else x for x in inputs)
    return as_it_stands(*numbers, **attributes).to(BOOL)


def _replace(model: ir.Model, ops: str, types: Collection[ir.DataType], compute: Callable[..., Term | None]) -> None:
    for op in ops.split():
        if missing := [dtype for dtype in types if dtype in context().target.missing.get(op, ())]:
            formula(op, *missing)(compute)(model)


replace_missing_remainders = functools.partial(_replace, ops="Mod", types=[FLOAT], compute=float_remainder)
# A formula may use the ops of those below it.
_FORMULAS = (
    ("LogSoftmax", [FLOAT], log_softmax),
    ("Round", [FLOAT], nearest_whole),
    ("Sum", [FLOAT], total),
    ("Sign", [FLOAT, INT32, INT64], sign),
    ("IsInf", [FLOAT], is_infinite),
    ("IsNaN", [FLOAT], lambda x: ~x.equals(x)),
    ("Abs", [INT32, INT64], lambda x: x.apply("Max", x * -1)),
    ("Neg", [INT32, INT64], lambda x: x * -1),
    ("Where", [BOOL], lambda test, a, b: (test & a).apply("Or", ~test & b) if a.dtype == BOOL else None),
    ("Xor", [BOOL], lambda a, b: a.apply("Or", b) & ~(a & b)),
    ("Or", [BOOL], lambda a, b: ~(~a & ~b)),
    ("Slice", [BOOL, INT32, INT64], slice_by_gather),
    ("Concat Equal Squeeze Tile Transpose Trilu", [BOOL], through_integers),
)


def replace_missing_ops(model: ir.Model) -> None:
    for row in _FORMULAS:
        _replace(model, *row)


def round_to_half(x: Term, half: ir.DataType) -> Term:
    """The float32 that a Cast to `half` and back would give."""
    if half == ir.DataType.FLOAT16:
        size = abs(x)
        normal = (x * math.inf).unless(size < 65520, x.leading(11))
        return ((x * 2.0**24).apply("Round") * 2.0**-24).unless(size > 2.0**-14, normal)
    # bfloat16 has float32's range, so the split must be scaled away from both ends.
    large = abs(x) > 1
    scaled = x * x.like(2.0**32).unless(large, 2.0**-32)
    rounded = scaled.unless(x.is_regular(), scaled.leading(8))
    if not target_suffers(Fault.FLUSHES_SUBNORMALS):
        rounded = ((scaled * 2.0**101).apply("Round") * 2.0**-101).unless(abs(scaled) > 2.0**-94, rounded)
    return rounded * x.like(2.0**-32).unless(large, 2.0**32)


def round_by_arithmetic(model: ir.Model) -> None:
    """Round a float32 value before its Cast to a half type. What widens it again reads the rounded value."""
    drops = target_suffers(Fault.DROPS_HALF_ROUNDINGS)
    if not (halves := [half for half in HALF_TYPES if drops or not context().target.has_type(half)]):
        return
    infer_types(model)
    for node in all_nodes(model):
        x = node.inputs[0] if node.op_type in ("Cast", "CastLike") and FROM_FORMULAS not in node.meta else None
        if x is None or (half := node.outputs[0].dtype) not in halves or x.dtype in (half, None, BOOL):
            continue
        rounded = round_to_half(Term(x, Inserter(node)).to(FLOAT), half).value
        rounded.shape = x.shape
        node.replace_input_with(0, rounded)
        node.meta[FROM_FORMULAS] = set()
        for user in node.outputs[0].consumers():
            if user.op_type == "Cast" and user.outputs[0].dtype == FLOAT:
                user.op_type = "Identity"
                user.attributes.clear()
                user.replace_input_with(0, rounded)
