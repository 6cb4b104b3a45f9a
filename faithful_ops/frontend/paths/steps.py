"""A lowered graph as a list of steps, in which a choice holds two further lists. Merging edits these in place."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from faithful_ops.frontend.guards.assumptions import is_on_data
from faithful_ops.frontend.lowering.assertions import ASSERTIONS
from faithful_ops.frontend.nodes import SIZE_NAMES
from faithful_ops.frontend.paths.example import is_pure
from faithful_ops.frontend.paths.path import Decision

aten = torch.ops.aten

_NUMBERS = {bool: torch.bool, torch.SymBool: torch.bool, float: torch.float32, torch.SymFloat: torch.float32}


@dataclass(frozen=True)
class Form:
    """What is known of a result."""

    traced: Any
    sizes: tuple[int | str, ...] = ()
    """Two sizes of one name are equal along every path."""

    @property
    def dtype(self) -> torch.dtype:
        return self.traced.dtype if isinstance(self.traced, Tensor) else _NUMBERS.get(type(self.traced), torch.int64)

    @property
    def kind(self) -> Hashable:
        """All that a translation may depend on."""
        return isinstance(self.traced, Tensor), self.dtype, tuple(n if isinstance(n, int) else None for n in self.sizes)


@dataclass(eq=False, repr=False)
class Step:
    what: Hashable
    """Two steps that agree in this give the same results from the same inputs."""
    inputs: list[Any] = field(default_factory=list)
    forms: list[Form] = field(default_factory=list)
    node: Node | None = None
    write: Callable[..., Any] | None = None
    """Makes the ONNX nodes of a step that is no op."""
    sides: Sequence["Body"] = ()
    """A choice runs the first if its input is true, and else the second."""
    is_check: bool = False
    in_example: bool = True
    line: str | None = None
    is_weight: bool = False

    def inside(self) -> Iterator["Step"]:
        """Itself, and all the steps in its sides."""
        yield self
        yield from (inner for side in self.sides for step in side.steps for inner in step.inside())

    def _lists(self) -> list[list[Any]]:
        return [values for step in self.inside() for values in (step.inputs, *(side.results for side in step.sides))]

    def slots(self) -> list[tuple[list[Any], int]]:
        """Each place where it reads a value from outside."""
        own = set(self.inside())
        return [(x, k) for x in self._lists() for k, value in enumerate(x) if value and value[0] not in own]

    def reads(self) -> list["Value"]:
        return [values[k] for values, k in self.slots()]

    def signature(self) -> Hashable:
        if not self.sides:
            return self.what
        own = {step: k for k, step in enumerate(self.inside())}
        wiring = tuple(tuple(x and (own.get(x[0]), x[0] in own and x[1]) for x in values) for values in self._lists())
        return wiring, tuple((x.what, *(len(side.steps) for side in x.sides), *(y.kind for y in x.forms)) for x in own)

    def has_check(self) -> bool:
        return any(step.is_check for step in self.inside())


Value = tuple[Step, int]
"""A step's result, by its position."""


@dataclass
class Body:
    steps: list[Step]
    results: list[Any]
    """None where a side has no value, or the model returns a constant."""

    def depth(self) -> int:
        return max((1 + side.depth() for step in self.steps for side in step.sides), default=0)

    def prune(self) -> None:
        needed, kept = {value[0] for value in self.results if value}, []
        for step in reversed(self.steps):
            if step in needed or step.has_check():
                kept.append(step)
                needed.update(source for source, _ in step.reads())
        self.steps = kept[::-1]


def form_of(value: Value) -> Form:
    return value[0].forms[value[1]]


def mark(formula: sympy.Basic) -> Hashable:
    """The `what` of the step that stands where a decision on data was made. Its input is the condition."""
    return "mark", formula


