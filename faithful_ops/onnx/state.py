"""What a file records of its state: the last inputs and outputs, and the first values."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from faithful_ops.onnx.names import name_values

_KEY = "faithful_ops.state"


@dataclass(frozen=True)
class State:
    buffer: str
    input: str
    output: str
    first: np.ndarray


def write_state(model: ir.Model, buffers: Mapping[str, ir.TensorProtocol]) -> None:
    """An initializer would make the input optional, and a run that forgot it would be wrong with no error."""
    graph, items = model.graph, []
    ports = {value.name for value in (*graph.inputs, *graph.outputs)}
    for k, (buffer, first) in enumerate(buffers.items(), -len(buffers)):
        name = buffer
        while not ports.isdisjoint((name, f"{name}.next")):
            name += "_state"
        ports.add(name)
        graph.inputs[k].name, graph.outputs[k].name = name, f"{name}.next"
        packed = base64.b64encode(zlib.compress(ir.serde.serialize_tensor(first).SerializeToString())).decode()
        items.append({"buffer": buffer, "input": name, "output": f"{name}.next", "first": packed})
    if items:
        name_values(model)  # A value inside the graph may have a buffer's name too.
        model.metadata_props[_KEY] = json.dumps(items)


def state_in(metadata: Mapping[str, str]) -> list[State]:
    """In the order of the inputs."""

    def unpacked(text: str) -> np.ndarray:
        return onnx.numpy_helper.to_array(onnx.load_tensor_from_string(zlib.decompress(base64.b64decode(text)))).copy()

    return [State(**item | {"first": unpacked(item["first"])}) for item in json.loads(metadata.get(_KEY, "[]"))]
