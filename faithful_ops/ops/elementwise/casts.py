"""Conversions from one element type to another."""

from typing import Any

import onnx_ir as ir
import torch

from faithful_ops.onnx.graph import DOUBLE, FLOAT, HALF_TYPES, TORCH_TYPES, cast, op
from faithful_ops.onnx.terms import Term
from faithful_ops.registry import kernel


def _eager_rounds_once(half: ir.DataType) -> bool:
    """torch 2.13 takes float64 through float32, and so rounds just past a tie down. torch 2.16 does not."""
    past_a_tie = 1 + torch.finfo(TORCH_TYPES[half]).eps / 2 + 2.0**-40
    return torch.tensor([past_a_tie], dtype=torch.float64, device="cpu").to(TORCH_TYPES[half]).item() > 1


def _nearest_half(x: Term, half: ir.DataType) -> Term:
    """Going through float32 errs only by landing on a tie, so the next float32 toward x is tried too."""
    near = x.to(FLOAT).to(DOUBLE)
    beside = near + (x - near).apply("Sign") * (abs(near) * (1.125 * 2.0**-24)).apply("Max", 2.0**-149)
    first, second = (y.to(FLOAT).to(half).to(FLOAT) for y in (x, beside))
    return first.unless(abs(x - second.to(DOUBLE)) < abs(x - first.to(DOUBLE)), second).to(half)


@kernel(
    "aten::_to_copy",
    "prims::convert_element_type",
    family="rounding",
    fixes="float64 goes to a half type in one rounding or two, as the runtime or the optimiser likes",
    bound="eager's bits",
    takes_half=True,
    when=lambda call: call.dtype in HALF_TYPES and call.self.dtype not in (call.dtype, FLOAT),
)
def aten__to_copy(self: ir.Value, dtype: int = -1, **placement: Any) -> ir.Value:
    """_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, ...) -> Tensor"""
    half = ir.DataType(dtype)
    if self.dtype == DOUBLE and _eager_rounds_once(half):
        return _nearest_half(Term(self), half).value
    return op.Cast(cast(self, FLOAT), to=half)
