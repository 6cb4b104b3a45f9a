"""OpenVINO's CPU device."""

from dataclasses import replace

import onnx_ir as ir

from faithful_ops.targets.cpu import CPU
from faithful_ops.targets.record import Fault

OPENVINO = replace(
    CPU, name="openvino", missing_types={ir.DataType.DOUBLE}, faults={*CPU.faults} - {Fault.FLOAT32_DFT_IS_INEXACT}
)
