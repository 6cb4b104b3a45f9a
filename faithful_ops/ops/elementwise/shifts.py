"""Bit shifts of uint8 tensors, and right shifts of negative numbers."""

import onnx_ir as ir

from faithful_ops.onnx.context import context, target_suffers
from faithful_ops.onnx.graph import INT32, as_value, const, op
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term, as_term
from faithful_ops.ops.entries import shorthand
from faithful_ops.registry import Call, kernel


def _on_bytes(call: Call) -> bool:
    return all(x.dtype == ir.DataType.UINT8 for x in (call.self, call.other) if isinstance(x, ir.Value))


def _needs_own_sign(call: Call) -> bool:
    """The stock translation fills in the sign with an unsigned mask of all the type's bits."""
    return isinstance(call.self, ir.Value) and target_suffers(Fault.INT64_HAS_32_BITS) and context().stock is not None


def _shift_bytes(x: ir.Value | int, count: ir.Value | int, direction: str) -> ir.Value:
    byte = ir.DataType.UINT8
    bits, steps = as_value(x, byte), as_value(count, byte)
    shifted = op.BitShift(bits, steps, direction=direction)
    if isinstance(count, int) and count < 8:
        return shifted
    # ONNX does not say what a shift by all the bits gives.
    return op.Where(op.Less(op.Cast(steps, to=INT32), const(8, INT32)), shifted, const(0, byte))


_shift = shorthand(kernel, family="arguments", fixes="a uint8 result comes back as int8", bound="exact")


@_shift(
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor __lshift__.Scalar",
    when=_on_bytes,
)
def aten_bitwise_left_shift(self: ir.Value | int, other: ir.Value | int) -> ir.Value:
    """bitwise_left_shift.Tensor(Tensor self, Tensor other) -> Tensor"""
    return _shift_bytes(self, other, "LEFT")


@_shift(
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor __rshift__.Scalar",
    when=lambda call: _on_bytes(call) or _needs_own_sign(call),
)
def aten_bitwise_right_shift(self: ir.Value | int, other: ir.Value | int) -> ir.Value:
    """bitwise_right_shift.Tensor(Tensor self, Tensor other) -> Tensor"""
    stock = context().stock
    if _on_bytes(Call(self=self, other=other)) or stock is None or not isinstance(self, ir.Value):
        return _shift_bytes(self, other, "RIGHT")
    # A negative number is the complement of one that is not.
    x = Term(self)
    signs = -(x < 0).to(x.dtype)
    count = as_term(other, x.dtype).apply("Min", 31).value if isinstance(other, ir.Value) else min(other, 31)
    return op.BitwiseXor(stock(x.apply("BitwiseXor", signs).value, count), signs.value)
