"""Simple ops written with others, for a target that lacks them or gets them wrong. Each takes the node's inputs."""

import math
from typing import Any

import onnx_ir as ir

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.editing import constant_of
from faithful_ops.onnx.target import Fault
from faithful_ops.onnx.terms import Term

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32


def as_it_stands(*inputs: Term, **attributes: Any) -> Term:
    """The node's own op."""
    return inputs[0].apply(inputs[0].add.anchor.op_type, *inputs[1:], **attributes)


def _is_finite(x: Term) -> Term:
    return abs(x) < math.inf


def round_to_half(x: Term, half: ir.DataType) -> Term:
    """The float32 that a Cast to `half` and back would give."""
    if half == ir.DataType.FLOAT16:
        size = abs(x)
        normal = (x * math.inf).unless(size < 65520, x.leading(11))
        return ((x * 2.0**24).apply("Round") * 2.0**-24).unless(size > 2.0**-14, normal)
    # bfloat16 has float32's range, so the split needs room at both ends.
    large = abs(x) > 1
    scaled = x * x.like(2.0**32).unless(large, 2.0**-32)
    rounded = scaled.unless(_is_finite(x) & (abs(x) > 0), scaled.leading(8))
    if not target_suffers(Fault.FLUSHES_SUBNORMALS):
        rounded = ((scaled * 2.0**101).apply("Round") * 2.0**-101).unless(abs(scaled) > 2.0**-94, rounded)
    return rounded * x.like(2.0**-32).unless(large, 2.0**32)


def _rest(a: Term, quotient: Term, b: Term) -> Term:
    """a - quotient * b without rounding, for a quotient near a / b. Each product is of two 12-bit parts."""
    high_q, high_b = quotient.leading(12), b.leading(12)
    low_q, low_b = quotient - high_q, b - high_b
    return a - high_q * high_b - high_q * low_b - low_q * high_b - low_q * low_b


def true_quotient(a: Term, b: Term) -> Term:
    """One step of Newton's method mends the last bit."""
    near = a / b
    step = _rest(a, near, b) / b
    return near.unless(_is_finite(step) & (abs(step) > 0), near + step)


def float_remainder(a: Term, b: Term, **_: Any) -> Term:
    """C's fmod. Each round takes 21 bits off the quotient, so one past 2^63 gives NaN."""
    # The split overflows near the largest float, so large operands are scaled down. That is exact.
    large = (abs(a) > 2.0**100) & (abs(b) > 2.0**-60)
    scale = a.like(1).unless(large, 2.0**-32)
    rest, unit = abs(a) * scale, abs(b) * scale
    for _round in range(3):
        rest = _rest(rest, (rest / unit + 0.5).apply("Floor"), unit)
    rest = rest.unless(rest < 0, rest + unit)
    size = a.like(math.nan).unless((rest < unit) & ~(rest < 0), rest * a.like(1).unless(large, 2.0**32))
    small = abs(a) < abs(b)
    return abs(size).unless(small, abs(a)) * sign(a)


def running_sum(x: Term, axis: Term, **attributes: Any) -> Term:
    """A CumSum that does not drift. The terms' high parts lie on a grid so coarse that their sums are exact."""
    shift = abs(x).apply("ReduceSum", axis.to(ir.DataType.INT64).along("Reshape", [1])) * 4
    shift = x.like(0).unless(_is_finite(shift), shift)
    high = x + shift - shift
    low = x.like(0).unless(_is_finite(x), x - high)
    return high.apply("CumSum", axis, **attributes) + low.apply("CumSum", axis, **attributes)


def nearest_whole(x: Term) -> Term:
    """Adding 2^23 rounds to even. The other operand is not a constant, so no optimiser cancels the two steps."""
    size = abs(x)
    shift = x.like(0).unless(size < 2.0**23, 2.0**23)
    return (size + shift - shift) * sign(x)


def sign(x: Term) -> Term:
    return x.unless(x > 0, 1).unless(x < 0, -1)


def is_infinite(x: Term, detect_negative: int = 1, detect_positive: int = 1) -> Term:
    if detect_negative and detect_positive:
        return abs(x).equals(math.inf)
    return x.equals(-math.inf if detect_negative else math.inf if detect_positive else math.nan)


def total(first: Term, *others: Term) -> Term:
    """A Sum is there because an Add of a tiny constant would be deleted. A Sub from that constant is not."""
    for other in others:
        first = other - first.apply("Neg")
    return first


def cube(x: Term, exponent: Term) -> Term | None:
    power = constant_of(exponent.value, most=1)
    if power is None or power.ndim or power.item() != 3:
        return None
    return x * x * x


def nan_for_no_weight(x: Term, axis: int = -1) -> Term:
    """The weights add up to 1, or to 0 if all the items are -inf."""
    weights = as_it_stands(x, axis=axis)
    return weights / weights.along("ReduceSum", [axis])


def log_softmax(x: Term, axis: int = -1) -> Term | None:
    if x.add.anchor.graph.opset_imports.get("", 18) < 18:  # type: ignore[union-attr]
        return None
    shifted = x - x.along("ReduceMax", [axis])
    return shifted - shifted.apply("Exp").along("ReduceSum", [axis]).apply("Log")


