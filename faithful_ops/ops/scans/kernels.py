"""Running totals along an axis."""

import onnx_ir as ir
import torch

from faithful_ops.onnx.control_flow import replaced_if
from faithful_ops.onnx.graph import DOUBLE, FLOAT, const, dtype_of, op, rank_of
from faithful_ops.onnx.rare_cases import is_worth_a_branch
from faithful_ops.onnx.sizes import size
from faithful_ops.onnx.terms import Term, as_term, evaluate
from faithful_ops.ops.elementwise.exponentials import stable_logaddexp
from faithful_ops.ops.entries import math_kernel, missing_kernel
from faithful_ops.ops.scans.doubling import running_products, running_totals
from faithful_ops.registry import own_op


@math_kernel(
    "logcumsumexp",
    fixes="all prefixes are scaled by the largest item of the whole axis, so the early ones underflow to -inf",
    bound="log2(n) roundings in float64, at the size of the largest term; or in float32, 1 ULP",
)
def aten_logcumsumexp(self: ir.Value, dim: int) -> ir.Value:
    """logcumsumexp(Tensor self, int dim) -> Tensor"""
    if not rank_of(self):
        return self
    axis = dim % rank_of(self)

    def add(a: ir.Value, b: ir.Value) -> ir.Value:
        return stable_logaddexp(as_term(a, DOUBLE), as_term(b, DOUBLE)).value

    def scan(x: Term) -> Term:
        return as_term(running_totals("logcumsumexp", add, x.value, axis, size(self, axis), DOUBLE), DOUBLE)

    def carefully() -> ir.Value:
        return evaluate(scan, self, in_float64=True)

    if self.dtype != FLOAT or not is_worth_a_branch(self):
        return carefully()
    result = Term.of(self, DOUBLE).apply("Exp").along("CumSum", const(axis)).apply("Log").to(FLOAT)
    # Past 600 the sum nears the end of float64's range, and close to 0 its rounding would show.
    excess = (abs(result) - abs(result).apply("Clip", 1e-7, 600)).apply("ReduceL1", keepdims=0)
    return replaced_if("by_scan", (~excess.equals(0)).value, [result.value], lambda: [carefully()], FLOAT)[0]


def _running_in_torch(x: torch.Tensor, dim: int, op_type: str) -> torch.Tensor:
    if op_type == "Mul":
        return x.cumprod(dim, dtype=x.dtype)
    return (x.cummax(dim) if op_type == "Max" else x.cummin(dim)).values


@own_op("running(Tensor x, int dim, str op_type) -> Tensor", eager=_running_in_torch)
def _traced_running(x: torch.Tensor, dim: int, op_type: str) -> torch.Tensor:
    return x.new_empty(x.shape)


@missing_kernel("faithful_ops::running", fixes="ONNX scans only sums", bound="one rounding for each item")
def running(x: ir.Value, dim: int, op_type: str) -> ir.Value:
    """The total of each prefix under "Mul", "Max" or "Min"."""
    axis = dim % rank_of(x)
    if op_type == "Mul":
        return running_products("running_Mul", x, axis, size(x, axis), dtype_of(x))
    return running_totals(f"running_{op_type}", getattr(op, op_type), x, axis, size(x, axis), dtype_of(x))
