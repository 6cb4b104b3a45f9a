"""Single nodes on which OpenVINO gives another result than eager. A formula may use the ops of those below it."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, at_each, constant_of, is_template
from faithful_ops.onnx.graph import FLOAT, INT32, INT64
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term
from faithful_ops.targets import common_rewrites as common
from faithful_ops.targets.missing_ops import exact_rest
from faithful_ops.targets.replacing import as_it_stands, formula
from faithful_ops.targets.workaround import Step, Workaround, reproducer, workaround

_SHORT = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16)
_IS_CUT = "faithful_ops.is_cut"
"""Marks a pool in its `meta`, since the passes run again if the user optimises later."""

# fmt: off
FOR_KERNELS = (
    Workaround(Fault.DROPS_HALF_ROUNDINGS, ">=2026.5", "(float16[1] x = {7455}) => (y) {c = Cos(x) y = Floor(c)}",
               upstream="https://github.com/openvinotoolkit/openvino/issues/35757"),
    Workaround(Fault.GATHER_NEVER_FAILS, ">=2026.5", "(float[2] x, int64 i = {5}) => (y) {y = Gather(x, i)}"),
    Workaround(Fault.GRID_SAMPLE_TAKES_NO_VOLUME, ">=2026.5", '<ir_version: 9, opset_import: ["": 20]> g'
               "(float[1, 1, 2, 2, 2] x, float[1, 1, 1, 1, 3] at = {0, 0, 0}) => (y) {y = GridSample(x, at)}"),
    Workaround(Fault.LOOP_STATES_NEED_ONE_SHAPE, ">=2026.5",
               "(float[4] x) => (y) <int64 n = {3}, bool on = {1}, int64[1] a = {1}, int64[1] b = {9}>"
               "{last, y = Loop<body = g (int64 i, bool go, float[?] c) => (more, d, s)"
               "{more = And(go, go) d = Slice(c, a, b) s = ReduceSum(c)}>(n, on, x)}"),
    Workaround(Fault.ONE_THREAD_DROPS_ERRORS, ">=2026.5",
               "(float[2] x, int64[2] shape = {3, 3}) => (y) {y = Reshape(x, shape)}", on="one-thread"),
    Workaround(Fault.RESHAPE_TO_A_VECTOR_NEVER_FAILS, ">=2026.5",
               "(float[2] x, int64[1] shape = {3}) => (y) {y = Reshape(x, shape)}"),
    Workaround(Fault.RESIZE_CANNOT_ANTIALIAS, ">=2026.5", '(float[1, 1, 4, 4] x) => (y)'
               '<float[4] by = {1, 1, 0.5, 0.5}> {y = Resize<mode = "linear", antialias = 1>(x, "", by)}'),
)
# fmt: on


@workaround(">=2026.5", Step.FUSIONS)
@reproducer("""(float[1, 1, 3] x) => (y)
    {y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)}""")
@at_each("AveragePool", "MaxPool")
def drop_empty_windows(node: ir.Node) -> None:
    """With `ceil_mode`, a pool keeps a last window that starts in the padding. So cut that result off."""
    if is_template(node) or _IS_CUT in node.meta or not node.attributes.get_int("ceil_mode", 0):
        return
    window = np.array(node.attributes.get_ints("kernel_shape"))
    steps, gaps = (np.array(node.attributes.get_ints(name, [1] * len(window))) for name in ("strides", "dilations"))
    before, after = np.reshape(node.attributes.get_ints("pads", [0] * 2 * len(window)), (2, -1))
    if (after + steps <= (window - 1) * gaps + 1).all():
        return
    add, x = Inserter(node, {_IS_CUT: True}), node.inputs[0]
    ends = add("Div", add("Add", add("Shape", x, start=2), (before + steps - 1).tolist()), steps.tolist())
    results = [add("Slice", y, [0] * len(window), ends, range(2, 2 + len(window))) for y in add.again(x)]
    add.replace(*results)


@workaround(">=2026.5", Step.NODES)
@reproducer("""(float[1000000] x) => (y) <float step = {40}>
    {r = RandomNormalLike(x) length = ReduceL2(r) steps = Div(length, step) y = Round(steps)}""")
@at_each("RandomNormal", "RandomNormalLike")
def normal_from_uniform(node: ir.Node) -> None:
    """Its normal draws have another mean and spread. These are Box and Muller's, from uniform draws in [0, 1)."""
    add, given = Inserter(node), node.attributes
    kept = {name: given[name] for name in ("shape",) if name in given}
    uniform = node.op_type.replace("Normal", "Uniform")
    first, second = (Term(add(uniform, *node.inputs, **kept, dtype=FLOAT), add) for _ in range(2))
    first.value.dtype = second.value.dtype = FLOAT
    normal = ((first.like(1) - first).apply("Log") * -2).apply("Sqrt") * (second * (2 * np.pi)).apply("Cos")
    result = normal * given.get_float("scale", 1.0) + given.get_float("mean", 0.0)
    add.replace(result.to(node.outputs[0].dtype or FLOAT).value)


@workaround(">=2026.5", Step.NODES)
@reproducer("(float[1] x = {41}) => (y) <float c = {41}> {q = Div(x, c) y = Floor(q)}")
@formula("Div", FLOAT, when=common.is_rounded)
def true_quotient(a: Term, b: Term) -> Term:
    """Div multiplies by the reciprocal, so a whole quotient can fall short. A Newton step corrects the last bit."""
    near = a / b
    step = exact_rest(a, near, b) / b
    return near.unless(step.is_regular(), near + step)


