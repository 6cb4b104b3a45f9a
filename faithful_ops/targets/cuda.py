"""ONNX Runtime's CUDA provider, with its default settings."""

from dataclasses import replace

from faithful_ops.targets.cpu import CPU
from faithful_ops.targets.record import Fault

CUDA = replace(
    CPU, name="cuda", faults={*CPU.faults, Fault.GATHER_NEVER_FAILS, Fault.PRODUCTS_IN_TF32, Fault.READING_BACK_WAITS}
)
