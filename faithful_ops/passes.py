"""Every pass over the whole ONNX graph: when it runs, which families turn it on, and why it is there."""

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from faithful_ops.onnx.constants import copy_loop_starts, share_constants, share_folded_constants, sink_small_constants
from faithful_ops.onnx.context import Context, using
from faithful_ops.onnx.names import name_values, steady_metadata
from faithful_ops.onnx.optimizer import optimize
from faithful_ops.onnx.precision.flat_layers import keep_layers_flat
from faithful_ops.onnx.precision.float64 import demote_float64
from faithful_ops.onnx.precision.native_halves import keep_halves_native
from faithful_ops.onnx.precision.rounding import lean_arithmetic
from faithful_ops.onnx.probe_sharing import compare_in_second_tries, merge_second_tries, share_probes
from faithful_ops.onnx.target import Fault, Target
from faithful_ops.onnx.terms import infer_types
from faithful_ops.ops.attention.masks import mask_with_infinity
from faithful_ops.ops.fft.rebuilding import fit_transforms
from faithful_ops.ops.reductions.long_sums import widen_long_sums
from faithful_ops.ops.scatters.races import (
    refuse_racing_scatters,
    scatter_by_items,
    scatter_in_pieces,
    scatter_whole_rows,
)
from faithful_ops.registry import FAMILIES
from faithful_ops.targets.rewrites.axes import count_axes_from_the_front, keep_reduced_axes, merge_axes
from faithful_ops.targets.rewrites.branches import keep_inner_branches
from faithful_ops.targets.rewrites.captures import (
    cast_what_comes_in,
    order_after_captures,
    pin_inner_captures,
    read_rows_outside_too,
    show_deep_constants,
    steady_loop_values,
)
from faithful_ops.targets.rewrites.detours import take_detours
from faithful_ops.targets.rewrites.foreign import refuse_other_runtimes
from faithful_ops.targets.rewrites.fused_factors import shield_factors, shield_scales
from faithful_ops.targets.rewrites.fused_norms import shield_false_norms
from faithful_ops.targets.rewrites.fusions import (
    cast_before_transpose,
    pad_every_axis,
    relu_as_max,
    shield_constants,
    shield_false_gelus,
    shield_magnitudes,
    shield_pads,
    shield_ranges,
    shield_reciprocals,
    shield_resizes,
    shield_results,
    shield_roundings,
    vectors_as_columns,
)
from faithful_ops.targets.rewrites.narrow_integers import check_narrow_integers
from faithful_ops.targets.rewrites.registers import widen_operands
from faithful_ops.targets.rewrites.respelling import respell, round_by_arithmetic
from faithful_ops.targets.rewrites.runtime_faults import (
    build_empty_results,
    divide_for_reciprocals,
    drop_empty_windows,
    infinite_clip_bounds,
    normal_from_uniform,
    separate_draws,
)
from faithful_ops.targets.rewrites.zeros import keep_negative_zeros


class Stage(enum.Enum):
    TRANSLATED = "right after translation, while the graph still has the opset that it was written in"
    OPTIMIZE = "when the export optimises, or the user calls `program.optimize()`"
    FINAL = "last of all, so after the optimiser if that runs"


@dataclass(frozen=True)
class Pass:
    run: Callable[[ir.Model], object]
    stage: Stage
    families: tuple[str, ...]
    """It runs if any of these is on."""
    reason: str
    fault: Fault | None = None
    """It runs only for a target with this fault."""
    unless: str | None = None
    """It does not run if this family is on."""

    def is_on(self, families: Collection[str], target: Target) -> bool:
        chosen = any(family in families for family in self.families) and self.unless not in families
        return chosen and (self.fault is None or self.fault in target.faults)


def _remove_dead_nodes(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)


_FAULTS = ("optimizer", "rounding")