@workaround(">=2026.5", Step.FORMULAS, upstream="https://github.com/openvinotoolkit/openvino/issues/35829")
@reproducer("(int64[1] a = {1234567891}, int64[1] b = {13}) => (y) {y = Mod(a, b)}")
@formula("Mod", INT32, INT64)
def integer_remainder(a: Term, b: Term, fmod: int = 0) -> Term:
    """An integer Mod goes through float32, and loses low bits past 2^24."""
    rest = a - a / b * b
    return rest if fmod else rest.unless((rest < 0).apply("Xor", b < 0) & ~rest.equals(0), rest + b)


@workaround(">=2026.5", Step.FORMULAS, flag=Fault.INTEGERS_THROUGH_FLOAT32)
@reproducer("(int32[1] a = {1234567891}, int32[1] b = {13}) => (y) {y = Div(a, b)}")
@formula("Div", INT32, INT64)
def integer_quotient(a: Term, b: Term) -> Term:
    """An integer Div goes through float32, and is off by up to 2^8. What that leaves is small enough to divide well."""
    near = a / b
    near = near + (a - near * b) / b
    rest, step = a - near * b, a.like(1).unless((a < 0).apply("Xor", b < 0), -1)
    overshot = (rest < 0).apply("Xor", a < 0) & ~rest.equals(0)
    return near.unless(overshot, near - step)


@workaround(">=2026.5", Step.FORMULAS)
@reproducer('(uint8[1] x = {201}, uint8[1] n = {1}) => (y) {y = BitShift<direction = "LEFT">(x, n)}')
@formula("BitShift", ir.DataType.UINT8)
def shifted_byte(x: Term, count: Term, direction: str) -> Term | None:
    """A shifted byte stops at 255, and does not lose its high bits."""
    if direction != "LEFT":
        return None
    return x * x.like([2**bits % 256 for bits in range(256)]).apply("Gather", count.to(INT32))


@workaround(">=2026.5", Step.FORMULAS, upstream="https://github.com/openvinotoolkit/openvino/issues/35798")
@reproducer("(int8[1] x = {100}) => (y) {y = Mul(x, x)}")
@formula("Add Mul Sub", *_SHORT)
def wrapping_around(a: Term, b: Term) -> Term:
    """8-bit and 16-bit integers stop at the ends of their range, and do not wrap around."""
    return as_it_stands(a.to(INT32), b.to(INT32)).to(a.dtype)


@workaround(">=2026.5", Step.FORMULAS)
@reproducer("(int32[1] x = {70000}) => (y) {short = Cast<to = 5>(x) y = Cast<to = 6>(short)}")
@formula("Cast", INT32, INT64, when=lambda node: node.outputs[0].dtype in _SHORT)
def wrap_short_casts(x: Term, to: int, **_: Any) -> Term:
    """A Cast to a short integer may not wrap around. One to int16 and back again does nothing."""
    return common.wrapped(x, to)


@workaround(">=2026.5", Step.FORMULAS)
@reproducer("(float[2, 3] x, int64[1, 2] i = {1, 0}) => (y) {y = GatherElements(x, i)}")
@formula("GatherElements", *ir.DataType)
def crop_to_indices(x: Term, indices: Term, axis: int = 0) -> Term | None:
    """GatherElements does not load if its indices are shorter than x on another axis."""
    own, wanted = x.value.shape, indices.value.shape
    if own is None or wanted is None:
        return None
    if not (axes := [i for i in range(len(own)) if i != axis % len(own) and own[i] != wanted[i]]):
        return None
    for other in axes:
        # By a Gather, since the runtime may drop a Slice here.
        length = indices.along("Shape").along("Gather", other).value
        x = x.along("Gather", x.add("Range", 0, length, 1), axis=other)
    return as_it_stands(x, indices, axis=axis)


@workaround(">=2026.5", Step.FORMULAS)
@reproducer("(float[2] x = {-inf, -inf}) => (y) {y = ReduceMax(x)}")
@formula("ReduceMax ReduceMin", FLOAT)
def reaching_infinity(x: Term, *axes: Term, **attributes: Any) -> Term:
    """They give the largest finite number for an infinity. Halving leaves only an infinity at the edge of the range."""
    edge = float(FLOAT.max) * (-1 if x.add.anchor.op_type == "ReduceMax" else 1)
    only_infinite = as_it_stands(x * 0.5, *axes, **attributes).equals(edge)
    return as_it_stands(x, *axes, **attributes).unless(only_infinite, edge * math.inf)


@workaround(">=2026.5", Step.FORMULAS)
@reproducer("""<ir_version: 9, opset_import: ["": 19]>
    g (float[3] x) => (y) <int64[2] ends = {1, 1}> {y = Pad<mode = "wrap">(x, ends)}""")
@formula("Pad", *ir.DataType)
def circular_pad(x: Term, pads: Term, *others: Term, mode: str = "constant") -> Term | None:
    """A circular Pad does not load. One of every axis becomes a Gather along each axis that grows."""
    ends = constant_of(pads.value, most=64)
    if mode != "wrap" or ends is None or len(others) > 1:
        return None
    for axis, (before, after) in enumerate(ends.reshape(2, -1).T.tolist()):
        if before or after:
            length = x.along("Shape").along("Gather", axis)
            places = length.like(-before).apply("Range", length + after, 1)
            x = x.apply("Gather", places.unless(places > length - 1, places - length), axis=axis)
    return x


IN_COMMON = (
    common.build_empty_results(">=2026.5", Step.NODES),
    common.raise_subnormal_floors(">=2026.5", Step.FORMULAS),  # Div takes their reciprocal, which is infinite.
    common.keep_nan_in_clips(">=2026.5", Step.FORMULAS),
    common.keep_nan(">=2026.5", Step.FORMULAS, upstream="https://github.com/openvinotoolkit/openvino/issues/35839"),
)
