"""Every pass over the whole ONNX graph: when it runs, which families turn it on, and why it is there."""

import enum
from collections.abc import Callable, Collection, Hashable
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
from faithful_ops.onnx.precision.transformers import add_biases_apart, fuse_float16, widen_biases_of_gelus
from faithful_ops.onnx.probe_sharing import compare_in_second_tries, merge_second_tries, share_probes
from faithful_ops.onnx.target import Fault, Target
from faithful_ops.onnx.type_inference import infer_types
from faithful_ops.ops.attention.masks import mask_with_infinity
from faithful_ops.ops.fft.pointwise_fusion import fuse_pointwise_ops
from faithful_ops.ops.quantized.fusing import fit_integer_kernels
from faithful_ops.ops.quantized.storing import store_results
from faithful_ops.ops.reductions.long_sums import widen_long_sums
from faithful_ops.ops.scatters.races import (
    refuse_racing_scatters,
    scatter_by_items,
    scatter_in_pieces,
    scatter_whole_rows,
)
from faithful_ops.registry import FAMILIES
from faithful_ops.targets import RUNTIMES
from faithful_ops.targets.missing_ops import replace_missing_ops, replace_missing_remainders, round_by_arithmetic
from faithful_ops.targets.workaround import Step

_FAULTS = ("optimizer", "rounding")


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
    fault: Hashable = None
    """It runs only for a target with this fault."""
    unless: str | None = None
    """It does not run if this family is on."""

    def is_on(self, families: Collection[str], target: Target) -> bool:
        chosen = any(family in families for family in self.families) and self.unless not in families
        return chosen and (self.fault is None or self.fault in target.faults)


def _workarounds(step: Step, reason: str, families: tuple[str, ...] = _FAULTS) -> list[Pass]:
    stage = Stage.TRANSLATED if step is Step.TRANSLATED else Stage.FINAL
    records = (record for runtime in RUNTIMES for record in runtime.WORKAROUNDS if step in record.step)
    return [Pass(record.remedy, stage, families, reason, record) for record in records if callable(record.remedy)]


