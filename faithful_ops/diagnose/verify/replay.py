"""Running the exporter's FX graph in eager, one node at a time."""

import contextlib
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from faithful_ops.diagnose import eager
from faithful_ops.diagnose.calls import Call
from faithful_ops.diagnose.verify.vectors import FileVectors
from faithful_ops.frontend import private
from faithful_ops.onnx.graph import TORCH_HALF_TYPES

Values = dict[Node, Any]


class ReplayError(Exception):
    """A node of the traced graph raised."""

    def __init__(self, node: Node) -> None:
        self.node = node


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def producer(node: Node) -> Node:
    """The op behind a value, which may be one of its several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _only_asserts(node: Node) -> bool:
    """An assertion on sizes, or the mark of a branch that the example took. Neither gives a value."""
    return not node.users and getattr(node.target, "__name__", "").startswith(("_assert", "sym_constrain"))


class Replay:
    def __init__(
        self,
        module: torch.nn.Module,
        program: torch.export.ExportedProgram,
        graph: torch.fx.Graph,
        example: Call,
        opmath: bool,
        vectors: FileVectors | None,
    ) -> None:
        self.program, self.example, self.opmath, self.vectors = program, example.cloned(), opmath, vectors
        self.module = module
        self.placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self.nodes = [
            node for node in graph.nodes if node.op in ("call_function", "get_attr") and not _only_asserts(node)
        ]
        self.position = {node: i for i, node in enumerate(self.nodes)}
        signature, results = program.graph_signature, next(iter(reversed(graph.nodes))).args[0]
        inputs = zip(self.placeholders, signature.input_specs, strict=True)
        self.inputs = [node for node, spec in inputs if spec.kind == InputKind.USER_INPUT]
        outputs = zip(results, signature.output_specs, strict=True)
        self.outputs = [
            node for node, spec in outputs if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node)
        ]
        # As in the file, the state follows the model's own inputs and outputs.
        old = {spec.target: node for node, spec in zip(self.placeholders, signature.input_specs, strict=True)}
        new = {spec.target: node for node, spec in zip(results, signature.output_specs, strict=True)}
        self.state = {name: old[name] for name in example.state}
        self.inputs += self.state.values()
        self.outputs += [new.get(name, node) for name, node in self.state.items()]
        self.varying = set(self.inputs)
        """The nodes that depend on an input."""
        self.last_use = dict.fromkeys((*self.placeholders, *self.outputs), len(self.nodes))
        for i, node in enumerate(self.nodes):
            if not self.varying.isdisjoint(node.all_input_nodes):
                self.varying.add(node)
            self.keep([node, *node.all_input_nodes], i)

    def keep(self, nodes: Iterable[Node], until: int) -> None:
        for node in nodes:
            self.last_use[node] = max(self.last_use.get(node, 0), until)

    def start(self, call: Call) -> Values:
        try:
            flat = private.flat_inputs(self.program, call.args, call.kwargs)
        except RuntimeError:
            # The trace refuses these sizes or numbers. The file takes them all the same, so they go in unchecked.
            before, after = (private.tree_leaves((x.args, x.kwargs)) for x in (self.example, call))
            tensors = {id(old): new for old, new in zip(before, after, strict=True) if isinstance(old, torch.Tensor)}
            flat = private.flat_inputs(self.program, self.example.args, self.example.kwargs)
            flat = [tensors.get(id(value), value) for value in flat]
        state = eager.state_before(self.module, call, self.opmath) if self.state else {}
        return dict(zip(self.placeholders, flat, strict=True)) | {self.state[name]: x for name, x in state.items()}

    def compute(self, node: Node, values: Mapping[Node, Any], exactly: bool = False) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            return operator.attrgetter(target)(self.program.graph_module)
        args, kwargs = torch.fx.node.map_arg((node.args, dict(node.kwargs)), values.__getitem__)
        try:
            with torch.no_grad():
                if exactly and target is not torch.ops.aten.view.dtype:
                    with eager.float64_defaults():
                        result = eager.in_float64(target, args, dict(kwargs))
                else:
                    with eager.Opmath() if self.opmath and isinstance(target, private.OpOverload) else _PLAIN:
                        result = target(*args, **kwargs)
                return self.vectors.follow(target, result) if self.vectors else result
        except Exception as error:
            raise ReplayError(node) from error

    def forget(self, values: Values, done: int) -> None:
        for node in [node for node in values if self.last_use[node] <= done]:
            del values[node]

    def finish(self, values: Values, first: int = 0) -> list[Any]:
        """The outputs, from the values that are live before node `first`."""
        values = dict(values)
        for i, node in enumerate(self.nodes[first:], first):
            values[node] = self.compute(node, values)
            self.forget(values, i)
        return [values[node] for node in self.outputs]

    def in_float64(self, nodes: list[Node], values: Values) -> Any:
        """The last of `nodes`, without rounding but for the model's own casts to half precision.

        If it is float64 already, its inputs are moved by a rounding, to show how much noise to expect.
        """
        values = dict(values)
        if values[nodes[-1]].dtype.to_real() == torch.float64:
            move, sources = eager.jitter(0, 1), (source for node in nodes for source in node.all_input_nodes)
            values |= {source: move(values[source]) for source in sources if is_tensor(source)}
        for node in nodes:
            values[node] = self.compute(node, values, exactly=True)
            if node is not nodes[-1] and (dtype := node.kwargs.get("dtype")) in TORCH_HALF_TYPES:
                values[node] = values[node].to(dtype)
        return values[nodes[-1]]

    def without(self, left_out: Node, source: Node, nodes: list[Node], values: Values) -> Any:
        """The last of `nodes`, if one of them handed on its input `source` unchanged."""
        values = dict(values)
        for node in nodes:
            values[node] = values[source] if node is left_out else self.compute(node, values)
        return values[nodes[-1]]


_PLAIN = contextlib.nullcontext()
