"""A joined body as a program for the exporter to translate. It is flat: a choice is three calls around its sides."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Node

from faithful_ops.frontend import private
from faithful_ops.frontend.nodes import RESULTS_READ, SIZE_NAMES
from faithful_ops.frontend.paths.steps import Body, Form, Reader, Step, Value, form_of
from faithful_ops.onnx import branches
from faithful_ops.onnx.graph import INT64, onnx_type

SOURCE, WRITE, STAND_IN = (f"faithful_ops.{key}" for key in ("source", "write", "stand_in"))
"""Keys in a node's `meta`: the lowered node that it stands for, or else the function that makes its ONNX nodes. The
last makes the results of a node that cannot be translated, off the example's path."""


def control(*_: Any) -> None:
    """The target of the nodes that have a function of their own."""


def _zeros(form: Form) -> Callable[..., Any]:
    sizes = [n if isinstance(n, int) else 0 for n in form.sizes] + [2] * form.dtype.is_complex
    return functools.partial(branches.zeros, onnx_type(form.dtype.to_real()) or INT64, sizes)


class _Emitter:
    def __init__(self, reserved: set[str]) -> None:
        self.graph, self.held, self._reserved = torch.fx.Graph(), dict[str, Any](), reserved
        self.nodes: dict[Step, Node] = {}
        self._items: dict[Value, Node] = {}

    def describe(self, node: Node, forms: Sequence[Form], is_many: bool = False) -> Node:
        node.meta["val"] = [form.traced for form in forms] if is_many else forms[0].traced
        sizes = ({axis: n for axis, n in enumerate(form.sizes) if isinstance(n, str)} for form in forms)
        node.meta[SIZE_NAMES] = dict(enumerate(sizes))
        return node

    def call(
        self,
        write: Callable[..., Any],
        *args: Any,
        form: Form | None = None,
        like: Step | None = None,
        name: str | None = None,
    ) -> Node:
        node = self.graph.create_node("call_function", control, args, name=name)
        path, _, number = ((like and like.line) or "").rpartition(":")
        node.meta.update({WRITE: write, "nn_module_stack": {}, "stack_trace": path and f'File "{path}", line {number}'})
        return self.describe(node, [form or Form(0)])

    def value(self, value: Value) -> Node:
        return self._items.get(value) or self.nodes[value[0]]

    def _name(self, node: Node, step: Step) -> str:
        """`verify` finds the values of the example's path by their names, so no other path may take one."""
        if not step.in_example:
            return f"{node.name}_other"
        return f"{node.name}_inner" if node.name in self._reserved else node.name

    def _add_items(self, step: Step, node: Node, read: set[Value]) -> None:
        named = {x.args[1]: x for x in (step.node.users if step.node else ()) if x.target is operator.getitem}
        for k in (k for k in range(len(step.forms)) if (step, k) in read):
            name = self._name(named[k], step) if k in named else "item"
            item = self.graph.create_node("call_function", operator.getitem, (node, k), name=name)
            item.meta.update(node.meta)
            self._items[step, k] = self.describe(item, [step.forms[k]])

    def hold(self, step: Step) -> None:
        assert step.node is not None
        name = f"held_{len(self.held)}"
        self.held[name] = operator.attrgetter(str(step.node.target))(step.node.graph.owning_module)
        self.nodes[step] = self.graph.create_node("get_attr", name)

    def _op(self, step: Step, source: Node, read: set[Value]) -> Node:
        inputs = map(self.value, step.inputs)
        args, kwargs = torch.fx.node.map_arg((source.args, source.kwargs), lambda _: next(inputs))
        node = self.graph.create_node("call_function", source.target, args, kwargs, self._name(source, step))
        node.meta.update({**source.meta, SOURCE: source})
        is_many = isinstance(source.meta.get("val"), list | tuple)
        if not step.in_example:
            node.meta[STAND_IN] = functools.partial(branches.failing, list(map(_zeros, step.forms)), is_many)
        if is_many:
            source.meta.setdefault(RESULTS_READ, set()).update(k for k in range(len(step.forms)) if (step, k) in read)
            self._add_items(step, node, read)
        return self.describe(node, step.forms, is_many)

    def _side_result(self, value: Value | None, form: Form) -> Node:
        if value:
            return self.call(branches.copy, self.value(value), form=form_of(value))
        return self.call(
            _zeros(form), form=Form(form.traced, tuple(n if isinstance(n, int) else f"no_{n}" for n in form.sizes))
        )

    def _choice(self, step: Step, read: set[Value]) -> Node:
        starts, results = [], []
        for side in step.sides:
            starts.append(self.call(branches.start))
            checks = self.steps(side.steps, read)
            results.append([self._side_result(*pair) for pair in zip(side.results, step.forms, strict=True)])
            results[-1] += [self.call(branches.all_passed, *checks)] if step.has_check() else []
        node = self.call(branches.choose, self.value(step.inputs[0]), *starts, *results, like=step)
        step.forms += [Form(0)] * step.has_check()
        self._add_items(
            step, self.describe(node, step.forms, is_many=True), {(step, k) for k in range(len(step.forms))}
        )
        return node

    def steps(self, steps: Sequence[Step], read: set[Value]) -> list[Node]:
        """Gives the zeros that the checks among them yield."""
        checks = []
        for step in steps:
            if step.sides:
                self.nodes[step] = self._choice(step, read)
            elif step.node:
                self.nodes[step] = self._op(step, step.node, read)
            elif step.write and (step.is_check or step.forms):
                self.nodes[step] = self.call(
                    step.write, *map(self.value, step.inputs), form=[*step.forms, None][0], like=step
                )
            if step.has_check():
                checks.append(self.value((step, len(step.forms) - 1 if step.sides else 0)))
        return checks


