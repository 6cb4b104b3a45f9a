"""Sums so long that in float32 they drift. Eager adds them up in a cascade, which does not."""

import math

import onnx_ir as ir

from faithful_ops.onnx.editing import Inserter, called_op, is_template
from faithful_ops.onnx.graph import DOUBLE, FLOAT, has_float64, typed
from faithful_ops.onnx.patterns import made_by
from faithful_ops.onnx.reductions import reduced_axes
from faithful_ops.onnx.terms import Term

_SUMS = ("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "Softmax")
# About so many terms of each kind are off by 1e-5. Small positive ones are lost against the total, all in one way.
_LONGEST_OF_MAGNITUDES, _LONGEST_OF_ROWS, _LONGEST_SOFTMAX = 2**15, 2**17, 2**18
_RUN = 2**8
_IS_STAGE = "faithful_ops.is_stage"


def _is_of_magnitudes(node: ir.Node) -> bool:
    term = made_by(node.inputs[0], "Abs", "Mul", "Pow", past=("Identity",))
    is_square = term is not None and (term.op_type != "Mul" or term.inputs[0] is term.inputs[1])
    return is_square or node.op_type in ("ReduceL1", "ReduceL2")


def _drifts(node: ir.Node, shape: ir.Shape) -> bool:
    axes = [node.attributes.get_int("axis", -1)] if node.op_type == "Softmax" else reduced_axes(node)
    if axes is None or not shape:
        return False
    axes = sorted(axis % len(shape) for axis in axes or range(len(shape)))
    lengths = [shape[axis] for axis in axes]
    fixed = math.prod(length for length in lengths if isinstance(length, int))
    if node.op_type == "Softmax":
        return fixed > _LONGEST_SOFTMAX
    if _is_of_magnitudes(node):
        # A size with no name is mostly a kernel's own, and no length of a signal.
        is_free = (isinstance(n, ir.SymbolicDim) and (n.value or "norm" in called_op(node)) for n in lengths)
        return fixed > _LONGEST_OF_MAGNITUDES or any(is_free)
    # Along the last axes a runtime keeps several totals side by side.
    return fixed > _LONGEST_OF_ROWS and axes[0] < len(shape) - len(axes)


def _in_two_stages(node: ir.Node, x: Term, shape: ir.Shape) -> Term:
    """The longest axis is filled up with zeros, and cut into runs that are summed first."""
    axes = [axis % len(shape) for axis in reduced_axes(node) or range(len(shape))]
    axis = max(axes, key=lambda k: size if isinstance(size := shape[k], int) else math.inf)
    length = x.along("Shape", start=axis, end=axis + 1)
    width = length.apply("Min", _RUN).apply("Max", 1)
    count = (length + width - 1) / width
    padded = x.along("Pad", length.like([0]).apply("Concat", count * width - length, axis=0).value, None, [axis])
    sizes = x.along("Shape", end=axis).apply("Concat", count, width, x.along("Shape", start=axis + 1), axis=0)
    inner = {"ReduceL1": "ReduceL1", "ReduceL2": "ReduceSumSquare"}.get(node.op_type, "ReduceSum")
    runs = padded.along("Reshape", sizes.value, allowzero=1).along(inner, [axis + 1], keepdims=0)
    total = runs.along("ReduceSum", axes, keepdims=node.attributes.get_int("keepdims", 1))
    if node.op_type == "ReduceMean":
        return total / x.along("Shape").along("Gather", axes).to(FLOAT).apply("ReduceProd", keepdims=0)
    return total.apply("Sqrt") if node.op_type == "ReduceL2" else total


def widen_long_sums(model: ir.Model) -> None:
    for node in list(model.graph):
        x = node.inputs[0] if node.domain == "" and node.op_type in _SUMS and not is_template(node) else None
        if x is None or x.dtype != FLOAT or x.shape is None or _IS_STAGE in node.meta or not _drifts(node, x.shape):
            continue
        add = Inserter(node, {**node.meta, _IS_STAGE: True})
        if has_float64():
            wide = typed(add("Cast", x, to=DOUBLE), DOUBLE, x.shape)
            add.replace(add("Cast", add(node.op_type, wide, *node.inputs[1:], **node.attributes), to=FLOAT))
        elif node.op_type != "Softmax" and model.opset_imports[""] >= 18:
            add.replace(_in_two_stages(node, Term(x, add), x.shape).value)
