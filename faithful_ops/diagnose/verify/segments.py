"""Cutting the nodes that compute one value out of an ONNX model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx
import torch

from faithful_ops.onnx.graph import onnx_type


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A Loop or an If also reads what its bodies name."""
    yield from node.input
    for graph in _subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from reads(inner)


def _element_type(dtype: torch.dtype) -> int:
    return int(onnx_type(dtype) or 0)


@dataclass(frozen=True)
class Segment:
    output: str
    inputs: list[str]
    nodes: list[int]
    weights: list[str]


class Cutter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, graph = model, model.graph
        self._producers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._types = {spec.name: spec for spec in (*graph.value_info, *graph.input, *graph.output)}
        self._casts = {(node.input[0], attribute.i): node.output[0] for node in graph.node if node.op_type == "Cast"
                       for attribute in node.attribute if attribute.name == "to"}  # fmt: skip

    def value_for(self, name: str, traced: torch.Tensor) -> str | None:
        """The value that stands for an FX node. The exporter gives it the node's name."""
        if name not in self._producers and name not in self._weights:
            return None
        wanted, spec = _element_type(traced.dtype), self._types.get(name)
        if spec is None:
            return name
        declared = spec.type.tensor_type
        if declared.HasField("shape") and len(declared.shape.dim) != traced.ndim + traced.is_complex():
            return None
        # The stock type promotion leaves the name on a float32 value, and casts that back.
        return name if declared.elem_type == wanted else self._casts.get((name, wanted))

    def segment(self, output: str, is_fed: Callable[[str], bool]) -> Segment:
        inputs, nodes, weights, seen, todo = [], set(), [], {output}, [output]
        while todo:
            name = todo.pop()
            if is_fed(name):
                inputs.append(name)
            elif name in self._weights:
                weights.append(name)
            elif name in self._producers:
                nodes.add(index := self._producers[name])
                new = set(reads(self.model.graph.node[index])) - seen
                seen |= new
                todo += sorted(new)
        return Segment(output, inputs, sorted(nodes), weights)

    def as_model(self, segment: Segment, inputs: Sequence[torch.Tensor]) -> onnx.ModelProto:
        model = onnx.ModelProto(
            ir_version=self.model.ir_version, opset_import=self.model.opset_import, functions=self.model.functions
        )
        graph = model.graph
        graph.name = "segment"
        graph.node.extend(self.model.graph.node[i] for i in segment.nodes)
        graph.initializer.extend(self._weights[name] for name in segment.weights)
        graph.input.extend(
            self._types.get(name) or onnx.helper.make_tensor_value_info(name, _element_type(t.dtype), t.shape)
            for name, t in zip(segment.inputs, inputs, strict=True)
        )
        made = [name for node in graph.node for name in node.output if name not in segment.inputs]
        graph.value_info.extend(self._types[name] for name in made if name in self._types)
        for node in graph.node:  # one of a node's outputs may be fed while another is needed
            node.output[:] = [f"{name} (unused)" if name in segment.inputs else name for name in node.output]
        result = segment.output
        if not segment.nodes:
            graph.node.append(onnx.helper.make_node("Identity", [result], [result := f"{result} (copy)"]))
        graph.output.add(name=result)
        return model
