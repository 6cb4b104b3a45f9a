"""ONNX Runtime's CPU provider, and the default file, which is tuned for it and right on every provider.

The file is made of ops that the CUDA provider has too. The exceptions are DFT and Det, whose stand-ins would be many
times slower on a CPU.
"""

import onnx_ir as ir

from faithful_ops.onnx.graph import HALF_TYPES
from faithful_ops.onnx.target import Target
from faithful_ops.targets.onnxruntime import false_norms, folded_factors, nested_ifs, tools, wrong_fusions, wrong_ops
from faithful_ops.targets.workaround import workarounds_in

_FLOAT64, _BFLOAT16 = (ir.DataType.DOUBLE,), (ir.DataType.BFLOAT16,)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_SHORT_INTEGERS = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)

TARGET = Target(
    name="cpu",
    missing={
        # The CPU provider has these in float32 only. Cos came to float64 in ONNX Runtime 1.29.
        **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cos", "Erf", "Resize"), _FLOAT64),
        **dict.fromkeys(("Atan", "AveragePool", "Tan"), _FLOAT64),
        # It refuses a file that computes in bfloat16, and has nearly all the ops that only move data.
        **dict.fromkeys(("Expand", "SplitToSequence"), _BFLOAT16),
        # Its ARM64 build adds up float16 products in float16, and so does the WebGPU provider.
        **dict.fromkeys(("Gemm", "MatMul"), HALF_TYPES),
        **dict.fromkeys(("Conv", "ConvTranspose"), _FLOAT64 + HALF_TYPES),
        "TopK": _SHORT_INTEGERS,
        # The CUDA provider lacks these.
        **dict.fromkeys(("Cosh", "Sinh"), _FLOATS),
        "Mod": _SHORT_INTEGERS,
    },
    branches_on_data=True,
    # A Gather is slow if it takes single items, a ReduceSum on integers, and a Resize if it is cubic.
    slow_ops={"Gather", "Mish", "ReduceSum", "Resize", "Softplus"},
)
WORKAROUNDS = workarounds_in(wrong_ops, wrong_fusions, false_norms, folded_factors, nested_ifs, tools)