def slice_by_gather(x: Term, *bounds: Term) -> Term | None:
    """The positions are sliced in place of the items. They depend on sizes only."""
    axes = constant_of(bounds[2].value, most=64) if len(bounds) > 2 else None
    for index, axis in enumerate(() if axes is None else axes.tolist()):
        start, end, _, *step = (bound.along("Gather", [index]) for bound in bounds)
        length = x.along("Shape").along("Gather", axis)
        places = length.like(0).apply("Range", length, 1).apply("Slice", start, end, start * 0, *step)
        x = x.apply("Gather", places, axis=axis)
    return None if axes is None else x


def circular_pad(x: Term, pads: Term, *others: Term, mode: str = "constant") -> Term | None:
    """A circular Pad of every axis, as a Gather along each one that grows."""
    ends = constant_of(pads.value, most=64)
    if mode != "wrap" or ends is None or len(others) > 1:
        return None
    for axis, (before, after) in enumerate(ends.reshape(2, -1).T.tolist()):
        if before or after:
            length = x.along("Shape").along("Gather", axis)
            places = length.like(-before).apply("Range", length + after, 1)
            x = x.apply("Gather", places.unless(places > length - 1, places - length), axis=axis)
    return x


def through_integers(*inputs: Term, **attributes: Any) -> Term | None:
    """For an op on booleans."""
    if len(inputs[0].add.anchor.outputs) > 1:
        return None
    numbers = (x.to(INT32) if x.dtype == ir.DataType.BOOL else x for x in inputs)
    return as_it_stands(*numbers, **attributes).to(ir.DataType.BOOL)


def keeping_nan(*inputs: Term, **attributes: Any) -> Term:
    result = as_it_stands(*inputs, **attributes)
    for x in inputs:
        if (array := constant_of(x.value, most=1)) is None or (array != array).any():
            result = result.unless(~x.equals(x), x)
    return result


def with_normal_floor(x: Term, *bounds: Term) -> Term | None:
    """A subnormal floor is there to keep a divisor from zero, and would itself count as zero."""
    floor, tiny = constant_of(bounds[0].value, most=1) if bounds else None, 2.0**-126
    is_subnormal = floor is not None and ((floor > 0) & (floor < tiny)).any()
    return as_it_stands(x, x.like(tiny), *bounds[1:]) if is_subnormal else None


def kept_apart(*inputs: Term) -> Term:
    """A LeakyRelu of slope 1 changes nothing, and no optimiser looks through it."""
    return as_it_stands(*(x.apply("LeakyRelu", alpha=1.0) if constant_of(x.value, 1) is None else x for x in inputs))


def reaching_infinity(x: Term, *axes: Term, **attributes: Any) -> Term:
    """Halving leaves only an infinity at the edge of the range."""
    edge = float(FLOAT.max) * (-1 if x.add.anchor.op_type == "ReduceMax" else 1)
    only_infinite = as_it_stands(x * 0.5, *axes, **attributes).equals(edge)
    return as_it_stands(x, *axes, **attributes).unless(only_infinite, edge * math.inf)


def wrapped(x: Term, to: int, **_: Any) -> Term:
    """An integer's low bits, as a shorter integer."""
    short = ir.DataType(to)
    lowest, mask = int(short.min), 2**short.bitwidth - 1
    return ((x.apply("BitwiseAnd", mask) - lowest).apply("BitwiseAnd", mask) + lowest).to(short)


def wrapping_around(a: Term, b: Term) -> Term:
    return as_it_stands(a.to(INT32), b.to(INT32)).to(a.dtype)


def shifted_byte(x: Term, count: Term, direction: str) -> Term | None:
    if direction != "LEFT":
        return None
    return x * x.like([2**bits % 256 for bits in range(256)]).apply("Gather", count.to(INT32))


def cropped(x: Term, indices: Term, axis: int = 0) -> Term | None:
    """Along the other axes, only as much of x is read as there are indices."""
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


def from_the_front(x: Term, indices: Term, batch_dims: int = 0) -> Term:
    """A GatherND whose negative indices have their axis's length added."""
    ends = indices.along("Shape", start=-1) + batch_dims
    lengths = x.along("Shape").along("Slice", [batch_dims], ends.value)
    return as_it_stands(x, indices + (indices < 0).to(indices.dtype) * lengths, batch_dims=batch_dims)


def kept_from_factors(*inputs: Term, **attributes: Any) -> Term:
    """As in `kept_apart`, but after the node."""
    return as_it_stands(*inputs, **attributes).apply("LeakyRelu", alpha=1.0)


def integer_quotient(a: Term, b: Term) -> Term:
    """The first quotient is off by at most 2^8. What it leaves over is small enough to divide well."""
    near = a / b
    near = near + (a - near * b) / b
    rest, step = a - near * b, a.like(1).unless((a < 0).apply("Xor", b < 0), -1)
    overshot = (rest < 0).apply("Xor", a < 0) & ~rest.equals(0)
    return near.unless(overshot, near - step)


def integer_remainder(a: Term, b: Term, fmod: int = 0) -> Term:
    rest = a - a / b * b
    return rest if fmod else rest.unless((rest < 0).apply("Xor", b < 0) & ~rest.equals(0), rest + b)
