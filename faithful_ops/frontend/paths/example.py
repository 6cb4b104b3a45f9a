"""What a condition on data comes to in the example. The graph traced so far is run for that, and never the model."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from faithful_ops.frontend import private
from faithful_ops.frontend.isolation import cloned
from faithful_ops.frontend.nodes import named_arguments, storages, written_by

_VARIES = ""
"""Stands among a value's sources for an input or a random draw."""
SIZES = "."
"""Stands there for the inputs' sizes."""


def weights_of(model: Any) -> dict[str, Tensor]:
    """In the order of a traced graph's inputs."""
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers(remove_duplicate=False))}


class Example:
    """What all the traces of one model share."""

    def __init__(self, model: Any, inputs: Any) -> None:
        self.weights, self.inputs = weights_of(model), private.tree_leaves(inputs)
        self.buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        self.numbers: dict[str, int] = {}
        """Two values have one number if they are computed in the same way, in whichever trace."""
        self.values: dict[int, Any] = {}
        self.last_answers: dict[str | None, bool] = {}
        """By source line. For a loop, that is the answer which ends it."""


class Flow:
    """Follows one graph while it is being traced."""

    def __init__(self, example: Example, tracer: Any, evaluates: bool) -> None:
        self._example, self._tracer, self._evaluates = example, tracer, evaluates
        self._known: dict[Node | StorageWeakRef, tuple[int, frozenset[str]]] = {}
        """The number and the sources of each node, and of the last write to each storage."""
        self._values: dict[Node, Any] = {}
        self._given: dict[Node, tuple[str, Any]] = {}
        self._count = 0
        # torch's modes belong to a thread, so another one computes real values in the middle of a trace.
        self.worker = ThreadPoolExecutor(1)

    def _identify(self, node: Node) -> None:
        read: list[Any] = [*node.all_input_nodes, *storages(node.all_input_nodes)]
        known = [self._known[x] for x in read if x in self._known]
        sources = frozenset().union(*(sources for _, sources in known))
        call = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: f"%{self._known[x][0]}")
        text = f"{node.target}{call}{[number for number, _ in known]}"
        if isinstance(size := node.meta.get("val"), torch.SymInt) and size.node.hint is not None:
            sources = frozenset({SIZES})
        elif node.op == "placeholder":
            sources = frozenset({self._given.get(node, (_VARIES,))[0]} & {_VARIES, *self._example.buffers})
        elif node.op == "get_attr":
            text = f"{text}{id(getattr(self._tracer.root, str(node.target)))}"
        elif not is_pure(node):
            text, sources = f"{text}{node.name}", sources | {_VARIES}
        number = self._example.numbers.setdefault(text, len(self._example.numbers))
        self._known.update(dict.fromkeys((node, *written_by(node)), (number, sources)))

    def _compute(self, node: Node) -> Any:
        if node.op == "call_function":
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
            return node.target(*args, **kwargs)  # type: ignore[operator]
        value = self._given[node][1] if node.op == "placeholder" else getattr(self._tracer.root, str(node.target))
        # The graph may write to it.
        return cloned(value) if isinstance(value, Tensor) else value

    def _advance(self, evaluates: bool) -> Node:
        graph, example = self._tracer.graph, self._example
        given = [*example.weights.items(), *((_VARIES, x) for x in example.inputs)]
        if len(ports := graph.find_nodes(op="placeholder")) == len(given):
            self._given = dict(zip(ports, given, strict=True))
        for node in itertools.islice(graph.nodes, self._count, None):
            self._count += 1
            self._identify(node)
            if evaluates and self._evaluates:
                try:
                    self._values[node] = self._compute(node)
                except Exception:  # A weight on the meta device, or an op that only traces.
                    self._evaluates = False
        return next(iter(reversed(graph.nodes)))

    def latest(self) -> tuple[int, frozenset[str] | None, Any]:
        """Of the last node, which has one item: its number, its buffers unless it varies, and its value if known."""

        def look() -> tuple[int, frozenset[str] | None, Any]:
            number, sources = self._known[node := self._advance(evaluates=True)]
            if node in self._values:
                self._example.values[number] = self._values[node].item()
            value = self._example.values.get(number)
            return number, None if _VARIES in sources or value is None else sources, value

        return self.worker.submit(look).result()

    def written_buffers(self) -> set[str]:
        def look() -> set[str]:
            self._advance(evaluates=False)
            return {name for node, (name, _) in self._given.items() if any(x in self._known for x in storages(node))}

        return self.worker.submit(look).result()


def is_pure(node: Node) -> bool:
    """Whether the same inputs give the same results. Of a third party's op, and of control flow, we cannot tell."""
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        named = named_arguments(node.target, node.args, node.kwargs)
        return named.get("train") is False or named.get("dropout_p") == 0
    return getattr(node.target, "namespace", "aten") in ("aten", "prims", "faithful_ops")
