"""Reading and editing nodes, for all the passes."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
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


class Inserter:
    """Adds nodes in front of an anchor. They take its metadata, so that they trace to the same source line."""

    def __init__(self, anchor: ir.Node, notes: Mapping[str, Any] | None = None) -> None:
        self.anchor = anchor
        self.notes = notes or {}
        """What each new node gets in its `meta`, which is not saved."""

    def __call__(self, op_type: str, *inputs: ir.Value | Sequence[int] | int | None, **attributes: Any) -> ir.Value:
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(np.array(x, np.int64)) for x in inputs]
        node = ir.node(
            op_type, values, attributes, version=self.anchor.version, metadata_props=dict(self.anchor.metadata_props)
        )
        if op_type == "Cast":
            node.outputs[0].dtype = ir.DataType(attributes["to"])
        self.anchor.prepend(node)
        node.meta.update(self.notes)
        return node.outputs[0]

    def constant(self, array: np.ndarray) -> ir.Value:
        return self("Constant", value=ir.tensor(array))

    def subgraph(self, name: str, body: Callable[..., Sequence[ir.Value]], *inputs: ir.Value) -> ir.Graph:
        """The graph that `body(an Inserter for it, *inputs)` makes, for an If or a Loop."""
        end = ir.node("Identity", [None], version=self.anchor.version, metadata_props=self.anchor.metadata_props)
        graph = ir.Graph(inputs, [], nodes=[end], name=name)
        graph.outputs.extend(body(Inserter(end, self.notes), *inputs))
        graph.remove(end)
        return graph

    def choose(self, name: str, test: ir.Value, then: "Branch", otherwise: "Branch", dtype: ir.DataType) -> ir.Value:
        """An If: only the branch that `test` selects is run."""
        branches = {
            "then_branch": self.subgraph(f"{name}_then", lambda add: [then(add)]),
            "else_branch": self.subgraph(f"{name}_else", lambda add: [otherwise(add)]),
        }
        for branch in branches.values():
            branch.outputs[0].dtype = dtype
        return self("If", test, **branches)

    def loop(
        self, name: str, count: ir.Value, step: Callable[..., ir.Value], dtype: ir.DataType, *state: ir.Value
    ) -> ir.Value:
        """A Loop: `step(an Inserter, turn, *state)` gives the next state. With no state, its results are stacked."""

        def body(add: Inserter, turn: ir.Value, go_on: ir.Value, *carried: ir.Value) -> list[ir.Value]:
            result, go_on = step(add, turn, *carried), add("And", go_on, go_on)
            result.dtype, go_on.dtype = dtype, ir.DataType.BOOL
            return [go_on, result]

        own = ir.val(f"{name}_turn", ir.DataType.INT64, []), ir.val(f"{name}_go_on", ir.DataType.BOOL, [])
        graph = self.subgraph(name, body, *own, *(ir.val(f"{name}_state", dtype) for _ in state))
        return self("Loop", self("Squeeze", count), self("Cast", 1, to=ir.DataType.BOOL), *state, body=graph)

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


Branch = Callable[[Inserter], ir.Value]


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