# fmt: off
PASSES = (
    Pass(_remove_dead_nodes, Stage.TRANSLATED, FAMILIES,
         "Kernels build results that the model never reads, and later passes count a value's readers."),
    Pass(fit_transforms, Stage.TRANSLATED, ("fft",),
         "Ops on a whole spectrum would leave the cache, and a transform of weights would run every time."),
    Pass(share_probes, Stage.TRANSLATED, FAMILIES,
         "Each kernel would ask the runtime anew, in every pass of a Loop too."),
    Pass(merge_second_tries, Stage.TRANSLATED, FAMILIES,
         "One frame through a transform and back would pay twice for a choice."),
    Pass(_remove_dead_nodes, Stage.TRANSLATED, FAMILIES,
         "The kernels' own probes are left over."),
    Pass(lean_arithmetic, Stage.TRANSLATED, ("arithmetic",),
         "Without the rounding family, an op on two half tensors needs no casts.", unless="rounding"),
    Pass(scatter_whole_rows, Stage.TRANSLATED, _FAULTS,
         "A scatter_add of rows would go item by item, at a tenth of the speed or less.", Fault.SCATTER_ND_RACES),
    Pass(scatter_by_items, Stage.TRANSLATED, _FAULTS,
         "An accumulating index_put would lose updates.", Fault.SCATTER_ND_RACES),
    Pass(infinite_clip_bounds, Stage.TRANSLATED, _FAULTS,
         "A clamp on one side would make an infinity finite.", Fault.CLIP_BOUNDS_ARE_FINITE),
    Pass(shield_constants, Stage.TRANSLATED, _FAULTS,
         "Adding a tiny constant, or multiplying by one near 1, would do nothing.", Fault.DROPS_NEAR_IDENTITIES),
    Pass(separate_draws, Stage.TRANSLATED, _FAULTS,
         "Two Bernoulli draws from one tensor would become one."),
    Pass(mask_with_infinity, Stage.TRANSLATED, ("arguments",),
         "A query whose keys are all masked must give 0, and the attention kernel leaves boolean masks to this pass."),
    Pass(share_constants, Stage.TRANSLATED, ("fft",),
         "Two transforms of one length would store the same matrices twice."),
    Pass(name_values, Stage.TRANSLATED, FAMILIES,
         "The opset converter needs a valid graph, in which no subgraph reuses a name."),

    Pass(optimize, Stage.OPTIMIZE, ("optimizer",),
         "Some of the stock optimiser's rewrites change results."),
    Pass(share_folded_constants, Stage.OPTIMIZE, ("fft",),
         "Two inverse transforms of one length would store the same matrices twice."),

    Pass(check_narrow_integers, Stage.FINAL, FAMILIES,
         "An int64 past 32 bits would be cut without a word.", Fault.INT64_HAS_32_BITS),
    Pass(scatter_in_pieces, Stage.FINAL, _FAULTS,
         "A large accumulating index_put in float32 would lose updates too.", Fault.SCATTER_ND_RACES),
    Pass(widen_long_sums, Stage.FINAL, ("math",),
         "A variance or a norm of a million items would drift by 1e-4."),
    Pass(keep_negative_zeros, Stage.FINAL, _FAULTS,
         "Dividing by what a `where` chose could give the wrong infinity.", Fault.WHERE_DROPS_ZERO_SIGN),
    Pass(refuse_racing_scatters, Stage.FINAL, _FAULTS,
         "The runtime's threads would lose updates to a repeated index.", Fault.ALL_SCATTERS_RACE),
    Pass(demote_float64, Stage.FINAL, FAMILIES,
         "On a target without float64, our kernels' use of it would leave the device, or not load."),
    Pass(keep_halves_native, Stage.FINAL, ("rounding",),
         "A target that rounds each half-precision op by itself needs no casts around it."),
    Pass(vectors_as_columns, Stage.FINAL, _FAULTS,
         "A transposed matrix times a vector would lose the transpose."),
    Pass(infer_types, Stage.FINAL, FAMILIES,
         "The passes below go by element types, which only the optimiser would have given to a kernel's values."),
    Pass(divide_for_reciprocals, Stage.FINAL, _FAULTS,
         "The reciprocal of a tiny number would have the wrong sign.", Fault.RECIPROCAL_IS_ESTIMATED),
    Pass(shield_reciprocals, Stage.FINAL, _FAULTS,
         "An integer 1 / x, times y, would become y / x.", Fault.FUSES_RECIPROCAL),
    Pass(shield_false_norms, Stage.FINAL, _FAULTS,
         "A formula with the ops of a layer norm would become one, whatever its exponent and axes."),
    Pass(shield_false_gelus, Stage.FINAL, _FAULTS,
         "A hand-written GELU would not load if its `0.5 * x` is read twice, or would not run on a scalar."),
    Pass(shield_scales, Stage.FINAL, _FAULTS,
         "A scale that keeps a product in range would be applied after it."),
    Pass(shield_factors, Stage.FINAL, _FAULTS,
         "An extreme factor would make a convolution NaN, and a factor inside a sigmoid would lose its axes."),
    Pass(shield_ranges, Stage.FINAL, _FAULTS,
         "Indices that count down, or from the end, would become an empty slice."),
    Pass(pad_every_axis, Stage.FINAL, _FAULTS,
         "A Pad of one axis, between two Transposes, would fail."),
    Pass(shield_pads, Stage.FINAL, _FAULTS,
         "Zeros around a pool's input, or around a convolution's weights, would become its own padding."),
    Pass(shield_resizes, Stage.FINAL, _FAULTS,
         "A Resize between two Transposes would be given axes that it cannot scale."),
    Pass(drop_empty_windows, Stage.FINAL, _FAULTS,
         "A pool with `ceil_mode` would have one result too many.", Fault.CEIL_POOL_KEEPS_EMPTY_WINDOW),
    Pass(shield_roundings, Stage.FINAL, _FAULTS,
         "A half-precision value would become an integer without its last rounding.", Fault.CANCELS_HALF_CASTS),
    Pass(relu_as_max, Stage.FINAL, _FAULTS,
         "A float64 or integer relu before a clamp would not load."),
    Pass(keep_layers_flat, Stage.FINAL, ("rounding",),
         "There, a linear layer would have one node more than the stock exporter gives it."),
    Pass(merge_axes, Stage.FINAL, _FAULTS,
         "A node on more than 8 axes would fail, or give memory that was never written.", Fault.EIGHT_AXES_AT_MOST),
    Pass(normal_from_uniform, Stage.FINAL, _FAULTS,
         "Normal draws would have another mean and spread.", Fault.NORMAL_DRAWS_ARE_BIASED),
    Pass(build_empty_results, Stage.FINAL, _FAULTS,
         "An empty result would come back as one number.", Fault.EMPTY_RESULTS_LOSE_THEIR_SHAPE),
    Pass(take_detours, Stage.FINAL, _FAULTS,
         "A GPU would lose a NaN in a clamp, or digits in a norm or a sum of exponentials."),
    Pass(respell, Stage.FINAL, _FAULTS,
         "Some simple ops would leave the device, or give another result than eager."),
    Pass(round_by_arithmetic, Stage.FINAL, ("rounding",),
         "A target that drops a Cast to a half type, or lacks it, can still round with float32 arithmetic."),
    Pass(widen_operands, Stage.FINAL, FAMILIES,
         "An atan2 or a floor division by a broadcast operand would not compile.", Fault.RUNS_OUT_OF_REGISTERS),
    Pass(shield_magnitudes, Stage.FINAL, FAMILIES,
         "A joined vector would lose its signs if its magnitude is taken too.", Fault.ABS_ENTERS_CONCAT),
    Pass(count_axes_from_the_front, Stage.FINAL, _FAULTS,
         "A reduction of an empty tensor would keep an axis that is counted from the end."),
    Pass(keep_reduced_axes, Stage.FINAL, _FAULTS,
         "A sum of nothing would fail.", Fault.EMPTY_REDUCTIONS_THROW),
    Pass(cast_before_transpose, Stage.FINAL, _FAULTS,
         "Loading the file would crash the runtime.", Fault.TRANSPOSE_CAST_MATMUL_CRASHES),
    Pass(shield_constants, Stage.FINAL, _FAULTS,
         "Folding can make more constants that are nearly 0 or 1.", Fault.DROPS_NEAR_IDENTITIES),
    Pass(shield_results, Stage.FINAL, _FAULTS,
         "A result that later nodes read too would be fused away, and the file would not load."),
    Pass(keep_inner_branches, Stage.FINAL, FAMILIES,
         "With constant indices or offsets, loading a scatter or a bag would crash.", Fault.INLINING_TWICE_CRASHES),
    Pass(refuse_other_runtimes, Stage.FINAL, FAMILIES,
         "They would load the file, and get its Loops wrong.", Fault.OTHER_RUNTIMES_MISRUN_LOOPS),
    Pass(sink_small_constants, Stage.FINAL, ("optimizer",),
         "Each If, and each pass of a Loop, pays for every value that is read from the graph around it."),
    Pass(order_after_captures, Stage.FINAL, FAMILIES,
         "After a conversion to float16, an If would stand before the values that it reads.", Fault.PRODUCTS_IN_TF32),
    Pass(cast_what_comes_in, Stage.FINAL, FAMILIES,
         "After a conversion to float16 that spares a transform, the file would not load.", Fault.PRODUCTS_IN_TF32),
    Pass(compare_in_second_tries, Stage.FINAL, FAMILIES,
         "After a conversion to float16 that spares nothing, the file would not load.", Fault.PRODUCTS_IN_TF32),
    Pass(read_rows_outside_too, Stage.FINAL, FAMILIES,
         "Dynamic quantisation would fail on a table whose rows only a branch reads."),
    Pass(copy_loop_starts, Stage.FINAL, ("optimizer",),
         "On a GPU, a Loop's body could be handed a constant that lies on the host."),
    Pass(_remove_dead_nodes, Stage.FINAL, FAMILIES,
         "The passes above leave behind the nodes that they replaced."),
    Pass(show_deep_constants, Stage.FINAL, FAMILIES,
         "A conversion to float16 would drop a constant that only the blocks of a transform read."),
    Pass(steady_loop_values, Stage.FINAL, FAMILIES,
         "A series would gain an axis, and a recurrence would overwrite its last term.", Fault.MUDDLES_LOOP_VALUES),
    Pass(pin_inner_captures, Stage.FINAL, FAMILIES,
         "A bag that takes more than one tile would read overwritten rows.", Fault.FREES_INNER_CAPTURES),
    Pass(name_values, Stage.FINAL, FAMILIES,
         "The passes above add values that have no names yet."),
    Pass(steady_metadata, Stage.FINAL, FAMILIES,
         "Two exports of one model must have the same bytes."),
)
# fmt: on


def run_passes(model: ir.Model, stage: Stage, families: Collection[str], facts: Context) -> None:
    with using(facts):
        for entry in PASSES:
            if entry.stage is stage and entry.is_on(families, facts.target):
                entry.run(model)
