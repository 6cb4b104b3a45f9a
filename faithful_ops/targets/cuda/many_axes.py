"""Nodes on more than 8 axes. There Slice writes nothing, and Transpose, Pad, reductions and broadcasts fail."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from faithful_ops.onnx.editing import Inserter, all_nodes
from faithful_ops.onnx.reductions import REDUCTIONS, integers_at, reduced_axes
from faithful_ops.onnx.sizes import Size
from faithful_ops.targets.workaround import EVERY_TARGET, Step, reproducer, workaround

MOST_AXES = 8
_BROADCASTS = (
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater", "GreaterOrEqual",
    "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor",
)  # fmt: skip


class _Merging:
    """Runs one node on its operands with neighbouring axes merged, where they have one label that is not None."""

    def __init__(self, add: Inserter, labels: Sequence[Hashable]) -> None:
        self.add, self.rank = add, len(labels)
        runs = itertools.groupby(range(self.rank), lambda axis: (axis,) if labels[axis] is None else labels[axis])
        self.groups = [list(axes) for _, axes in runs]

    def place(self, axis: int) -> int:
        return next(index for index, group in enumerate(self.groups) if axis % self.rank in group)

    def shape(self, sizes: Sequence[Size]) -> ir.Value | list[int]:
        if len(static := [size for size in sizes if isinstance(size, int)]) == len(sizes):
            return static
        return self.add("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def merged_shape(self, sizes: Sequence[Size]) -> ir.Value | list[int]:
        sizes = [*[1] * (self.rank - len(sizes)), *sizes]
        shapes = (self.shape([sizes[axis] for axis in group]) for group in self.groups)
        return self.shape([math.prod(x) if isinstance(x, list) else self.add("ReduceProd", x) for x in shapes])

    def merge(self, x: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        return self.add("Reshape", x, self.merged_shape(sizes), allowzero=1)

    def restore(self, result: ir.Value, sizes: Sequence[Size | None]) -> ir.Value:
        """A size that is None is that of the result's axis."""
        shape = self.add("Shape", result)
        known = [self.add("Gather", shape, [self.place(i)]) if size is None else size for i, size in enumerate(sizes)]
        return self.add("Reshape", result, self.shape(known), allowzero=1)


def _sizes(add: Inserter, x: ir.Value) -> list[Size]:
    shape = add("Shape", x)
    return [size if isinstance(size, int) else add("Gather", shape, [i]) for i, size in enumerate(x.shape or ())]


def _around(add: Inserter, axes: Sequence[int], rank: int) -> _Merging:
    touched = {axis % rank for axis in axes}
    return _Merging(add, [None if axis in touched else "rest" for axis in range(rank)])


def _without(sizes: Sequence[Size], axes: Sequence[int]) -> list[Size | None]:
    return [None if i in axes or i - len(sizes) in axes else size for i, size in enumerate(sizes)]


def _slice(node: ir.Node, add: Inserter, x: ir.Value, sizes: list[Size]) -> ir.Value | None:
    starts, (ends, steps) = node.inputs[1], (node.inputs[i] if i < len(node.inputs) else None for i in (2, 4))
    if (axes := integers_at(node, 3)) == [] and starts is not None and starts.shape and starts.shape.is_static():
        axes = list(range(starts.shape.numpy()[0]))
    for index, axis in enumerate(axes or ()):
        merging = _around(add, [axis], len(sizes))
        start, end, *step = (add("Gather", bound, [index]) for bound in (starts, ends, steps) if bound is not None)
        part = add("Slice", merging.merge(x, sizes), start, end, add("CastLike", [merging.place(axis)], start), *step)
        sizes[axis] = add("Gather", add("Shape", part), [merging.place(axis)])
        x = merging.restore(part, sizes)
    return x if axes else None


def _runs(perm: Sequence[int]) -> list[list[int]]:
    """The stretches of a permutation that stay together."""
    return [[axis for _, axis in run] for _, run in itertools.groupby(enumerate(perm), lambda pair: pair[1] - pair[0])]


def _transpose(node: ir.Node, add: Inserter, x: ir.Value, sizes: list[Size]) -> ir.Value:
    order = list(range(len(sizes)))
    runs = _runs(node.attributes.get_ints("perm") or order[::-1])
    # Taking three runs out leaves four between them, and one in front that is in its place.
    for count in range(3, len(runs) + 3, 3) if len(runs) > MOST_AXES else [len(runs)]:
        placed = [axis for run in runs[:count] for axis in run]
        after = placed + [axis for axis in order if axis not in placed]
        moved = _runs([order.index(axis) for axis in after])
        merging = _Merging(add, [next(run[0] for run in moved if i in run) for i in range(len(order))])
        x = merging.merge(x, [sizes[axis] for axis in order])
        x, order = add("Transpose", x, perm=[merging.place(run[0]) for run in moved]), after
    return merging.restore(x, [sizes[axis] for axis in order])


def _reduce(node: ir.Node, add: Inserter, x: ir.Value, sizes: list[Size]) -> ir.Value | None:
    if (given := reduced_axes(node)) is None:
        return None
    axes = [axis % len(sizes) for axis in given] or list(range(len(sizes)))
    merging = _Merging(add, [axis in axes for axis in range(len(sizes))])
    places = sorted({merging.place(axis) for axis in axes})
    attributes: dict[str, Any] = {**node.attributes, "keepdims": 1}
    if node.op_type.startswith("Arg"):
        attributes["axis"], places = places[0], []
    elif "axes" in attributes or (not given and node.graph.opset_imports.get("", 18) < 18):  # type: ignore[union-attr]
        attributes["axes"], places = places, []
    result = add(node.op_type, merging.merge(x, sizes), *[places][: bool(places)], **attributes)
    keep = node.attributes.get_int("keepdims", 1)
    return merging.restore(result, [1 if i in axes else size for i, size in enumerate(sizes) if keep or i not in axes])


