"""ONNX Runtime's WebGPU provider. What it lacks runs on the CPU provider, so that one's faults count too."""

import onnx_ir as ir

from faithful_ops.onnx.target import Fault, Target
from faithful_ops.targets.cpu import CPU, ON_WEBGPU, SHARED_FAULTS

_FLOAT, _INT32, _BOOL = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.BOOL

WEBGPU = Target(
    name="webgpu",
    missing_types={ir.DataType.DOUBLE, ir.DataType.BFLOAT16},
    runs_missing_types_elsewhere=True,
    missing={
        **CPU.missing,
        # A shader's own versions of these may be wrong from the fifth digit on.
        **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh"), (_FLOAT,)),
        # It has no kernels for the rest.
        **dict.fromkeys(("IsInf", "IsNaN", "LogSoftmax", "Round", "Sum"), (_FLOAT,)),
        **dict.fromkeys(("Abs", "Neg"), (_INT32,)),
        **dict.fromkeys(("Concat", "Equal", "Or", "Squeeze", "Tile", "Transpose", "Trilu", "Xor"), (_BOOL,)),
        "Where": (_BOOL,),  # It has one, which fails when it runs.
        "Mod": (*CPU.missing["Mod"], _FLOAT),
        **dict.fromkeys(("Det", "Scan"), tuple(ir.DataType)),
        "Sign": (_FLOAT, _INT32),
        "Slice": (_BOOL, _INT32),
        "TopK": (*CPU.missing["TopK"], _INT32, ir.DataType.INT64),
    },
    faults={
        *SHARED_FAULTS,
        *ON_WEBGPU,
        Fault.FLUSHES_SUBNORMALS,
        Fault.READING_BACK_WAITS,
        Fault.RESIZE_CANNOT_ANTIALIAS,
        Fault.SOFTMAX_OF_NOTHING_IS_ZERO,
    }
    - {Fault.FLOAT32_DFT_IS_INEXACT},
)
