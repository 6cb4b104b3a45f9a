"""Which nodes a provider has no kernel for."""

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from faithful_ops.diagnose import runtime
from faithful_ops.diagnose.observing import STAND_IN_DOMAIN
from faithful_ops.onnx.editing import bodies_of
from faithful_ops.targets.cuda import KERNELS, kernel_table


def _bound_types(node: ir.Node, schema: onnx.defs.OpSchema) -> Iterator[tuple[str, str]]:
    """A kernel constrains a type parameter, or one input by its name."""
    for values, formal in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for value, parameter in zip(values, formal, strict=False):
            if value is not None and isinstance(value.type, ir.TensorType):
                code = value.type.dtype.short_name().replace("b8", "b")
                yield from ((parameter.type_str, code), (parameter.name, code))


def runs_on_cuda(node: ir.Node, opset: int, loads_on_cpu: bool) -> bool:
    """By ONNX Runtime's rule: a kernel covers the op's version, and allows each type that it constrains."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    types = list(_bound_types(node, schema))
    for first, last, allowed in KERNELS.get(node.op_type, ()):
        if first <= schema.since_version <= last and all(code in allowed.get(name, [code]) for name, code in types):
            return True
    # An op that no provider takes is replaced by its definition in simpler ones.
    is_function = schema.has_function or schema.has_context_dependent_function
    return is_function and loads_on_cpu and node.op_type not in kernel_table.KEPT_WHOLE


def signature(node: ir.Node) -> str:
    """As in "Conv(double)"."""
    types = dict.fromkeys(x.dtype.name.lower() for x in node.inputs if x is not None and x.dtype is not None)
    return f"{node.op_type}({', '.join(types)})"


def standard_nodes(model: ir.Model) -> list[ir.Node]:
    """In Loop and If bodies too."""
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    nodes = (node for graph in graphs for node in ir.traversal.RecursiveGraphIterator(graph))
    return [node for node in nodes if node.domain == "" and node.op_type not in ("Constant", "If", "Loop", "Scan")]


def on_data(model: ir.Model) -> set[ir.Node]:
    """The nodes that work on the inputs' values. The runtime folds the rest, or keeps them on the CPU by choice."""
    data, nodes = set(model.graph.inputs), set()
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        bodies = bodies_of(node)
        # Past the trip count and the condition, a body's inputs are data.
        data.update(value for body in bodies for value in body.inputs[2:])
        reads_data = bodies or node.domain == STAND_IN_DOMAIN or not data.isdisjoint(node.inputs)
        sized = any(x.dtype and x.dtype.is_floating_point() and x.shape and x.shape.is_dynamic() for x in node.outputs)
        if (reads_data or sized) and node.op_type not in ("Shape", "Size"):
            data.update(node.outputs)
            nodes.add(node)
    return nodes


class Loader:
    """Asks the CPU provider itself, which also inlines functions and computes float16 in float32."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._known: dict[bytes, bool] = {}

    def loads(self, node: ir.Node) -> bool:
        if any(x is not None and x.type is None for x in node.inputs):
            return True
        inputs = [None if x is None else ir.Value(name=f"x{i}", type=x.type) for i, x in enumerate(node.inputs)]
        outputs = [ir.Value(name=f"y{i}") for i in range(len(node.outputs))]
        alone = ir.Node("", node.op_type, inputs, list(node.attributes.values()), outputs=outputs, name="node")
        imports = {"": self._model.opset_imports[""]}
        graph = ir.Graph([x for x in inputs if x is not None], outputs, nodes=[alone], opset_imports=imports, name="g")
        proto = ir.to_proto(ir.Model(graph, ir_version=self._model.ir_version))
        if (key := proto.SerializeToString()) not in self._known:
            try:
                runtime.Runner(proto, threads=1, optimize=False)
                self._known[key] = True
            except Exception as error:
                # Any other error comes of taking the node out of its graph.
                self._known[key] = "NOT_IMPLEMENTED" not in str(error) and "Type Error" not in str(error)
        return self._known[key]
