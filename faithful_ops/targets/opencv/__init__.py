"""OpenCV's `dnn` module."""

import onnx_ir as ir

from faithful_ops.onnx.target import Target
from faithful_ops.targets import onnxruntime
from faithful_ops.targets.opencv import loops, wrong_ops
from faithful_ops.targets.workaround import workarounds_in

TARGET = Target(
    name="opencv",
    # It has float64, but takes some ops through float32 and broadcasts others wrongly. Its bfloat16 ties go astray.
    missing_types={ir.DataType.DOUBLE, ir.DataType.BFLOAT16},
    missing={
        **onnxruntime.TARGET.missing,
        # They give a wrong answer for some short tensors.
        **dict.fromkeys(("IsInf", "IsNaN"), (ir.DataType.FLOAT,)),
        # They give a wrong answer for an infinity or a NaN.
        **dict.fromkeys(("Mish", "Softplus"), (ir.DataType.FLOAT,)),
    },
)
WORKAROUNDS = workarounds_in(loops, wrong_ops)
