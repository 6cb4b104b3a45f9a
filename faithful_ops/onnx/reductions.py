"""Reading a reduction's axes, and a running sum that needs no float64."""

import math
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.editing import constant_of
from faithful_ops.onnx.terms import Term

REDUCTIONS = (
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "ReduceSumSquare",
)  # fmt: skip


def integers_at(node: ir.Node, index: int) -> list[int] | None:
    """A constant input's items. An input that is left out has none."""
    if len(node.inputs) <= index or node.inputs[index] is None:
        return []
    return None if (array := constant_of(node.inputs[index], most=64)) is None else array.ravel().tolist()


def reduced_axes(node: ir.Node) -> list[int] | None:
    """Empty for all of them, and None if they are not known, or there are none."""
    if "axis" in node.attributes or node.op_type.startswith("Arg"):
        return [node.attributes.get_int("axis", 0)]
    axes = integers_at(node, 1) if "axes" not in node.attributes else list(node.attributes["axes"].as_ints())
    return None if not axes and node.attributes.get_int("noop_with_empty_axes") else axes


def running_sum(x: Term, axis: Term, **attributes: Any) -> Term:
    """A CumSum that does not drift. The terms' high parts lie on a grid so coarse that their sums are exact."""
    shift = abs(x).apply("ReduceSum", axis.to(ir.DataType.INT64).along("Reshape", [1])) * 4
    shift = x.like(0).unless(abs(shift) < math.inf, shift)
    high = x + shift - shift
    low = x.like(0).unless(abs(x) < math.inf, x - high)
    return high.apply("CumSum", axis, **attributes) + low.apply("CumSum", axis, **attributes)
