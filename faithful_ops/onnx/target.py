"""The form in which a runtime is described: what it lacks, and what it gets wrong."""

import enum
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir


class Fault(enum.Enum):
    """A fault that kernels must know of. A record in the folder of each runtime that has it sets the flag."""

    ALL_SCATTERS_RACE = "every reducing scatter of some size loses updates when it runs on several threads"
    CEIL_POOL_COUNTS_OVERHANG = "AveragePool counts what `ceil_mode` adds as padding"
    DROPS_DROPOUT = "it deletes a Dropout in training mode, unless the mask is read"
    DROPS_HALF_ROUNDINGS = "it computes half types in float32 throughout, so a Cast to one rounds nothing"
    DROPS_NEAR_IDENTITIES = "it deletes `x + c` and `x * c` if c, as a float32, equals 0 or 1"
    EINSUM_CANNOT_BROADCAST = "Einsum reads past an axis of 1, where another operand's is longer"
    FLOAT32_DFT_IS_INEXACT = "a float32 DFT is off by 1e-3 at 16,000 points"
    FLUSHES_SUBNORMALS = "a subnormal float32 counts as zero"
    FUSES_FLOAT64_TRANSPOSE = "it fuses a float64 Transpose and MatMul into an op that it lacks in float64"
    FUSES_RECIPROCAL = "it turns `x * (1 / y)` into `x / y`"
    GATHER_NEVER_FAILS = "a Gather out of range gives some value, so a check that is built on it cannot fail"
    GRID_SAMPLE_TAKES_NO_VOLUME = "GridSample does not load with three spatial axes"
    INT64_EXTREMES_THROUGH_FLOAT64 = "ReduceMax and ReduceMin of int64 go through float64, and lose low bits"
    INT64_HAS_32_BITS = "it holds an int64 in 32 bits, and adds up integers in float32"
    INTEGERS_THROUGH_FLOAT32 = "integer Div and Mod go through float32, and lose low bits past 2^24"
    INTEGERS_THROUGH_FLOAT64 = "integer ReduceSum, ReduceProd, Pow and fmod go through float64, and lose low bits"
    LOG_NEAR_ONE_IS_INEXACT = "Log has an absolute error near 1, which can be larger than its result"
    LONG_NORMS_DRIFT = "InstanceNormalization adds up a plane in a few running sums, which drift past 4,096 items"
    LOOP_STATES_NEED_ONE_SHAPE = "a Loop goes wrong if a value that it carries changes its shape from pass to pass"
    MUDDLES_LOOP_VALUES = "the number of a Loop's pass has axes, and a value that is handed on shares its memory"
    ONE_THREAD_DROPS_ERRORS = "on one thread a run that fails gives no error, and returns empty or earlier results"
    PRODUCTS_IN_TF32 = "float32 MatMul, Gemm and Conv round their factors to 11 significant bits"
    READING_BACK_WAITS = "each pass of a Loop, each If, and each size that depends on data waits for the device"
    REDUCTIONS_SKIP_NAN = "ReduceMax, ReduceMin, ArgMax and ArgMin skip a NaN that does not come first"
    RESHAPE_TO_A_VECTOR_NEVER_FAILS = "it takes a Reshape to one axis for one that flattens, whatever size is asked for"
    RESIZE_CANNOT_ANTIALIAS = "Resize ignores `antialias`, or refuses it"
    RESIZE_ROUNDS_BYTES = "Resize rounds a uint8 result otherwise than eager"
    SCATTER_ND_RACES = "a reducing ScatterND loses updates to one row when it runs on several threads"
    SCATTER_OF_NAN_HANGS = "a scatter with max, min or mul never ends once a place that it updates holds a NaN"
    TOP_K_IS_UNSTABLE = "TopK puts equal items in any order"
    TOP_K_NEEDS_FINITE_ITEMS = "TopK misplaces a NaN, and can pick its own padding, which is the end of the range"
    UNIQUE_MISREADS_NAN = "Unique takes a NaN to equal any number"
    VARIANCES_CANCEL = "a layer or instance norm takes the variance as a difference, which cancels far from zero"
    WHERE_DROPS_ZERO_SIGN = "Where turns -0 into 0 in its first choice, and swaps the two choices after a Not"


@dataclass(frozen=True)
class Target:
    """Who will run the file."""

    name: str
    missing: Mapping[str, Collection[ir.DataType]]
    """For an ONNX op, the element types in which the file must not hold it. Only ops that are asked about are here."""
    faults: Collection[Hashable] = ()
    """The workarounds that its files take, with their flags."""
    missing_types: Collection[ir.DataType] = ()
    """The element types in which the runtime has no op at all."""
    borrowed_faults: Collection[Hashable] = ()
    """Those of `faults` that only another runtime has, on which the file may be run too.

    The way around them must cost little, or else be chosen by a test in the file.
    """
    half_ops: Mapping[tuple[str, ir.DataType], int] = field(default_factory=dict)
    """The ops that it runs on a half type with one rounding or none, each with the first opset in which it does."""
    eager_on_gpu: bool = False
    """Under `reference="opmath"`, results follow PyTorch's GPU kernels where those differ from its CPU kernels."""
    runs_missing_types_elsewhere: bool = False
    """It hands a node in a type that it lacks to another device, which gets it right."""
    branches_on_data: bool = False
    """An If or a Loop on the data costs it little, and is sure to be right."""
    slow_ops: Collection[str] = ()
    """The ops that it runs item by item, so that several other nodes in place of one are quicker."""

    def has_type(self, dtype: ir.DataType | None) -> bool:
        return dtype not in self.missing_types

    def has(self, op_type: str, dtype: ir.DataType | None) -> bool:
        return self.has_type(dtype) and dtype not in self.missing.get(op_type, ())


TARGETS: dict[str, Target] = {}
"""By name. `faithful_ops.targets` fills it."""