def _pad(node: ir.Node, add: Inserter, x: ir.Value, sizes: list[Size]) -> ir.Value | None:
    pads, axes = integers_at(node, 1), integers_at(node, 3)
    if pads is None or axes is None:
        return None
    axes = axes or list(range(len(sizes)))
    padded = {axis: ends for axis, *ends in zip(axes, pads, pads[len(axes) :], strict=False) if any(ends)}
    merging = _around(add, list(padded), len(sizes))
    by_place = {merging.place(axis): ends for axis, ends in padded.items()}
    pads = [by_place.get(place, (0, 0))[side] for side in (0, 1) for place in range(len(merging.groups))]
    result = add("Pad", merging.merge(x, sizes), pads, *node.inputs[2:3], **node.attributes)
    return merging.restore(result, _without(sizes, list(padded)))


def _broadcast_labels(shapes: Sequence[Sequence[Any]], rank: int) -> list[Hashable]:
    """Which operands are repeated along each axis. Two dynamic sizes could differ, unless they have one name."""
    labels: list[Hashable] = []
    for axis in range(-rank, 0):
        sizes = [shape[axis] if len(shape) >= -axis else 1 for shape in shapes]
        full = [size if isinstance(size, int) else size.value or object() for size in sizes if size != 1]
        if not full and labels:
            labels.append(labels[-1])
        else:
            labels.append(None if len(set(full)) > 1 else tuple(size == 1 for size in sizes))
    return labels


def _broadcast(node: ir.Node, rank: int) -> None:
    operands = [x for x in node.inputs if x is not None and x.shape is not None]
    shapes, add = [list(x.shape or ()) for x in operands], Inserter(node)
    if len(operands) < len(node.inputs) or len({str(shape) for shape in shapes if shape}) == 1:
        return
    labels = _broadcast_labels(shapes, rank)
    merging, sizes = _Merging(add, labels), [_sizes(add, x) for x in operands]
    if len(merging.groups) <= MOST_AXES:
        result = add(node.op_type, *map(merging.merge, operands, sizes), **node.attributes)
        along = [[own[axis] for own in sizes if len(own) >= -axis and own[axis] != 1] for axis in range(-rank, 0)]
        known = [None if label is None else (full or [1])[0] for label, full in zip(labels, along, strict=True)]
        add.replace(merging.restore(result, known))


def _expand(node: ir.Node, add: Inserter, x: ir.Value, sizes: list[Size]) -> ir.Value | None:
    result, wanted = node.outputs[0].shape, node.inputs[1]
    if result is None or x.shape is None or wanted is None or wanted.shape != ir.Shape([len(result)]):
        return None
    merging = _Merging(add, _broadcast_labels([list(x.shape), list(result)], len(result)))
    own = merging.shape([*[1] * (len(result) - len(sizes)), *sizes])
    full = add("Where", add("Equal", own, 1), wanted, own)
    grown: list[Size] = [size if isinstance(size, int) else add("Gather", full, [i]) for i, size in enumerate(result)]
    return merging.restore(add("Expand", merging.merge(x, sizes), merging.merged_shape(grown)), grown)


_ON_ONE_TENSOR: dict[str, Callable[[ir.Node, Inserter, ir.Value, list[Size]], ir.Value | None]] = {
    "Expand": _expand,
    "Pad": _pad,
    "Slice": _slice,
    "Transpose": _transpose,
    **dict.fromkeys((*REDUCTIONS, "ArgMax", "ArgMin"), _reduce),
}
_LIMITED = {*_ON_ONE_TENSOR, *_BROADCASTS, "GatherElements", "ScatterElements", "Tile", "TopK"}


def _rank(node: ir.Node) -> int:
    return max((len(x.shape) for x in (*node.inputs, *node.outputs) if x is not None and x.shape), default=0)


def has_too_many_axes(node: ir.Node) -> bool:
    """Whether this node fails, or gives nonsense, on the provider."""
    if node.domain != "" or node.op_type not in _LIMITED or _rank(node) <= MOST_AXES:
        return False
    return node.op_type not in _BROADCASTS or len({str(x.shape) for x in node.inputs if x and x.shape}) > 1


@workaround(">=1.32", Step.NODES, also=EVERY_TARGET)
@reproducer("(float[2, 1, 1, 1, 1, 1, 1, 1, 2] x) => (y) <int64[1] a = {0}, int64[1] b = {1}> {y = Slice(x, a, b)}")
def merge_axes(model: ir.Model) -> None:
    """Put Reshapes around a node on more than 8 axes, which merge the axes that it treats alike."""
    # A kernel may add an axis inside, where the shapes are not known yet.
    if all(_rank(node) < MOST_AXES for node in all_nodes(model)):
        return
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in filter(has_too_many_axes, all_nodes(model)):
        x, add = node.inputs[0], Inserter(node)
        if node.op_type in _BROADCASTS:
            _broadcast(node, _rank(node))
        elif x is not None and x.shape is not None and (rewrite := _ON_ONE_TENSOR.get(node.op_type)):
            result = rewrite(node, add, x, _sizes(add, x))
            if result is not None:
                add.replace(result)
