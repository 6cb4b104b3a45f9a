"""The form in which a runtime is described: what it lacks, and what it gets wrong."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir


class Fault(enum.Enum):
    """A way in which a runtime departs from ONNX's definition, or from eager. Kernels and passes ask by these names."""

    ABS_ENTERS_CONCAT = "it moves an Abs into the Concat of vectors before it, whose other readers then lose the signs"
    ALL_SCATTERS_RACE = "every reducing scatter of some size loses updates when it runs on several threads"
    BACKWARD_SLICES_GO_WRONG = "a Slice with a negative step is wrong, unless it starts at the last item"
    BOUNDS_DROP_NAN = "Clip gives a bound in place of a NaN"
    CANCELS_HALF_CASTS = "it computes a float16 op between casts of its own, and cancels those against their neighbours"
    CEIL_POOL_COUNTS_OVERHANG = "AveragePool counts what `ceil_mode` adds as padding"
    CEIL_POOL_KEEPS_EMPTY_WINDOW = "with `ceil_mode`, a pool keeps a last window that starts in the padding"
    CLIP_BOUNDS_ARE_FINITE = "a Clip's missing bound is the largest finite number, which clamps an infinity"
    DIVIDES_BY_RECIPROCAL = "a floating Div multiplies by the reciprocal, so a whole quotient can fall just short"
    DROPS_DROPOUT = "it deletes a Dropout in training mode, unless the mask is read"
    DROPS_HALF_ROUNDINGS = "it computes half types in float32 throughout, so a Cast to one rounds nothing"
    DROPS_NEAR_IDENTITIES = "it deletes `x + c` and `x * c` if c, as a float32, equals 0 or 1"
    EIGHT_AXES_AT_MOST = "past 8 axes Slice writes nothing, and Transpose, Pad, reductions and broadcasts fail"
    EINSUM_CANNOT_BROADCAST = "Einsum reads past an axis of 1, where another operand's is longer"
    EMPTY_RESULTS_LOSE_THEIR_SHAPE = "an empty result can come back in another shape, or as one number"
    EMPTY_REDUCTIONS_THROW = "a reduction of an empty axis fails, unless it keeps that axis"
    FLOAT32_DFT_IS_INEXACT = "a float32 DFT is off by 1e-3 at 16,000 points"
    FLOAT64_SOFTMAX_IS_FLOAT32 = "a float64 Softmax takes its exponentials in float32"
    FLUSHES_SUBNORMALS = "a subnormal float32 counts as zero"
    FREES_INNER_CAPTURES = "after a Loop's first pass, it overwrites an outer value that only an inner subgraph reads"
    FUSES_FLOAT64_TRANSPOSE = "it fuses a float64 Transpose and MatMul into an op that it lacks in float64"
    FUSES_RECIPROCAL = "it turns `x * (1 / y)` into `x / y`"
    GATHER_ELEMENTS_NEEDS_EQUAL_SIZES = "GatherElements does not load if its indices are shorter on another axis"
    GATHER_ND_TAKES_NO_NEGATIVES = "GatherND reads outside the tensor for a negative index"
    GATHER_NEVER_FAILS = "a Gather out of range gives some value, so a check that is built on it cannot fail"
    GRID_SAMPLE_TAKES_NO_VOLUME = "GridSample does not load with three spatial axes"
    INLINING_TWICE_CRASHES = "loading crashes if a Loop lies in two nested Ifs whose conditions are both constant"
    INT64_EXTREMES_THROUGH_FLOAT64 = "ReduceMax and ReduceMin of int64 go through float64, and lose low bits"
    INT64_HAS_32_BITS = "it holds an int64 in 32 bits, and adds up integers in float32"
    INTEGERS_THROUGH_FLOAT32 = "integer Div and Mod go through float32, and lose low bits past 2^24"
    INTEGERS_THROUGH_FLOAT64 = "integer ReduceSum, ReduceProd, Pow and fmod go through float64, and lose low bits"
    LOG_NEAR_ONE_IS_INEXACT = "Log has an absolute error near 1, which can be larger than its result"
    LOG_SOFTMAX_ADDS_THE_PEAK = "LogSoftmax adds the logarithm to the largest item first, which can swallow it"
    LOG_SUM_EXP_OVERFLOWS = "ReduceLogSumExp takes the exponentials as they are, so it is infinite past 88"
    LOOP_STATES_NEED_ONE_SHAPE = "a Loop goes wrong if a value that it carries changes its shape from pass to pass"
    LOSES_NAN = "Max, Min, Exp, Greater and a Cast to bool take a NaN for a number"
    MUDDLES_LOOP_VALUES = "the number of a Loop's pass has axes, and a value that is handed on shares its memory"
    NARROWING_CASTS_SATURATE = "a Cast to a shorter integer stops at the ends of its range, and does not wrap around"
    NORMAL_DRAWS_ARE_BIASED = "RandomNormal does not give standard normal values"
    ONE_THREAD_DROPS_ERRORS = "on one thread a run that fails gives no error, and returns empty or earlier results"
    OTHER_RUNTIMES_MISRUN_LOOPS = "runtimes that the file is not made for load its Loops, and get them wrong"
    PAD_CANNOT_WRAP = "a circular Pad does not load"
    POW_THROUGH_LOGARITHMS = "Pow is exp(y log x), so even a cube is inexact"
    PRODUCTS_IN_TF32 = "float32 MatMul, Gemm and Conv round their factors to 11 significant bits"
    READING_BACK_WAITS = "each pass of a Loop, each If, and each size that depends on data waits for the device"
    RECIPROCAL_IS_ESTIMATED = "Reciprocal refines an estimate, which for a subnormal gives the wrong infinity"
    REDUCTIONS_SKIP_NAN = "ReduceMax, ReduceMin, ArgMax and ArgMin skip a NaN that does not come first"
    REDUCTIONS_START_FINITE = "ReduceMax and ReduceMin give the largest finite number in place of an infinity"
    REGROUPS_CONSTANTS = "it merges the constants of neighbouring ops, so `(x + 1) - 1` is x"
    RESHAPE_TO_A_VECTOR_NEVER_FAILS = "it takes a Reshape to one axis for one that flattens, whatever size is asked for"
    RESIZE_CANNOT_ANTIALIAS = "Resize ignores `antialias`, or refuses it"
    RESIZE_ROUNDS_BYTES = "Resize rounds a uint8 result otherwise than eager"
    RUNS_OUT_OF_REGISTERS = "with AVX2, a fused formula does not compile if it has many values of a broadcast operand"
    SCALES_SHARED_FILTERS = "it moves a factor after a grouped convolution into its weights, which others read too"
    SCATTER_ND_RACES = "a reducing ScatterND loses updates to one row when it runs on several threads"
    SCATTER_OF_NAN_HANGS = "a scatter with max, min or mul never ends once a place that it updates holds a NaN"
    SHORT_INTEGERS_SATURATE = "8-bit and 16-bit integers stop at the ends of their range, and do not wrap around"
    SOFTMAX_OF_NOTHING_IS_ZERO = "a Softmax of nothing but -inf gives 0, and not NaN"
    TOP_K_IS_UNSTABLE = "TopK puts equal items in any order"
    TOP_K_NEEDS_FINITE_ITEMS = "TopK misplaces a NaN, and can pick its own padding, which is the end of the range"
    TRANSPOSE_CAST_MATMUL_CRASHES = "loading a Transpose of the batch axis, a Cast and a MatMul ends the process"
    UNIQUE_MISREADS_NAN = "Unique takes a NaN to equal any number"
    VARIANCES_CANCEL = "a layer or instance norm takes the variance as a difference, which cancels far from zero"
    WHERE_DROPS_ZERO_SIGN = "Where turns -0 into 0 in its first choice, and swaps the two choices after a Not"


@dataclass(frozen=True)
class Target:
    """Who will run the file."""

    name: str
    missing: Mapping[str, Collection[ir.DataType]]
    """For an ONNX op, the element types in which the file must not hold it. Only ops that are asked about are here."""
    faults: Collection[Fault]
    missing_types: Collection[ir.DataType] = ()
    """The element types in which the runtime has no op at all."""
    borrowed_faults: Collection[Fault] = ()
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

    def has_type(self, dtype: ir.DataType | None) -> bool:
        return dtype not in self.missing_types

    def has(self, op_type: str, dtype: ir.DataType | None) -> bool:
        return self.has_type(dtype) and dtype not in self.missing.get(op_type, ())
