"""`sensitive_nodes`: the nodes that quantisation and float16 conversion must leave alone.

A node is chosen by the op that it came from, which the exporter records in it, and not by the shape of the graph.
"""

import re
from collections.abc import Callable, Iterable

import onnx_ir as ir

from faithful_ops.diagnose import files, places
from faithful_ops.frontend.lowering.recorder import ORIGIN
from faithful_ops.onnx.editing import bodies_of
from faithful_ops.onnx.patterns import sources
from faithful_ops.onnx.probes import PROBE
from faithful_ops.registry import catalogue

# A float32 formula of these families has constants and steps that are chosen for float32's range and precision.
_FORMULAS = ("math", "missing")
_PRECISE = ("fft", "linalg")
_TRANSFORM = re.compile(r"::_?(i?stft|fft_\w+)")
_INVERSE = re.compile(r"istft|c2r|fft_i")

_MOVES = frozenset({
    "Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze",
    "Transpose", "Unsqueeze",
})  # fmt: skip
_ON_SPECTRA = _MOVES | {
    "Abs", "Add", "And", "Atan", "Clip", "Div", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less",
    "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "ReduceL2", "ReduceMax",
    "ReduceMean", "ReduceSum", "ReduceSumSquare", "Sign", "Sqrt", "Sub", "Where",
}  # fmt: skip
_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_LAYERS = (*_PRODUCTS, "Conv", "ConvTranspose", "Gather", "GRU", "LSTM", "RNN")
"""These may read the model's weights."""


def _readers(node: ir.Node) -> list[ir.Node]:
    """A spectrum's range is too wide for 8 or 16 bits until its logarithm is taken."""
    return [] if node.op_type == "Log" else list(node.successors())


def _reached(
    start: Iterable[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]], admits: Callable[[ir.Node], bool]
) -> set[ir.Node]:
    found, todo = set[ir.Node](), list(start)
    while todo:
        new = {node for node in step(todo.pop()) if node not in found and admits(node)}
        found |= new
        todo += new
    return found


def _is_filter_bank(value: ir.Value | None) -> bool:
    """Learned weights have both signs."""
    tensor = None if value is None else ir.convenience.get_const_tensor(sources(value, _MOVES)[-1])
    return tensor is not None and bool((tensor.numpy() >= 0).all())


class _Graph:
    def __init__(self, model: ir.Model) -> None:
        self.nodes = list(model.graph.all_nodes())
        self.origins = {node: places.origin_of(node.metadata_props) for node in self.nodes}
        self.varying = {value for value in model.graph.inputs if not value.is_initializer()}
        """The values that depend on what is in an input, and not on its shape alone."""
        for node in self.nodes:
            bodies = bodies_of(node)
            self.varying.update(value for body in bodies for value in body.inputs)
            if bodies or (node.op_type not in ("Shape", "Size") and not self.varying.isdisjoint(node.inputs)):
                self.varying.update(node.outputs)

    def is_fixed(self, node: ir.Node) -> bool:
        return self.varying.isdisjoint(node.outputs) and node.op_type not in ("Shape", "Size")

    def from_ops(self, wanted: Callable[[str], object]) -> set[ir.Node]:
        return {node for node, op in self.origins.items() if op and wanted(op)}

    def keeps_a_spectrum(self, node: ir.Node) -> bool:
        if node.op_type in _PRODUCTS:
            return any(_is_filter_bank(value) for value in node.inputs[:2] if value not in self.varying)
        return node.op_type in _ON_SPECTRA


def sensitive_nodes(model: files.Exported) -> list[str]:
    """The names of the nodes to keep in float32: pass them as `nodes_to_exclude=` or `node_block_list=`.

    They are the Fourier transforms, a spectrum's way through a filter bank to its logarithm, `torch.linalg`, and
    our stable formulas. The model's own layers are not among them, so its weights still shrink.

    Args:
        model: A path, a ModelProto or an ONNXProgram, as it was exported.
    """
    loaded = files.loaded(model)
    graph = _Graph(loaded)
    if graph.nodes and not any(graph.origins.values()) and len(loaded.graph.initializers) + len(graph.nodes) > 1:
        raise ValueError(
            "The nodes of this file do not say which ops they came from. Take the file as the dynamo exporter wrote "
            "it, at opset 18 or above, before any tool that drops the nodes' metadata."
        )
    replaced = loaded.metadata_props.get("faithful_ops.overridden", "").split(",")
    real = [entry for entry in catalogue() if "real" in entry.inputs]
    formulas = {entry.op for entry in real if entry.family in _FORMULAS and entry.op in replaced}
    precise = {entry.op for entry in real if entry.family in _PRECISE}
    transforms = graph.from_ops(_TRANSFORM.search)
    forward = transforms - graph.from_ops(_INVERSE.search)

    # A complex op is a formula in real ones, whose nodes name it as their origin.
    on_complex = {entry.op for entry in catalogue() if entry.family == "complex"}
    lowered = {node for node in graph.from_ops(on_complex.__contains__) if ORIGIN in node.metadata_props}
    computing = {node for node in lowered | graph.from_ops(formulas.__contains__) if node.op_type not in _LAYERS}
    found = transforms | graph.from_ops(precise.__contains__) | computing
    found |= {node for node in graph.nodes if PROBE in node.metadata_props}
    found |= _reached(forward, _readers, graph.keeps_a_spectrum)
    # Padding, framing and the window come before a transform. A Gather there may read an embedding's table.
    found |= _reached(transforms, ir.Node.predecessors, lambda node: node.op_type in (_MOVES | {"Mul"}) - {"Gather"})
    found |= _reached(found, ir.Node.predecessors, graph.is_fixed)
    found |= {inner for node in found for body in bodies_of(node) for inner in body.all_nodes()}
    return list(dict.fromkeys(node.name for node in graph.nodes if node in found and node.name))
