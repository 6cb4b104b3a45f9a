"""A file that ends the process when ONNX Runtime optimises it. Our own files avoid the pattern, and others may not."""

import subprocess
import sys
from pathlib import Path

import onnx

MESSAGE = (
    "ONNX Runtime crashes when it loads this file with its optimisations on. It does so where a Transpose of the "
    "batch axis leads to a MatMul through a Cast, or in float16. Keep those nodes in float32."
)
_LOAD = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1], providers=['CPUExecutionProvider'])"


def _has_pattern(graph: onnx.GraphProto) -> bool:
    moved = {
        node.output[0]
        for node in graph.node
        if node.op_type == "Transpose" and any(len(x.ints) > 2 and x.ints[0] for x in node.attribute)
    }
    cast = {node.output[0] for node in graph.node if node.op_type == "Cast" and node.input[0] in moved}
    # The CPU provider puts a Cast of its own before a float16 product.
    types = {spec.type.tensor_type.elem_type for spec in (*graph.input, *graph.value_info)}
    types |= {tensor.data_type for tensor in graph.initializer}
    suspects = cast | moved if onnx.TensorProto.FLOAT16 in types else cast
    return any(node.op_type == "MatMul" and not suspects.isdisjoint(node.input) for node in graph.node)


def crashes_on_load(graph: onnx.GraphProto, path: Path) -> bool:
    """A suspect file is loaded in a process of its own first. An exception there gives exit code 1."""
    if not _has_pattern(graph):
        return False
    return subprocess.run([sys.executable, "-c", _LOAD, str(path)], capture_output=True).returncode not in (0, 1)
