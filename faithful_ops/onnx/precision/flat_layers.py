"""Fewer reshapes around a half-precision linear layer, which is a Gemm on rows so that it rounds once.

Before: Flatten(Gelu(Reshape(Gemm(x)))), or Reshape(Reshape(Gemm(x))). After: Gelu(Gemm(x)), or Reshape(Gemm(x)).
"""

import onnx_ir as ir

from faithful_ops.onnx.context import context
from faithful_ops.onnx.editing import Inserter, at_each, constant_of
from faithful_ops.onnx.graph import HALF_TYPES
from faithful_ops.onnx.patterns import made_by, operand_of

_ACTIVATIONS = ("Gelu", "Relu", "Sigmoid", "Tanh")


def _width(value: ir.Value | None) -> int | None:
    return width if value is not None and value.shape and isinstance(width := value.shape[-1], int) else None


def _rows_behind(value: ir.Value | None) -> ir.Value | None:
    """The result of a Gemm that `value` is a view of, with the same last axis."""
    rows = operand_of(value, "Reshape")
    gemm = made_by(rows, "Gemm", past=())
    if gemm is None or (weight := gemm.inputs[1]) is None or not weight.shape:
        return None
    return rows if weight.shape[1 - gemm.attributes.get_int("transB", 0)] == _width(value) else None


def _skip_inner_reshape(node: ir.Node) -> None:
    shape = constant_of(node.inputs[1], most=64)
    copies_no_size = node.attributes.get_int("allowzero") or (shape is not None and shape.all())
    if copies_no_size and (rows := _rows_behind(node.inputs[0])):
        node.replace_input_with(0, rows)


def _read_shape_from_inputs(node: ir.Node, x: ir.Value) -> None:
    """A layer asks for the shape of its input, which would keep that view alive. The model's inputs tell it too."""
    if x.shape is None or node.graph is None or operand_of(x, "Reshape", *_ACTIVATIONS) is None:
        return
    sizes = list(x.shape)[node.attributes.get_int("start") : node.attributes.get_int("end")]
    places = {str(size): (given, axis) for given in node.graph.inputs for axis, size in enumerate(given.shape or ())}
    if sizes and all(isinstance(size, int) or (size.value and str(size) in places) for size in sizes):
        add = Inserter(node)

        def read(given: ir.Value, axis: int) -> ir.Value:
            return add("Shape", given, start=axis, end=axis + 1)

        add.replace(add("Concat", *([n] if isinstance(n, int) else read(*places[str(n)]) for n in sizes), axis=0))


@at_each("Flatten", "Reshape", "Shape")
def keep_layers_flat(node: ir.Node) -> None:
    x, add = node.inputs[0], Inserter(node)
    if x is None or x.dtype not in HALF_TYPES or not context().target.half_ops:
        return
    if node.op_type == "Shape":
        _read_shape_from_inputs(node, x)
    elif node.op_type == "Reshape":
        _skip_inner_reshape(node)
    elif node.attributes.get_int("axis") != -1 or not (width := _width(x)):
        return
    elif (rows := _rows_behind(operand_of(x, *_ACTIVATIONS))) and (activation := x.producer()):
        add.replace(add(activation.op_type, rows, **activation.attributes))
    elif source := operand_of(x, "Reshape"):
        add.replace(add("Reshape", source, [-1, width]))
