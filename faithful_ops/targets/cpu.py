"""The default file: right on every provider of ONNX Runtime, and tuned for its CPU provider.

It is made of ops that the CUDA provider has too. The exceptions are DFT and Det, whose stand-ins would be many times
slower on a CPU.
"""

import onnx_ir as ir

from faithful_ops.onnx.target import Fault, Target

_FLOAT64, _BFLOAT16 = (ir.DataType.DOUBLE,), (ir.DataType.BFLOAT16,)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_SHORT_INTEGERS = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_CHEAP_ON_CUDA = (
    Fault.EIGHT_AXES_AT_MOST,
    Fault.EMPTY_REDUCTIONS_THROW,
    Fault.TOP_K_IS_UNSTABLE,
    Fault.TOP_K_NEEDS_FINITE_ITEMS,
)
ON_CUDA = frozenset({
    *_CHEAP_ON_CUDA,
    Fault.FLOAT64_SOFTMAX_IS_FLOAT32,
    Fault.GATHER_NEVER_FAILS,
    Fault.INT64_EXTREMES_THROUGH_FLOAT64,
    Fault.LOG_SOFTMAX_ADDS_THE_PEAK,
    Fault.PRODUCTS_IN_TF32,
    Fault.SCATTER_OF_NAN_HANGS,
})  # fmt: skip
ON_WEBGPU = frozenset({
    Fault.BACKWARD_SLICES_GO_WRONG,
    Fault.BOUNDS_DROP_NAN,
    Fault.EINSUM_CANNOT_BROADCAST,
    Fault.GATHER_NEVER_FAILS,
    Fault.LOG_NEAR_ONE_IS_INEXACT,
    Fault.LOG_SUM_EXP_OVERFLOWS,
    Fault.POW_THROUGH_LOGARITHMS,
    Fault.VARIANCES_CANCEL,
})  # fmt: skip

SHARED_FAULTS = frozenset({
    Fault.CANCELS_HALF_CASTS,
    Fault.CEIL_POOL_COUNTS_OVERHANG,  # in ONNX Runtime 1.23
    Fault.CLIP_BOUNDS_ARE_FINITE,
    Fault.DROPS_DROPOUT,
    Fault.DROPS_NEAR_IDENTITIES,
    Fault.FLOAT32_DFT_IS_INEXACT,
    Fault.FUSES_FLOAT64_TRANSPOSE,  # in ONNX Runtime 1.23
    Fault.FUSES_RECIPROCAL,
    Fault.INLINING_TWICE_CRASHES,
    Fault.INTEGERS_THROUGH_FLOAT64,
    Fault.RECIPROCAL_IS_ESTIMATED,  # on ARM64
    Fault.REDUCTIONS_SKIP_NAN,
    Fault.RESIZE_ROUNDS_BYTES,
    Fault.SCATTER_ND_RACES,
    Fault.TRANSPOSE_CAST_MATMUL_CRASHES,
    Fault.UNIQUE_MISREADS_NAN,
    Fault.WHERE_DROPS_ZERO_SIGN,
    *_CHEAP_ON_CUDA,
})  # fmt: skip
"""The file of any target may be run on ONNX Runtime, so all targets have these."""

CPU = Target(
    name="cpu",
    missing={
        # The CPU provider has these in float32 only. Cos came to float64 in ONNX Runtime 1.29.
        **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cos", "Erf", "Resize"), _FLOAT64),
        **dict.fromkeys(("Atan", "AveragePool", "Tan"), _FLOAT64),
        # It refuses a file that computes in bfloat16, and has nearly all the ops that only move data.
        **dict.fromkeys(("Expand", "SplitToSequence"), _BFLOAT16),
        # Its ARM64 build adds up float16 products in float16, and so does the WebGPU provider.
        **dict.fromkeys(("Gemm", "MatMul"), _HALVES),
        **dict.fromkeys(("Conv", "ConvTranspose"), _FLOAT64 + _HALVES),
        "TopK": _SHORT_INTEGERS,
        # The CUDA provider lacks these.
        **dict.fromkeys(("Cosh", "Sinh"), _FLOATS),
        "Mod": _SHORT_INTEGERS,
    },
    faults={*SHARED_FAULTS, *ON_CUDA, *ON_WEBGPU, Fault.OTHER_RUNTIMES_MISRUN_LOOPS},
    borrowed_faults=ON_CUDA | ON_WEBGPU,
    branches_on_data=True,
)
