"""ONNX Runtime's CUDA provider, with its default settings. Its faults are read from its source."""

from collections import defaultdict
from typing import TypeAlias

import onnx_ir as ir

from faithful_ops.onnx.target import Target
from faithful_ops.targets import onnxruntime
from faithful_ops.targets.cuda import kernel_table, many_axes, wrong_ops
from faithful_ops.targets.workaround import workarounds_in

Constraints: TypeAlias = dict[str, list[str]]


def _read_kernels() -> dict[str, list[tuple[int, int, Constraints]]]:
    table = defaultdict(list)
    for op, versions, *rest in map(str.split, kernel_table.TABLE.splitlines()):
        first, last = map(int, versions.split("-"))
        pairs = (constraint.split("=") for constraint in rest)
        table[op].append((first, last, {name: types.split(",") for name, types in pairs if types != "*"}))
    return dict(table)


KERNELS = _read_kernels()
"""For each op, its kernels: the first and last version, and the types of each type parameter that is limited."""

# By the provider's source, their half kernels are exact, or work in float32 inside. These are left out:
# - Elu, HardSwish, CumSum and others round at each step.
# - ReduceSum over a leading axis adds its blocks' shares to the half result.
# - ReduceMean rounds the sum and the count, and InstanceNormalization the mean and the variance. They overflow.
# - LogSoftmax can round its logarithm away, as `subtract_the_peak` says.
# Gemm and Softmax hold only for some calls, which `native_halves.py` tells apart. Two round twice, as eager's
# may: a convolution before it adds its bias, and a bfloat16 Gelu before its last product.
_ROUND_ONCE = (
    "Abs", "Add", "ArgMax", "ArgMin", "Attention", "AveragePool", "BatchNormalization", "Ceil", "Clip", "Concat",
    "Conv", "ConvTranspose", "Cos", "Div", "Equal", "Erf", "Exp", "Expand", "Flatten", "Floor", "Gather",
    "GatherElements", "GatherND", "Gelu", "Gemm", "Greater", "GreaterOrEqual", "Identity", "IsNaN",
    "LayerNormalization", "Less", "LessOrEqual", "Log", "MatMul", "Max", "MaxPool", "Min", "Mul", "Neg", "Pad", "Pow",
    "Reciprocal", "ReduceMax", "ReduceMin", "Relu", "Reshape", "RMSNormalization", "Round", "Sigmoid", "Sin", "Slice",
    "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
)  # fmt: skip


def _half_ops() -> dict[tuple[str, ir.DataType], int]:
    found: dict[tuple[str, ir.DataType], int] = {}
    for op in _ROUND_ONCE:
        for dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            for first, _, types in KERNELS[op]:
                if dtype.short_name() in types.get("T", types.get("T1", [dtype.short_name()])):
                    found.setdefault((op, dtype), first)
    # The bfloat16 kernel still rounded at each step in version 1.28.
    del found["Sigmoid", ir.DataType.BFLOAT16]
    return found


TARGET = Target(
    name="cuda",
    missing={
        **onnxruntime.TARGET.missing,
        **dict.fromkeys(("Expand", "Gemm", "MatMul"), ()),
        **dict.fromkeys(("Conv", "ConvTranspose"), (ir.DataType.DOUBLE, ir.DataType.BFLOAT16)),
        "Det": tuple(ir.DataType),
    },
    half_ops=_half_ops(),
    eager_on_gpu=True,
)
WORKAROUNDS = workarounds_in(many_axes, wrong_ops)