# fmt: off
PASSES = (
    Pass(RemoveUnusedNodesPass(), Stage.TRANSLATED, FAMILIES,
         "Kernels build results that the model never reads, and later passes count a value's readers."),
    Pass(store_results, Stage.TRANSLATED, ("quantized",),
         "Weights that the model rounds to 8 bits would be stored as floats, and rounded on every run."),
    Pass(fuse_pointwise_ops, Stage.TRANSLATED, ("fft",),
         "Ops on a whole spectrum would leave the cache, and a transform of weights would run every time."),
    Pass(share_probes, Stage.TRANSLATED, FAMILIES,
         "Each kernel would ask the runtime anew, in every pass of a Loop too."),
    Pass(merge_second_tries, Stage.TRANSLATED, FAMILIES,
         "One frame through a transform and back would pay twice for a choice."),
    Pass(RemoveUnusedNodesPass(), Stage.TRANSLATED, FAMILIES,
         "The kernels' own probes are left over."),
    Pass(lean_arithmetic, Stage.TRANSLATED, ("arithmetic",),
         "Without the rounding family, an op on two half tensors needs no casts.", unless="rounding"),
    Pass(add_biases_apart, Stage.TRANSLATED, ("rounding",),
         "The fusions of a transformer look for a MatMul and an Add, and do not know a Gemm."),
    Pass(scatter_whole_rows, Stage.TRANSLATED, _FAULTS,
         "A scatter_add of rows would go item by item, at a tenth of the speed or less.", Fault.SCATTER_ND_RACES),
    Pass(scatter_by_items, Stage.TRANSLATED, _FAULTS,
         "An accumulating index_put would lose updates.", Fault.SCATTER_ND_RACES),
    *_workarounds(Step.TRANSLATED, "Our optimiser must see these nodes in their safe form."),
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

    *_workarounds(Step.CHECKS, "The passes below add values that need no check.", FAMILIES),
    Pass(fit_integer_kernels, Stage.FINAL, ("quantized",),
         "A runtime would run quantised layers in float32, or round float ones to 8 bits."),
    Pass(RemoveUnusedNodesPass(), Stage.FINAL, ("quantized",),
         "The roundings that it has replaced would count as readers."),
    Pass(scatter_in_pieces, Stage.FINAL, _FAULTS,
         "A large accumulating index_put in float32 would lose updates too.", Fault.SCATTER_ND_RACES),
    Pass(widen_long_sums, Stage.FINAL, ("math",),
         "A variance or a norm of a million items would drift by 1e-4."),
    *_workarounds(Step.KERNEL_TYPES, "Values still have the types in which the kernels wrote them."),
    Pass(refuse_racing_scatters, Stage.FINAL, _FAULTS,
         "The runtime's threads would lose updates to a repeated index.", Fault.ALL_SCATTERS_RACE),
    Pass(demote_float64, Stage.FINAL, FAMILIES,
         "On a target without float64, our kernels' use of it would leave the device, or not load."),
    Pass(keep_halves_native, Stage.FINAL, ("rounding",),
         "A target that rounds each half-precision op by itself needs no casts around it."),
    Pass(widen_biases_of_gelus, Stage.FINAL, ("rounding",),
         "The Cast before a Gelu that has stayed in float32 would keep it from being fused with its bias."),
    Pass(fuse_float16, Stage.FINAL, ("optimizer",),
         "The optimiser could not fuse the ops while each had its casts."),
    Pass(infer_types, Stage.FINAL, FAMILIES,
         "The passes below go by element types, which only the optimiser would have given to a kernel's values."),
    *_workarounds(Step.FUSIONS, "The patterns that a runtime would fuse wrongly are still whole."),
    Pass(keep_layers_flat, Stage.FINAL, ("rounding",),
         "There, a linear layer would have one node more than the stock exporter gives it."),
    *_workarounds(Step.NODES, "What stands for these nodes may itself need the formulas below."),
    Pass(replace_missing_remainders, Stage.FINAL, _FAULTS,
         "A floating Mod would leave the device, or round at each step."),
    *_workarounds(Step.FORMULAS, "A formula for an op that the runtime gets wrong may use ops that it lacks."),
    Pass(replace_missing_ops, Stage.FINAL, _FAULTS,
         "Some simple ops would leave the device, or not load."),
    Pass(round_by_arithmetic, Stage.FINAL, ("rounding",),
         "A target that drops a Cast to a half type, or lacks it, can still round with float32 arithmetic."),
    *_workarounds(Step.COMPILER, "The compiler gets the formulas above, and those of our kernels.", FAMILIES),
    *_workarounds(Step.LATE, "The passes above write more reductions, casts and constants."),
    # It knows a second try by the condition of its Loop, which the next step may change.
    Pass(compare_in_second_tries, Stage.FINAL, FAMILIES,
         "After a conversion to float16 that spares nothing, the file would not load.", Fault.PRODUCTS_IN_TF32),
    *_workarounds(Step.CONTROL_FLOW, "Every If and Loop that computes something is there by now.", FAMILIES),
    Pass(sink_small_constants, Stage.FINAL, ("optimizer",),
         "Each If, and each pass of a Loop, pays for every value that is read from the graph around it."),
    *_workarounds(Step.TOOLS, "It is settled which values each branch reads from the graph around it.", FAMILIES),
    Pass(copy_loop_starts, Stage.FINAL, ("optimizer",),
         "On a GPU, a Loop's body could be handed a constant that lies on the host."),
    Pass(RemoveUnusedNodesPass(), Stage.FINAL, FAMILIES,
         "The passes above leave behind the nodes that they replaced."),
    *_workarounds(Step.LAST, "The removal of dead nodes would undo these.", FAMILIES),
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
