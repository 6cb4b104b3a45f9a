"""OpenVINO's CPU device."""

import onnx_ir as ir

from faithful_ops.onnx.target import Target
from faithful_ops.targets import onnxruntime
from faithful_ops.targets.openvino import broadcast_operands, int64_checks, quantization, wrong_fusions, wrong_ops
from faithful_ops.targets.workaround import workarounds_in

TARGET = Target(
    name="openvino",
    missing_types={ir.DataType.DOUBLE},
    missing={
        **onnxruntime.TARGET.missing,
        # It is `a - trunc(a / b) * b`, with every rounding.
        "Mod": (*onnxruntime.TARGET.missing["Mod"], ir.DataType.FLOAT),
        # Without AVX-512 they overwrite their input, so the ops that are fused with them read the answer.
        **dict.fromkeys(("IsInf", "IsNaN"), (ir.DataType.FLOAT,)),
        **dict.fromkeys(("Det", "SequenceMap"), tuple(ir.DataType)),
        # Its body cannot read the values around it.
        "Scan": tuple(ir.DataType),
        # It holds an int64 in 32 bits.
        "TopK": (*onnxruntime.TARGET.missing["TopK"], ir.DataType.INT64),
    },
)
WORKAROUNDS = workarounds_in(int64_checks, broadcast_operands, wrong_fusions, wrong_ops, quantization)
