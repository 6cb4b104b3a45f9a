"""ONNX Runtime's CUDA provider, with its default settings."""

from collections import defaultdict
from typing import TypeAlias

import onnx_ir as ir

from faithful_ops.targets import cuda_kernels
from faithful_ops.targets.cpu import CPU, SHARED_FAULTS
from faithful_ops.targets.record import Fault, Target

Constraints: TypeAlias = dict[str, list[str]]


def _read_kernels() -> dict[str, list[tuple[int, int, Constraints]]]:
    table = defaultdict(list)
    for op, versions, *rest in map(str.split, cuda_kernels.TABLE.splitlines()):
        first, last = map(int, versions.split("-"))
        pairs = (constraint.split("=") for constraint in rest)
        table[op].append((first, last, {name: types.split(",") for name, types in pairs if types != "*"}))
    return dict(table)


KERNELS = _read_kernels()
"""For each op, its kernels: the first and last version, and the types of each type parameter that is limited."""

# Their half kernels are exact, or work in float32 inside. Elu, HardSwish, CumSum and others round at each step.
# So does ReduceSum over a leading axis, whose blocks add their shares to the half result.
_ROUND_ONCE = (
    "Abs", "Add", "ArgMax", "ArgMin", "Attention", "AveragePool", "BatchNormalization", "Ceil", "Clip", "Concat",
    "Conv", "ConvTranspose", "Cos", "Div", "Equal", "Erf", "Exp", "Expand", "Flatten", "Floor", "Gather",
    "GatherElements", "GatherND", "Gelu", "Gemm", "GlobalAveragePool", "Greater", "GreaterOrEqual", "Identity",
    "InstanceNormalization", "IsNaN", "LayerNormalization", "Less", "LessOrEqual", "Log", "LogSoftmax", "MatMul",
    "Max", "MaxPool", "Min", "Mul", "Neg", "Pad", "Pow", "Reciprocal", "ReduceMax", "ReduceMean", "ReduceMin",
    "Relu", "Reshape", "RMSNormalization", "Round", "Sigmoid", "Sin", "Slice", "Softmax", "Split", "Sqrt", "Squeeze",
    "Sub", "Tanh", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
)  # fmt: skip


def _half_ops() -> dict[tuple[str, ir.DataType], int]:
    found: dict[tuple[str, ir.DataType], int] = {}
    for op in _ROUND_ONCE:
        for dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            for first, _, types in KERNELS[op]:
                if dtype.short_name() in types.get("T", types.get("T1", [dtype.short_name()])):
                    found.setdefault((op, dtype), first)
    # Only the float16 kernel was given a float32 inside.
    del found["Sigmoid", ir.DataType.BFLOAT16]
    return found


CUDA = Target(
    name="cuda",
    missing={**CPU.missing, **dict.fromkeys(("Expand", "Gemm", "MatMul"), ()), "Det": tuple(ir.DataType)},
    faults={*SHARED_FAULTS, Fault.GATHER_NEVER_FAILS, Fault.PRODUCTS_IN_TF32, Fault.READING_BACK_WAITS}
    - {Fault.CANCELS_HALF_CASTS},
    half_ops=_half_ops(),
    eager_on_gpu=True,
)
