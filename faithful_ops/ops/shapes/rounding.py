"""Python's `round` of a number that follows a size."""

import onnx_ir as ir

from faithful_ops.onnx.graph import INT64, op
from faithful_ops.ops.elementwise.promotion import Operand, as_double
from faithful_ops.ops.entries import missing_kernel


@missing_kernel("builtins::round", bound="Python's own result", when=lambda call: call.ndigits is None, takes_half=True)
def python_round(number: Operand, ndigits: None = None) -> ir.Value:
    return op.Cast(op.Round(as_double(number)), to=INT64)
