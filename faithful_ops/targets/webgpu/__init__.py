"""ONNX Runtime's WebGPU provider. What it lacks runs on the CPU provider. The versions are those of its plug-in."""

import onnx_ir as ir

from faithful_ops.onnx.graph import BOOL, FLOAT, INT32
from faithful_ops.onnx.target import Target
from faithful_ops.targets import onnxruntime
from faithful_ops.targets.webgpu import branches, wrong_ops
from faithful_ops.targets.workaround import workarounds_in

TARGET = Target(
    name="webgpu",
    missing_types={ir.DataType.DOUBLE, ir.DataType.BFLOAT16},
    runs_missing_types_elsewhere=True,
    missing={
        **onnxruntime.TARGET.missing,
        # A shader's own versions of these may be wrong from the fifth digit on.
        **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh"), (FLOAT,)),
        # It has no kernels for the rest.
        **dict.fromkeys(("IsInf", "IsNaN", "LogSoftmax", "Round", "Sum"), (FLOAT,)),
        **dict.fromkeys(("Abs", "Neg"), (INT32,)),
        **dict.fromkeys(("Concat", "Equal", "Or", "Squeeze", "Tile", "Transpose", "Trilu", "Xor"), (BOOL,)),
        "Where": (BOOL,),  # It has one, which fails when it runs.
        "Mod": (*onnxruntime.TARGET.missing["Mod"], FLOAT),
        **dict.fromkeys(("Det", "Scan"), tuple(ir.DataType)),
        "Sign": (FLOAT, INT32),
        "Slice": (BOOL, INT32),
        "TopK": (*onnxruntime.TARGET.missing["TopK"], INT32, ir.DataType.INT64),
    },
)
WORKAROUNDS = workarounds_in(wrong_ops, branches)
