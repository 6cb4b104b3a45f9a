"""Which nodes of a graph must be on CUDA."""

import copy
import fnmatch
from collections.abc import Iterator

import onnx

# The only ops on the data path that may run on the CPU, and in which cases.
EXCEPTIONS = {
    "DFT": "*",  # CUDA has none, and only a transform of dynamic length uses it.
    "MatMul": "addmm/integers",  # CUDA has no integer product, in PyTorch either.
    "ArgMax": "math/amax",  # Of integers, which CUDA's kernel does not take. A float would lose their low bits.
    "ArgMin": "math/amin",
    # The stock translation of a split into chunks of dynamic size, and what reads its result.
    **dict.fromkeys(("SplitToSequence", "SequenceAt", "Mul"), "rewrite/dynamic-split"),
}


def data_nodes(graph: onnx.GraphProto, data: set[str]) -> Iterator[onnx.NodeProto]:
    """The nodes that read the values of the model's inputs. Work on shapes belongs on the CPU."""
    for node in graph.node:
        subgraphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for subgraph in subgraphs:
            yield from data_nodes(subgraph, data | {value.name for value in subgraph.input[2:]})
        if subgraphs or (node.op_type not in ("Shape", "Size") and data.intersection(node.input)):
            data.update(node.output)
            yield node


def behind_a_layer(model: onnx.ModelProto) -> onnx.ModelProto:
    """Put a node after each input. The runtime keeps a node on the CPU if it reads only inputs and sizes."""
    model = copy.deepcopy(model)
    for value in model.graph.input:
        outer = f"{value.name}.outer"
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [outer], [value.name], outer))
        value.name = outer
    return model


def misplaced(name: str, model: onnx.ModelProto, on_cpu: list[tuple[str, str]]) -> set[str]:
    """The op types that the CPU runs on data, exceptions aside."""
    data = {node.name for node in data_nodes(model.graph, {value.name for value in model.graph.input})}
    return {op for node, op in on_cpu if node in data and not fnmatch.fnmatch(name, EXCEPTIONS.get(op, ""))}
