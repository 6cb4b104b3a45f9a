"""Reading and editing nodes, for all the passes."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from faithful_ops.onnx.builder import Builder

POINTWISE = frozenset({
    "Abs", "Add", "And", "Cast", "CastLike", "Clip", "Div", "Equal", "Exp", "Greater", "GreaterOrEqual", "Identity",
    "IsInf", "IsNaN", "Less", "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal",
    "Relu", "Sigmoid", "Sign", "Sqrt", "Sub", "Tanh", "Where",
})  # fmt: skip
# Adding +0 is not among them: it turns -0 into 0.
IDENTITIES = {"Add": -0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Every node, in subgraphs and functions too. The model may be edited meanwhile."""
    graphs: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    for graph in graphs:
        yield from list(ir.traversal.RecursiveGraphIterator(graph))


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """The branches of an If, or the body of a Loop or a Scan."""
    return [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH and not x.is_ref()]


def constant_of(value: ir.Value | None, most: int) -> np.ndarray | None:
    """A constant's items, if there are at most `most`."""
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    return None if tensor is None or tensor.size > most else tensor.numpy()


def static_size(value: ir.Value | None) -> int | None:
    """The number of items, if the shape is fixed."""
    shape = None if value is None else value.shape
    return math.prod(shape.numpy()) if shape is not None and shape.is_static() else None


def constant_sides(node: ir.Node) -> tuple[int, ...]:
    """The inputs of an op in IDENTITIES at which its identity does nothing."""
    return (1, 0) if node.op_type in ("Add", "Mul") else (1,)


def is_exactly(array: np.ndarray, number: float) -> bool:
    """Equal bits, so that 0 and -0 differ."""
    return array.tobytes() == np.array(number).astype(array.dtype).tobytes()


def is_template(node: ir.Node) -> bool:
    """Whether it lies in a function, and gets an attribute from each call of that."""
    return any(attribute.is_ref() for attribute in node.attributes.values())


def is_weight(value: ir.Value | None) -> bool:
    """Whether it is a parameter or a buffer of the model."""
    return value is not None and "pkg.torch.onnx.original_node_name" in value.metadata_props


def called_op(node: ir.Node) -> str:
    """The op that the node was translated from, such as "aten.add.Tensor", or "" if it does not say."""
    return node.metadata_props.get("namespace", "").rpartition(": ")[2]


def is_random(node: ir.Node) -> bool:
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Dropout", "Multinomial")


def varying_values(graph: ir.Graph, by_size: bool = True) -> set[ir.Value]:
    """The values that depend on the inputs. Without `by_size`, a value that depends only on their shapes does not."""
    varying = {value for value in graph.inputs if not value.is_initializer()}

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            # A body's own inputs count as varying.
            for body in (bodies := bodies_of(node)):
                varying.update(body.inputs)
                visit(body)
            read = [*node.inputs, *(x for body in bodies for x in body.outputs)]
            is_size = not by_size and node.op_type in ("Shape", "Size")
            if is_random(node) or (not is_size and not varying.isdisjoint(read)):
                varying.update(node.outputs)

    visit(graph)
    return varying


class Inserter(Builder):
    """Adds nodes in front of an anchor. They take its metadata, so that they trace to the same source line."""

    def __init__(self, anchor: ir.Node, notes: Mapping[str, Any] | None = None) -> None:
        super().__init__("", notes)
        self.anchor, self.version = anchor, anchor.version

    def _place(self, node: ir.Node) -> None:
        node.metadata_props.update(self.anchor.metadata_props)
        self.anchor.prepend(node)

    def constant(self, array: np.ndarray) -> ir.Value:
        return self("Constant", value=ir.tensor(array))

    def again(self, x: ir.Value | None) -> list[ir.Value]:
        """The anchor's results for another first input."""
        old, inputs = self.anchor, (x, *self.anchor.inputs[1:])
        copy = self._make(old.op_type, inputs, old.attributes, num_outputs=len(old.outputs), version=old.version)
        for result, new in zip(old.outputs, copy.outputs, strict=True):
            new.name = result.name and f"{result.name}_again"  # An optional output with no name counts as left out.
        return list(copy.outputs)

    def replace(self, *results: ir.Value) -> None:
        """Make `results` stand for the anchor's outputs, and remove the anchor."""
        graph = self.anchor.graph
        assert graph is not None
        ir.convenience.replace_nodes_and_values(graph, self.anchor, [self.anchor], [], self.anchor.outputs, results)

    def forward(self, value: ir.Value) -> None:
        """Like `replace`, for a value that may have other readers, and so must keep its own name."""
        (old,), graph, source = self.anchor.outputs, self.anchor.graph, value.producer()
        if source is not None and source.graph is graph and not value.uses() and not value.is_graph_output():
            self.replace(value)
        elif old.is_graph_output():
            self.replace(self("Identity", value))
        else:
            old.replace_all_uses_with(value)


def at_each(*op_types: str) -> Callable[[Callable[[ir.Node], None]], Callable[[ir.Model], None]]:
    """Make a pass out of a function that edits one standard node of these types."""

    def as_pass(edit: Callable[[ir.Node], None]) -> Callable[[ir.Model], None]:
        @functools.wraps(edit, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def run(model: ir.Model) -> None:
            for node in all_nodes(model):
                if node.domain == "" and node.op_type in op_types:
                    edit(node)

        return run

    return as_pass
