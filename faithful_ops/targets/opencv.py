"""OpenCV's `dnn` module. The file must also load on ONNX Runtime's CPU provider, so that one's faults count too."""

import onnx_ir as ir

from faithful_ops.onnx.target import Fault, Target
from faithful_ops.targets.cpu import CPU, SHARED_FAULTS

OPENCV = Target(
    name="opencv",
    # It has float64, but takes some ops through float32 and broadcasts others wrongly. Its bfloat16 ties go astray.
    missing_types={ir.DataType.DOUBLE, ir.DataType.BFLOAT16},
    missing={
        **CPU.missing,
        # They give a wrong answer for some short tensors.
        **dict.fromkeys(("IsInf", "IsNaN"), (ir.DataType.FLOAT,)),
    },
    faults={
        *SHARED_FAULTS,
        Fault.ALL_SCATTERS_RACE,
        Fault.BOUNDS_DROP_NAN,
        Fault.EMPTY_RESULTS_LOSE_THEIR_SHAPE,
        Fault.FLUSHES_SUBNORMALS,
        Fault.FREES_INNER_CAPTURES,
        Fault.GATHER_ND_TAKES_NO_NEGATIVES,
        Fault.LOOP_STATES_NEED_ONE_SHAPE,
        Fault.LOSES_NAN,
        Fault.MUDDLES_LOOP_VALUES,
        Fault.NARROWING_CASTS_SATURATE,
        Fault.VARIANCES_CANCEL,
    }
    - {Fault.FLOAT32_DFT_IS_INEXACT},
)
