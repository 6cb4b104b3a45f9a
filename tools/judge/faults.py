"""The faults that can be planted in a file, each at one node."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

_SWAPS = {
    "Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "Relu": "Abs", "Sigmoid": "Tanh", "Tanh": "Sigmoid",
    "Sin": "Cos", "Cos": "Sin", "Exp": "Softplus", "Log": "Sqrt", "Sqrt": "Abs", "Softmax": "LogSoftmax",
    "LogSoftmax": "Softmax", "ReduceMean": "ReduceSum", "ReduceSum": "ReduceMean", "Gelu": "Relu", "Max": "Min",
}  # fmt: skip


def _constant(model: onnx.ModelProto, name: str) -> np.ndarray | None:
    return next((numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == name), None)


def _set_input(model: onnx.ModelProto, node: onnx.NodeProto, position: int, value: np.ndarray) -> None:
    """A constant that other nodes read too stays as it is for them."""
    name = node.input[position]
    if sum(list(other.input).count(name) for other in model.graph.node) == 1:
        next(x for x in model.graph.initializer if x.name == name).CopyFrom(numpy_helper.from_array(value, name))
    else:
        model.graph.initializer.append(numpy_helper.from_array(value, "planted"))
        node.input[position] = "planted"


def dropped(model: onnx.ModelProto, node: onnx.NodeProto) -> bool:
    if len(node.output) != 1 or not node.input or node.op_type == "Identity":
        return False
    node.op_type = "Identity"
    del node.input[1:], node.attribute[:]
    return True


def swapped(model: onnx.ModelProto, node: onnx.NodeProto) -> bool:
    if node.op_type not in _SWAPS:
        return False
    if node.op_type == "Gelu":
        del node.attribute[:]
    node.op_type = _SWAPS[node.op_type]
    return True


def constant(model: onnx.ModelProto, node: onnx.NodeProto) -> bool:
    """A scalar or a weight is off by 0.1%."""
    for position, name in enumerate(node.input):
        if (value := _constant(model, name)) is not None and value.dtype.kind == "f":
            _set_input(model, node, position, np.asarray(value * 1.001, value.dtype))
            return True
    return False


def axis(model: onnx.ModelProto, node: onnx.NodeProto) -> bool:
    for attribute in node.attribute:
        if attribute.name == "axis":
            attribute.i += -1 if attribute.i else 1
            return True
        if attribute.name == "perm":
            attribute.ints[-2:] = attribute.ints[-2:][::-1]
            return True
    takes_axes = node.op_type.startswith("Reduce") or node.op_type == "CumSum"
    if not takes_axes or len(node.input) < 2 or (axes := _constant(model, node.input[1])) is None:
        return False
    _set_input(model, node, 1, np.asarray(axes - 1))
    return True


def zeros(model: onnx.ModelProto, node: onnx.NodeProto) -> bool:
    position, name = list(model.graph.node).index(node), node.output[0]
    node.output[0] = "planted"
    model.graph.node.insert(position + 1, helper.make_node("Sub", ["planted", "planted"], [name]))
    return True


def scaled(model: onnx.ModelProto, node: onnx.NodeProto, factor: float = 1.001) -> bool:
    position, name = list(model.graph.node).index(node), node.output[0]
    node.output[0] = "planted"
    model.graph.initializer.append(numpy_helper.from_array(np.array(factor, np.float32), "factor"))
    model.graph.node.insert(position + 1, helper.make_node("Mul", ["planted", "factor"], [name]))
    return True


FAINT = "result scaled faintly"
"""This one is tuned to move an output by 12 times the noise, which is just over the limit."""

FAULTS: dict[str, Callable[[onnx.ModelProto, onnx.NodeProto], bool]] = {
    "dropped op": dropped,
    "swapped op": swapped,
    "constant off by 0.1%": constant,
    "wrong axis": axis,
    "zeros": zeros,
    FAINT: scaled,
}
"""Each changes the file in place, and says whether it applies to this node."""
