"""ONNX Runtime's WebGPU provider."""

from dataclasses import replace

import onnx_ir as ir

from faithful_ops.targets.cpu import CPU
from faithful_ops.targets.record import Fault

WEBGPU = replace(
    CPU,
    name="webgpu",
    missing_types={ir.DataType.DOUBLE},
    faults={*CPU.faults, Fault.GATHER_NEVER_FAILS, Fault.READING_BACK_WAITS} - {Fault.FLOAT32_DFT_IS_INEXACT},
)