def as_program(body: Body, reader: Reader, example: ExportedProgram) -> ExportedProgram:
    """The state's buffers are inputs after the model's own, and their new values are the last outputs."""
    outputs = [spec for spec in example.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    outputs += [
        OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(f"next_state_{k}"), None) for k in range(len(reader.state))
    ]
    emitter, inputs, constants = _Emitter({spec.arg.name for spec in outputs}), [], dict[Any, Any]()
    for key in [*(key for key in reader.ports if key not in reader.state), *reader.state]:
        port, spec, stored = reader.ports[key]
        emitter.nodes[port] = node = emitter.describe(emitter.graph.placeholder(spec.arg.name), port.forms)
        node.target = node.name  # Two traces may have given one name to different constants.
        spec = dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=node.name))
        if key in reader.state:
            spec = InputSpec(InputKind.USER_INPUT, spec.arg, None)
        elif spec.kind == InputKind.CONSTANT_TENSOR or spec.persistent is False:
            spec.target = f"{spec.target}_{len(constants)}" if spec.target in constants else spec.target
            constants[spec.target] = stored
        inputs.append(spec)
    lists = (
        x for outer in body.steps for step in outer.inside() for x in (step.inputs, *(y.results for y in step.sides))
    )
    read = {value for values in (body.results, *lists) for value in values}
    for step in (step for step in reader.held.values() if (step, 0) in read):
        emitter.hold(step)
    checks = emitter.steps(body.steps, read)
    results = []
    for k, (spec, value) in enumerate(zip(outputs, body.results, strict=True)):
        if value:
            write, arguments, checks = branches.after if checks else branches.copy, (emitter.value(value), *checks), []
            results.append(emitter.call(write, *arguments, form=form_of(value), name=spec.arg.name))
            outputs[k] = dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=results[-1].name))
    emitter.graph.output(tuple(results))
    module, signature = torch.fx.GraphModule(emitter.held, emitter.graph), ExportGraphSignature(inputs, outputs)
    return private.copy_of(example, graph_module=module, graph_signature=signature, constants=constants)
