"""Patterns that OpenVINO's optimiser would rewrite wrongly. It does not look through a LeakyRelu of slope 1."""

from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, constant_of
from faithful_ops.onnx.patterns import made_by, rank, sources
from faithful_ops.onnx.terms import Term
from faithful_ops.targets.replacing import as_it_stands, formula
from faithful_ops.targets.workaround import Step, reproducer, workaround

_SUMS = ("Add", "Sub")
_LINEAR = (*_SUMS, "Div", "Mul")
_MAY_VANISH = ("Cast", "Expand", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def _has_a_number(node: ir.Node | None) -> bool:
    return node is not None and node.op_type in _LINEAR and any(constant_of(x, 1) is not None for x in node.inputs)


def _follows_another_constant(node: ir.Node) -> bool:
    """A product and then a sum is the one order that stays as it is."""
    before = [x.op_type for x in node.predecessors() if _has_a_number(x)] if _has_a_number(node) else []
    return any(op in _SUMS or node.op_type in ("Div", "Mul") for op in before)


@workaround(">=2026.5", Step.FORMULAS)
@reproducer("(float[4] x) => (y) <float c = {1e9}> {a = Add(x, c) y = Sub(a, c)}")
@formula("Add Div Mul Sub", ir.DataType.FLOAT, when=_follows_another_constant)
def keep_constants_apart(*inputs: Term) -> Term:
    """It merges the constants of neighbouring ops, so `(x + 1) - 1` is x."""
    return as_it_stands(*(x.apply("LeakyRelu", alpha=1.0) if constant_of(x.value, 1) is None else x for x in inputs))


def _has_given_groups(node: ir.Node) -> bool:
    """Whether a grouped convolution's weights are computed, or are an input."""
    weights = node.inputs[1]
    return node.attributes.get_int("group", 1) > 1 and weights is not None and weights.const_value is None


@workaround(">=2026.5", Step.FORMULAS)
@reproducer("""(float[1, 2, 3, 3] x, float[2, 1, 1, 1] w) => (y, z) <float c = {3}>
    {v = Conv<group = 2>(x, w) y = Mul(v, c) z = Conv<group = 2>(y, w)}""")
@formula("Conv ConvTranspose", ir.DataType.FLOAT, when=_has_given_groups)
def keep_factors_from_filters(*inputs: Term, **attributes: Any) -> Term:
    """It moves a factor after a grouped convolution into its weights, which others read too."""
    return as_it_stands(*inputs, **attributes).apply("LeakyRelu", alpha=1.0)


@workaround(">=2026.5", Step.COMPILER)
@reproducer("(float[2] x = {1, -2}) => (y) {c = Concat<axis = 0>(x, x) a = Abs(c) y = Add(a, c)}")
@at_each("Abs")
def keep_abs_from_concats(node: ir.Node) -> None:
    """It moves an Abs into the Concat of vectors before it, whose other readers then lose the signs."""
    x = node.inputs[0]
    if x is None or rank(x) not in (None, 0, 1) or not made_by(x, "Concat", past=_MAY_VANISH):
        return
    if not any(len(value.uses()) > 1 or value.is_graph_output() for value in sources(x, _MAY_VANISH)):
        return
    add = Inserter(node)
    if x.dtype == ir.DataType.FLOAT:
        node.replace_input_with(0, add("LeakyRelu", x, alpha=1.0))
    elif x.dtype in (ir.DataType.INT32, ir.DataType.INT64):
        add.replace(add("Max", x, add("Neg", x)))