class Reader:
    """Makes the bodies of a model's lowered graphs. They share their inputs and weights."""

    def __init__(self, state: Sequence[str]) -> None:
        self.state = state
        self.ports: dict[Hashable, tuple[Step, InputSpec, Any]] = {}
        """With each one's stored tensor."""
        self.held: dict[Hashable, Step] = {}
        """The bodies of `scan` and `cond`. Like ports they stand outside all steps, since no If can give one."""
        self._names: dict[tuple[Any, Any], str] = {}
        self._programs: dict[ExportedProgram, int] = {}
        self._forms, self._what = functools.cache(self._forms_of), functools.cache(self._what_of)
        self._port_of = functools.cache(self._port)

    def either(self, first: Form, second: Form) -> Form:
        pairs = zip(first.sizes, second.sizes, strict=True)
        sizes = (a if a == b else self._names.setdefault((a, b), f"either_{len(self._names)}") for a, b in pairs)
        return Form(first.traced, tuple(sizes))

    def _forms_of(self, node: Node, number: int) -> list[Form]:
        def name(item: int, axis: int, size: Any) -> int | str:
            """Each trace counts its own symbols for sizes from data, and its own new names."""
            given = node.meta.get(SIZE_NAMES, {}).get(item, {}).get(axis)
            formula = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
            if given or (number and is_on_data(formula)):
                return f"{given or str(formula).replace(' ', '')}_{number}" if number else given
            return int(formula) if formula.is_number else str(formula)

        value = node.meta.get("val")
        items = value if isinstance(value, list | tuple) else [value]
        shapes = (enumerate(x.shape if isinstance(x, Tensor) else ()) for x in items)
        return [Form(items[k], tuple(name(k, *axis) for axis in shape)) for k, shape in enumerate(shapes)]

    def _what_of(self, node: Node, number: int) -> Hashable:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return tuple(x.code for x in held.modules()) if isinstance(held, torch.fx.GraphModule) else id(held)
        call = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: str([y.kind for y in self._forms(x, number)]))
        strides = [str(x.meta["val"].stride()) for x in node.all_input_nodes[:1] if "as_strided" in str(node.target)]
        return node.target, repr(call), *strides, *(form.kind for form in self._forms(node, number))

    def _port(self, node: Node, program: ExportedProgram, number: int) -> Step:
        spec = next(spec for spec in program.graph_signature.input_specs if spec.arg.name == node.name)
        stored: Any = program.state_dict.get(str(spec.target), program.constants.get(str(spec.target)))
        key: Hashable = spec.target or ("input", node.name)  # A weight may have the name of an input.
        if spec.kind == InputKind.CONSTANT_TENSOR:
            # Each trace numbers its constants, and makes a literal anew.
            is_small = stored.numel() <= 4096 and stored.layout == torch.strided
            key = (
                stored.dtype,
                stored.shape,
                repr(stored.tolist()) if is_small else (stored.data_ptr(), stored.stride()),
            )
        (form,) = self._forms(node, number)
        port = self.ports.setdefault(
            key, (Step(key, forms=[form], node=node, is_weight=stored is not None), spec, stored)
        )[0]
        port.forms = [self.either(port.forms[0], form)]
        return port

    def body(self, program: ExportedProgram, marks: Mapping[str, Decision]) -> Body:
        number, signature = self._programs.setdefault(program, len(self._programs)), program.graph_signature
        values: dict[Any, Value] = {}
        for node in program.graph.find_nodes(op="placeholder"):
            values[node] = self._port_of(node, program, number), 0
        steps, equal = [], dict[Hashable, Step]()
        for node in (node for node in program.graph.nodes if node.op not in ("placeholder", "output")):
            inputs: list[Any] = []
            torch.fx.node.map_arg((node.args, node.kwargs), lambda x: inputs.append(values[x]))  # noqa: B023
            if node.target is operator.getitem:
                values[node] = inputs[0][0], node.args[1]
            elif node.op == "get_attr":
                what = self._what(node, number)
                values[node] = self.held.setdefault(what, Step(what, forms=self._forms(node, number), node=node)), 0
            elif node.target in (aten.clone.default, aten.detach.default):
                values[node] = inputs[0]
            elif node.target is aten._assert_async.msg and (decision := marks.get(node.args[1])):
                condition = inputs if decision.answer else inputs[0][0].inputs[:]
                steps.append(Step(mark(decision.formula), condition, is_check=True, line=decision.line))
            else:
                forms, is_check = list(self._forms(node, number)), node.target in ASSERTIONS
                step = Step(self._what(node, number), inputs, forms, node, None, (), is_check, not number)
                # One path may drop the first of two equal steps, and another the second.
                if not is_pure(node) or (step := equal.setdefault((step.what, *inputs), step)).node is node:
                    steps.append(step)
                values[node] = step, 0
        outputs = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
        written = {spec.target: values[x] for spec, x in outputs if spec.kind == OutputKind.BUFFER_MUTATION}
        results = [values.get(x) for spec, x in outputs if spec.kind == OutputKind.USER_OUTPUT]
        body = Body(steps, results + [written.get(name) or (self.ports[name][0], 0) for name in self.state])
        body.prune()
        return body
