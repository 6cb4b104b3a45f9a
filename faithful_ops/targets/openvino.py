"""OpenVINO's CPU device. The file must also load on ONNX Runtime's CPU provider, so that one's faults count too."""

import onnx_ir as ir

from faithful_ops.onnx.target import Fault, Target
from faithful_ops.targets.cpu import CPU, SHARED_FAULTS

OPENVINO = Target(
    name="openvino",
    missing_types={ir.DataType.DOUBLE},
    missing={
        **CPU.missing,
        # It is `a - trunc(a / b) * b`, with every rounding.
        "Mod": (*CPU.missing["Mod"], ir.DataType.FLOAT),
        # Without AVX-512 they overwrite their input, so the ops that are fused with them read the answer.
        **dict.fromkeys(("IsInf", "IsNaN"), (ir.DataType.FLOAT,)),
        **dict.fromkeys(("Det", "SequenceMap"), tuple(ir.DataType)),
        # Its body cannot read the values around it.
        "Scan": tuple(ir.DataType),
        # It holds an int64 in 32 bits.
        "TopK": (*CPU.missing["TopK"], ir.DataType.INT64),
    },
    faults={
        *SHARED_FAULTS,
        Fault.ABS_ENTERS_CONCAT,
        Fault.BOUNDS_DROP_NAN,
        Fault.CEIL_POOL_KEEPS_EMPTY_WINDOW,
        Fault.DIVIDES_BY_RECIPROCAL,
        Fault.DROPS_HALF_ROUNDINGS,
        Fault.EMPTY_RESULTS_LOSE_THEIR_SHAPE,
        Fault.GATHER_ELEMENTS_NEEDS_EQUAL_SIZES,
        Fault.GATHER_NEVER_FAILS,
        Fault.GRID_SAMPLE_TAKES_NO_VOLUME,
        Fault.INT64_HAS_32_BITS,
        Fault.INTEGERS_THROUGH_FLOAT32,
        Fault.LOOP_STATES_NEED_ONE_SHAPE,
        Fault.LOSES_NAN,
        Fault.NORMAL_DRAWS_ARE_BIASED,
        Fault.ONE_THREAD_DROPS_ERRORS,
        Fault.PAD_CANNOT_WRAP,
        Fault.REDUCTIONS_START_FINITE,
        Fault.REGROUPS_CONSTANTS,
        Fault.RESHAPE_TO_A_VECTOR_NEVER_FAILS,
        Fault.RESIZE_CANNOT_ANTIALIAS,
        Fault.RUNS_OUT_OF_REGISTERS,
        Fault.SCALES_SHARED_FILTERS,
        Fault.SHORT_INTEGERS_SATURATE,
    }
    # No integer that gets past its checks is too large for float64.
    - {Fault.INTEGERS_THROUGH_FLOAT64},
)
