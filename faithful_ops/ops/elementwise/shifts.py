"""Bit shifts of uint8 tensors."""

import onnx_ir as ir

from faithful_ops.catalogue import Call, kernel
from faithful_ops.ops.building.graph import const, op


def _on_bytes(call: Call) -> bool:
    return all(x.dtype == ir.DataType.UINT8 for x in (call.self, call.other) if isinstance(x, ir.Value))


def _shift_bytes(x: ir.Value | int, count: ir.Value | int, direction: str) -> ir.Value:
    byte = ir.DataType.UINT8
    return op.BitShift(*(y if isinstance(y, ir.Value) else const(y, byte) for y in (x, count)), direction=direction)


_SIGNED = "a uint8 result comes back as int8"


_OVERLOADS = ("Tensor", "Tensor_Scalar", "Scalar_Tensor")


@kernel(
    *(f"aten::bitwise_left_shift.{name}" for name in _OVERLOADS),
    "aten::__lshift__.Scalar",
    family="arguments",
    fixes=_SIGNED,
    bound="exact",
    when=_on_bytes,
)
def aten_bitwise_left_shift(self: ir.Value | int, other: ir.Value | int) -> ir.Value:
    """bitwise_left_shift.Tensor(Tensor self, Tensor other) -> Tensor"""
    return _shift_bytes(self, other, "LEFT")


@kernel(
    *(f"aten::bitwise_right_shift.{name}" for name in _OVERLOADS),
    "aten::__rshift__.Scalar",
    family="arguments",
    fixes=_SIGNED,
    bound="exact",
    when=_on_bytes,
)
def aten_bitwise_right_shift(self: ir.Value | int, other: ir.Value | int) -> ir.Value:
    """bitwise_right_shift.Tensor(Tensor self, Tensor other) -> Tensor"""
    return _shift_bytes(self, other, "RIGHT")
