"""The real and imaginary parts around a transform. Interleaving them, or padding, costs a stage, so it is avoided.

What comes before a transform is in the graph already, and is looked through here. What comes after is not,
so the result carries a way to build it again, which `pointwise_fusion.py` uses.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from faithful_ops.onnx.graph import op, rank_of, shape_of
from faithful_ops.onnx.patterns import made_by

Parts = list[ir.Value]
"""One tensor, or the real and imaginary parts of a complex one."""

Finish = Callable[[ir.Value, ir.Value], list[ir.Value]]
"""A pointwise function from the parts of a spectrum to real tensors, which are then the results in its place."""
_COPIES = ("Identity",)


def apart(re: ir.Value, im: ir.Value) -> Parts:
    """The `Finish` that does nothing more."""
    return [re, im]


def unpacked(x: ir.Value, is_complex: bool) -> Parts:
    return [op.Squeeze(part, [-1]) for part in op.Split(x, axis=-1, num_outputs=2)] if is_complex else [x]


def packed(x: Parts) -> ir.Value:
    return op.Concat(*(op.Unsqueeze(part, [-1]) for part in x), axis=-1) if len(x) == 2 else x[0]


def multiplied(a: Parts, b: Parts) -> Parts:
    if len(a) == 1 or len(b) == 1:
        return [op.Mul(x, y) for x in a for y in b]
    return [op.Sub(op.Mul(a[0], b[0]), op.Mul(a[1], b[1])), op.Add(op.Mul(a[0], b[1]), op.Mul(a[1], b[0]))]


def _items(x: ir.Value | None) -> list[float] | None:
    tensor = None if x is None or x.producer() is None else ir.convenience.get_const_tensor(x)
    return None if tensor is None else tensor.numpy().ravel().tolist()


def as_held(z: ir.Value) -> Parts:
    """The two parts that the pair z was just made from, or else z."""
    last_axis, joined = ([-1], [rank_of(z) - 1]), made_by(z, "Concat", past=_COPIES)
    if joined is None or [joined.attributes.get_int("axis")] not in last_axis:
        return [z]
    nodes = [made_by(x, "Unsqueeze", past=_COPIES) for x in joined.inputs]
    parts = [node.inputs[0] for node in nodes if node is not None and _items(node.inputs[1]) in last_axis]
    known = [x for x in parts if x is not None and x.shape is not None and x.dtype == z.dtype]
    return known if len(known) == len(nodes) == 2 else [z]


def unpadded(x: ir.Value, axis: int) -> ir.Value:
    """x without the zeros that were just appended to a static axis, as `n=` does."""
    node = made_by(x, "Pad", past=_COPIES)
    if node is None or node.attributes.get_string("mode", "constant") != "constant":
        return x
    source, pads, value, axes = (*node.inputs, None, None)[:4]
    if source is None or source.shape is None or axes is not None or (value is not None and _items(value) != [0]):
        return x
    given, n = source.shape[axis], shape_of(x)[axis]
    if not (isinstance(given, int) and isinstance(n, int) and 0 < given < n):
        return x
    return source if _items(pads) == [(n - given) * (k == rank_of(x) + axis) for k in range(2 * rank_of(x))] else x


def rebuildable(build: Callable[[Finish | None], Parts], sources: Sequence[ir.Value], is_complex: bool) -> ir.Value:
    """The result of `build(None)`, which is computed from `sources`. Only a complex one is ever given a `Finish`."""
    (result,) = build(None)
    result.meta["transform"] = build, sources, is_complex
    return result
