"""Single nodes on which the WebGPU provider gives another result than eager."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.context import target_may_meet
from faithful_ops.onnx.editing import called_op, constant_of
from faithful_ops.onnx.graph import FLOAT, HALF_TYPES
from faithful_ops.onnx.probes import clip_loses_nan
from faithful_ops.onnx.rare_cases import may_hold_nan
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.targets import common_rewrites as common
from faithful_ops.targets.missing_ops import slice_by_gather
from faithful_ops.targets.replacing import as_it_stands, formula, on_device
from faithful_ops.targets.workaround import Step, Workaround, reproducer, workaround

# fmt: off
FOR_KERNELS = (
    Workaround(Fault.EINSUM_CANNOT_BROADCAST, ">=0.4",
               '(float[2, 3] a, float[1, 3] b) => (y) {y = Einsum<equation = "ij,ij->i">(a, b)}', also="cpu"),
    Workaround(Fault.GATHER_NEVER_FAILS, ">=0.4", "(float[2] x, int64 i = {5}) => (y) {y = Gather(x, i)}", also="cpu"),
    Workaround(Fault.LOG_NEAR_ONE_IS_INEXACT, ">=0.4", "(float[1] x = {0.999999}) => (y) {y = Log(x)}", also="cpu"),
    Workaround(Fault.READING_BACK_WAITS, ">=0.4", None),  # It costs time, and changes no result.
    Workaround(Fault.RESIZE_CANNOT_ANTIALIAS, ">=0.4", '(float[1, 1, 4, 4] x) => (y) <float[4] by = {1, 1, 0.5, 0.5}>'
               '{y = Resize<mode = "linear", antialias = 1>(x, "", by)}'),
)
# fmt: on
IN_COMMON = (
    common.centre_norms(">=0.4", Step.NODES, also="cpu", flag=Fault.VARIANCES_CANCEL),
    common.raise_subnormal_floors(">=0.4", Step.FORMULAS, flag=Fault.FLUSHES_SUBNORMALS),
    common.keep_nan_in_clips(">=0.4", Step.FORMULAS),
)


def _is_models_clamp(node: ir.Node) -> bool:
    x = node.inputs[0]
    return called_op(node).startswith(("aten.clamp", "aten.clip")) and x is not None and may_hold_nan(x)


@workaround(">=0.4", Step.NODES, also="cpu", but=("webgpu",))
@reproducer('(float x = {nan}) => (y) <float c = {1}> {["aten.clamp"] y = Clip(x, c, c)}')
@on_device("Clip", FLOAT, _is_models_clamp, lambda _, x: clip_loses_nan(x))
def clamp_by_max_and_min(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    """Unlike Clip, they keep a NaN. In the default file, our own formulas see a NaN by other ways."""
    for op_type, bound, none in zip(("Max", "Min"), node.inputs[1:], (-math.inf, math.inf), strict=False):
        if bound is not None and constant_of(bound, most=1) != none:
            x = Term(bound, x.add).apply(op_type, x)
    return [x.apply("Identity").value if x.value is node.inputs[0] else x.value]


@workaround(">=0.4", Step.NODES, also="cpu")
@reproducer("(float[2] x = {99, 100}) => (y) {y = ReduceLogSumExp(x)}")
@on_device("ReduceLogSumExp", FLOAT)
def shift_log_sums(node: ir.Node, x: Term) -> Sequence[ir.Value]:
    """ReduceLogSumExp takes the exponentials as they are, so it overflows past 88. Take off the largest item first."""
    axes, attributes = node.inputs[1:], {name: attribute.value for name, attribute in node.attributes.items()}
    peak = x.along("ReduceMax", *axes, **attributes | {"keepdims": 1})
    peak = x.like(0).unless(abs(peak) < math.inf, peak)
    (total,) = x.add.again((x - peak).value)
    return [x.add("Add", total, peak.along("ReduceMax", *axes, **attributes).value)]


def _last_bits_matter(node: ir.Node) -> bool:
    """They decide a rounding to a half type. Otherwise the cube stays for the CPU's fusion of GELU."""
    return not target_may_meet(multiply_cubes) or common.is_rounded(node)


@workaround(">=0.4", Step.FORMULAS, also="cpu")
@reproducer("(float[4] x = {37, 99, 171, 255}) => (y) <float n = {3}> {p = Pow(x, n) y = Cast<to = 6>(p)}")
@formula("Pow", FLOAT, when=_last_bits_matter)
def multiply_cubes(x: Term, exponent: Term) -> Term | None:
    """Pow is exp(y log x), so even a cube is inexact."""
    power = constant_of(exponent.value, most=1)
    return x * x * x if power is not None and not power.ndim and power.item() == 3 else None


@workaround(">=0.4", Step.FORMULAS)
@reproducer("(float[1, 2] x = {-inf, -inf}) => (y) {y = Softmax(x)}")
@formula("Softmax", FLOAT, when=lambda node: "attention" not in called_op(node))
def nan_for_no_weight(x: Term, axis: int = -1) -> Term:
    """The weights of nothing but -inf are 0, and not NaN. In attention, 0 is what a query with no key must get."""
    weights = as_it_stands(x, axis=axis)
    return weights / weights.along("ReduceSum", [axis])


def _goes_backward(node: ir.Node) -> bool:
    """A plain flip starts at the last item, and is left alone."""
    if len(node.inputs) < 5 or (steps := constant_of(node.inputs[4], most=64)) is None or (steps > 0).all():
        return False
    starts = constant_of(node.inputs[1], most=64)
    return starts is None or bool((starts[steps < 0] != -1).any())


@workaround(">=0.4", Step.FORMULAS, also="cpu")
@reproducer("""(float[6] x) => (y) <int64[1] start = {3}, int64[1] zero = {0}, int64[1] step = {-1}>
    {y = Slice(x, start, zero, zero, step)}""")
@formula("Slice", FLOAT, *HALF_TYPES, when=_goes_backward)
def gather_backward_slices(x: Term, *bounds: Term) -> Term | None:
    """A Slice with a negative step is wrong, unless it starts at the last item."""
    return slice_by_gather(x, *bounds)


def _merges_an_even_group(node: ir.Node) -> bool:
    weight, groups = node.inputs[1], node.attributes.get_int("group", 1)
    shape = None if weight is None else weight.shape
    if groups == 1 or shape is None or len(shape) > 4 or not isinstance(shape[0], int):
        return False
    return shape[1] == 1 and shape[0] // groups % 2 == 0


@workaround(">=0.4", Step.FORMULAS, also="cpu")
@reproducer("""(float[1, 4, 1, 1] x = {1, 2, 3, 4}, float[4, 1, 1, 1] w = {1, 10, 100, 1000}) => (y)
    <float[1, 2, 1, 1] right = {21, 4300}> {y = ConvTranspose<group = 2>(x, w)}""")
@formula("ConvTranspose", FLOAT, *HALF_TYPES, when=_merges_an_even_group)
def two_results_for_each_group(x: Term, weight: Term, bias: Term | None = None, **attributes: Any) -> Term:
    """With an even number of channels in a group and one result, ConvTranspose reads later groups' weights wrongly."""
    twice = [weight.apply("Concat", weight, axis=1)]
    if bias is not None:
        twice.append(bias.along("Gather", [k // 2 for k in range(2 * attributes["group"])]))
    return x.apply("ConvTranspose", *twice, **attributes).along("Slice", [0], [2 * attributes["group"]], [1], [2])
