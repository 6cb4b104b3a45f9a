"""Attention for a query that may attend to nothing."""

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, called_op, constant_of

_ATTENTION = "aten.scaled_dot_product_attention.default"


@at_each("Where")
def mask_with_infinity(node: ir.Node) -> None:
    """torchlib masks with the lowest finite number, so a row that is all masked averages the values.

    Eager gives 0. So does the same graph with -inf, because it already clears the NaN that Softmax then gives.
    """
    lowest = constant_of(node.inputs[2], most=1) if called_op(node) == _ATTENTION else None
    if lowest is not None and lowest < 0 and np.isfinite(lowest) and _clears_nan(node):
        node.replace_input_with(2, Inserter(node).constant(np.array(-np.inf, lowest.dtype)))


def _clears_nan(mask: ir.Node) -> bool:
    nodes = [mask]
    for op_type in ("Add", "Softmax", "IsNaN"):
        nodes = [after for node in nodes for after in node.successors() if after.op_type == op_type]
    return bool(nodes)
