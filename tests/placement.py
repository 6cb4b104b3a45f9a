"""Which nodes of a graph must be on CUDA."""

import copy
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import onnx

from tools import cuda_assignments
from tools.cuda_stubs import build_stubs

# The only ops on the data path that may run on the CPU, and in which cases.
EXCEPTIONS = {
    "DFT": "*",  # CUDA has none, and only a transform of dynamic length uses it.
    "Unique": "edges/unique-slices",
    "Det": "linalg/determinant*",  # Only the default file has it.
    # CUDA has no integer product, in PyTorch either.
    "MatMul": "*integer*",
    "Einsum": "missing/einsum-int64*",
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


def _name_apart(graph: onnx.GraphProto, prefix: str = "") -> None:
    """The runtime reports nodes by name, and a subgraph may reuse the name of a node outside it."""
    for number, node in enumerate(graph.node):
        node.name = f"{prefix}{number}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _name_apart(attribute.g, f"{node.name}.{attribute.name}.")


def behind_a_layer(model: onnx.ModelProto) -> onnx.ModelProto:
    """Put a node after each input. The runtime keeps a node on the CPU if it reads only inputs and sizes."""
    model = copy.deepcopy(model)
    _name_apart(model.graph)
    for value in model.graph.input:
        outer = f"{value.name}.outer"
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [outer], [value.name], outer))
        value.name = outer
    return model


def misplaced(name: str, model: onnx.ModelProto, on_cpu: list[tuple[str, str]]) -> set[str]:
    """The op types that the CPU runs on data, exceptions aside."""
    data = {node.name for node in data_nodes(model.graph, {value.name for value in model.graph.input})}
    return {op for node, op in on_cpu if node in data and not fnmatch.fnmatch(name, EXCEPTIONS.get(op, ""))}


class Placer:
    """Asks the onnxruntime-gpu wheel in a folder. That takes a second process, since this one has the CPU wheel."""

    def __init__(self, wheel: Path) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        build_stubs(wheel / "onnxruntime/capi/libonnxruntime_providers_cuda.so", Path(self._scratch.name))
        environment = {**os.environ, "PYTHONPATH": str(wheel), "LD_LIBRARY_PATH": self._scratch.name}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, cuda_assignments.__file__], env=environment, **pipes)
        weakref.finalize(self, self._process.communicate)

    def problem(self, name: str, model: onnx.ModelProto) -> str | list[str]:
        """Why a row's file does not load, or the op types that the CPU runs on its data."""
        onnx.save(model := behind_a_layer(model), file := Path(self._scratch.name, "model.onnx"))
        print(file, file=self._process.stdin, flush=True)
        found = json.loads(self._process.stdout.readline())
        return found if isinstance(found, str) else sorted(misplaced(name, model, found))
