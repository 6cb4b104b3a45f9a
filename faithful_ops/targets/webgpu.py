"""ONNX Runtime's WebGPU provider. What it lacks runs on the CPU provider, so that one's faults count too."""

import onnx_ir as ir

from faithful_ops.targets.cpu import CPU, SHARED_FAULTS
from faithful_ops.targets.record import Fault, Target

_FLOAT, _FLOAT16, _INT32, _BOOL = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.BOOL

WEBGPU = Target(
    name="webgpu",
    missing_types={ir.DataType.DOUBLE, ir.DataType.BFLOAT16},
    missing={
        **CPU.missing,
        # These add up in float16.
        **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), (_FLOAT16,)),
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
        Fault.BACKWARD_SLICES_GO_WRONG,
        Fault.BOUNDS_DROP_NAN,
        Fault.EINSUM_CANNOT_BROADCAST,
        Fault.FLUSHES_SUBNORMALS,
        Fault.GATHER_NEVER_FAILS,
        Fault.LOG_NEAR_ONE_IS_INEXACT,
        Fault.LOG_SUM_EXP_OVERFLOWS,
        Fault.POW_THROUGH_LOGARITHMS,
        Fault.READING_BACK_WAITS,
        Fault.RESIZE_CANNOT_ANTIALIAS,
    }
    - {Fault.FLOAT32_DFT_IS_INEXACT},
)
