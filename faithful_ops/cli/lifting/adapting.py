"""Turning a kernel, or its reference form, into functions of torchlib."""

import ast
import copy
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from faithful_ops.cli.lifting import sources
from faithful_ops.cli.lifting.gathering import Part, needed_by
from faithful_ops.cli.lifting.sources import Definition, Import, expression
from faithful_ops.cli.lifting.specialising import (
    OF_THE_OP,
    PRESENT,
    Specialiser,
    facts_in_torchlib,
    only_answer,
    traits_of,
)
from faithful_ops.cli.lifting.torchlib import Present
from faithful_ops.ops.reference_forms import REFERENCE_FORMS, ReferenceForm
from faithful_ops.registry import Entry, catalogue
from faithful_ops.targets import TARGETS

TORCH_OP = Import("onnxscript.function_libs.torch_lib.registration", "torch_op")
_NEEDS_TRACING = ("aten_split",)
"""Their bodies need a fact that only tracing has, though their conditions do not."""
_PLAIN_TYPES = {"bool", "int", "float", "str", "Sequence"}


@dataclass(frozen=True)
class Function(Part):
    """One that torchlib registers."""

    name: str
    ops: tuple[str, ...]
    is_complex: bool


@dataclass(frozen=True)
class Lifted:
    functions: Sequence[Function]
    helpers: Sequence[Part]
    """Each after those that it needs."""
    imports: frozenset[Import]
    fixes: str
    bound: str
    target: str | None = None
    """None for a reference form, which is the same for all."""
    present: Present | None = None
    """torchlib's function, if the lifted one calls it."""
    is_idle: bool = False
    """It hands every call to that function."""


def _home(function: Callable[..., Any]) -> Definition:
    found = sources.resolve(function.__module__, function.__name__)
    if not isinstance(found, Definition):
        raise LookupError(f"{function.__name__} is made by a rule for many ops, which has no torchlib form.")
    return found


def _from_reference(asked: ReferenceForm) -> Lifted:
    """The forms of one kernel go together, as the three spellings of a bag do."""
    kernels = {entry.op: entry.function for entry in catalogue() if not entry.on_tensors}
    stem = kernels[asked.ops[0]].__name__.removesuffix("_padding_idx")
    forms = [form for form in REFERENCE_FORMS if kernels[form.ops[0]].__name__.removesuffix("_padding_idx") == stem]
    read = Specialiser(facts_in_torchlib("cpu", asked.ops[0], False)).definition
    homes = [_home(form.function) for form in forms]
    functions = [Function(x, read(x), x.name, form.ops, form.is_complex) for x, form in zip(homes, forms, strict=True)]
    helpers, imports, _ = needed_by(functions, read)
    fixes = "; ".join(dict.fromkeys(form.fixes for form in forms))
    return Lifted(functions, helpers, frozenset({*imports, TORCH_OP}), fixes, asked.bound)


def _condition(when: Callable[..., Any]) -> tuple[Definition, ast.FunctionDef | None]:
    """A kernel's `when`. If it has no name in its module, it comes with one, and with what it captured written out."""
    if "<" not in when.__qualname__:
        return _home(when), None
    nodes = (x for x in ast.walk(sources.tree_of(when.__module__)) if isinstance(x, ast.Lambda | ast.FunctionDef))
    nearby = (x for x in nodes if x.lineno == when.__code__.co_firstlineno)
    found = copy.deepcopy(next(x for x in nearby if all(name in ast.unparse(x) for name in when.__code__.co_names)))
    function = _unplaced(ast.parse(f"def _applies({found.args.args[0].arg}) -> bool: ...").body[0])
    function.body = found.body if isinstance(found, ast.FunctionDef) else [ast.Return(found.body)]
    sources.marked(function, when.__module__)
    function.args.args[0].annotation = expression("Call")
    captured = inspect.getclosurevars(when).nonlocals

    class Captured(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return expression(repr(captured[node.id])) if node.id in captured else node

    return Definition(when.__module__, function.name), Captured().visit(function)


def _unplaced(code: Any) -> Any:
    """New code, which must not be taken for what stands at its line numbers in a module."""
    for node in ast.walk(code):
        vars(node).update(lineno=0, end_lineno=0)
    return code


def _handed_on(kernel: ast.FunctionDef, present: Present | None) -> ast.stmt:
    """What a call gets that the kernel is not for."""
    if present is None:
        return ast.Raise(expression('NotImplementedError("these arguments have no translation")'), None)
    ours, theirs = ([x.arg for x in (*f.args.args, *f.args.kwonlyargs)] for f in (kernel, present.node))
    # A parameter that has another name there is at the same position.
    pairs = [(x, x if x in ours else y) for x, y in itertools.zip_longest(theirs, ours) if x in ours or y not in theirs]
    given = {name: own for name, own in pairs if name and own}
    leading = list(itertools.takewhile(given.__contains__, (x.arg for x in present.node.args.args)))
    items = [*map(given.pop, leading), *(f"{name}={own}" for name, own in given.items())]
    others = [name for name in theirs if name not in (*leading, *given)]
    if kernel.args.vararg:
        items.append(f"*{kernel.args.vararg.arg}")
    if kernel.args.kwarg and others:
        items.append(f"**{{name: x for name, x in {kernel.args.kwarg.arg}.items() if name in {others}}}")
    return ast.Return(_call(PRESENT, items))


def _call(function: str, arguments: Sequence[str]) -> ast.expr:
    """Its arguments are made of local names."""
    call: Any = ast.parse(f"_({', '.join(arguments)})", mode="eval").body
    return ast.Call(expression(function), call.args, call.keywords)


def _in_torchlibs_types(kernel: ast.FunctionDef) -> None:
    """torchlib reads the annotations, and knows only tensors and plain Python types."""
    for argument in (*kernel.args.args, *kernel.args.kwonlyargs):
        names = {x.id for x in ast.walk(argument.annotation or argument) if isinstance(x, ast.Name)}
        if not names <= _PLAIN_TYPES:
            text = ast.unparse(argument.annotation or argument)
            is_list = text.startswith("Sequence")
            argument.annotation = expression("Sequence[TensorType]" if is_list else "TensorType")
            if text.endswith("| None"):
                argument.annotation = expression("x | None", x=argument.annotation)
    for rest in filter(None, (kernel.args.vararg, kernel.args.kwarg)):
        rest.annotation = None
    kernel.returns = expression("TensorType") if kernel.returns and ast.unparse(kernel.returns) == "ir.Value" else None


def _name_for(op: str, present: Present | None) -> str:
    return present.node.name if present else op.replace("::", "_").replace(".", "_").lower().lstrip("_")


def _guard(kernel: ast.FunctionDef, condition: Definition, present: Present | None) -> ast.stmt:
    call = _call("Call", [f"{x.arg}={x.arg}" for x in ast.iter_child_nodes(kernel.args) if isinstance(x, ast.arg)])
    test = expression("not applies(call)", applies=sources.name_for(condition), call=call)
    return _unplaced(ast.If(test, [_handed_on(kernel, present)], []))


def _alone(entry: Entry, target: str, present: Present | None) -> Lifted:
    """The kernel for the entry's one op."""
    specialiser, home = Specialiser(facts_in_torchlib(target, entry.op, bool(present))), _home(entry.function)
    kernel, own = sources.parsed_anew(home), dict[Definition, ast.stmt]()
    assert isinstance(kernel, ast.FunctionDef)
    is_idle, start, guard = home.name in _NEEDS_TRACING, int(ast.get_docstring(kernel) is not None), None
    if entry.when:
        where, condition = _condition(entry.when)
        if condition:
            specialiser.specialise(condition)
        own[where] = condition or specialiser.definition(where)
        if (always := only_answer(own[where])) is None:
            guard = _guard(kernel, where, present)
        is_idle |= always is not None and not always.value
    if is_idle:
        kernel.body[start:], guard = [_unplaced(_handed_on(kernel, present))], None
    specialiser.specialise(kernel)
    kernel.body[start:start] = [guard] if guard else []
    _in_torchlibs_types(kernel)
    ops = () if entry.op.startswith("faithful_ops::") else (entry.op,)
    name = _name_for(entry.op, present) if ops else home.name
    function = Function(home, kernel, name, ops, "real" not in entry.inputs)
    helpers, imports, calls_present = needed_by([function], lambda x: own.get(x) or specialiser.definition(x))
    if foreign := sorted({x.package for x in imports} & {"torch", "contextvars", "onnx"}):
        raise LookupError(f"{entry.op} cannot be lifted: it needs {' and '.join(foreign)} when it runs.")
    imports |= {TORCH_OP} if ops else set()
    called = present if calls_present else None
    return Lifted([function], helpers, frozenset(imports), entry.fixes, entry.bound, target, called, is_idle)


def _from_kernel(entry: Entry, target: str | None, torchlib: Sequence[Present]) -> Lifted:
    """The function serves each op of the kernel for which it would be the same, and would take the same one's place."""
    is_complex = "real" not in entry.inputs

    def present_for(op: str) -> Present | None:
        return next((x for x in torchlib if op in x.ops and x.is_complex == is_complex), None)

    present = present_for(entry.op)
    tried = (_alone(entry, name, present) for name in ([target] if target else TARGETS))
    lifted = next(tried)
    # A kernel that the default target has no use for is lifted for the first that has.
    lifted = next((x for x in tried if not x.is_idle), lifted) if lifted.is_idle else lifted
    (function,) = lifted.functions

    def is_same(other: Entry) -> bool:
        if (other.function, other.when, other.family) != (entry.function, entry.when, entry.family):
            return False
        if present_for(other.op) is not present or other.op.startswith("faithful_ops::") or not function.ops:
            return False
        if other is entry or OF_THE_OP not in traits_of(function.home):
            return True
        return _have_one_code(_alone(other, str(lifted.target), present), lifted)

    ops = tuple(other.op for other in catalogue() if is_same(other))
    name = function.name if present or not ops else _name_for(min(ops, key=len), None)
    return replace(lifted, functions=[replace(function, ops=ops, name=name)])


def _have_one_code(first: Lifted, second: Lifted) -> bool:
    a, b = ([part.statement for part in (*x.helpers, *x.functions)] for x in (first, second))
    return len(a) == len(b) and all(x is y or ast.dump(x) == ast.dump(y) for x, y in zip(a, b, strict=True))


def _entry_for(op: str) -> Entry:
    name = op.replace("aten.", "aten::", 1).removesuffix(".default")
    names = {name, f"aten::{name}"}
    found = [entry for entry in catalogue() if names & {entry.op, entry.op.split(".")[0], entry.function.__name__}]
    if not found:
        raise LookupError(f"No kernel is called {op!r}; `faithful-ops kernels` lists them.")

    def distance(x: Entry) -> tuple[bool, ...]:
        is_own = x.op.startswith("faithful_ops::")
        return x.on_tensors, x.op not in names, is_own, "real" not in x.inputs, "Scalar" in x.op

    entry = min(found, key=distance)
    if entry.on_tensors:
        raise LookupError(f"{entry.op} is a decomposition, which is written in torch and has no torchlib form.")
    return entry


def lift_entry(entry: Entry, target: str | None, torchlib: Sequence[Present]) -> Lifted:
    has_form = entry.op.startswith("aten::")
    form = next((x for x in REFERENCE_FORMS if has_form and entry.op in x.ops), None)
    return _from_reference(form) if form else _from_kernel(entry, target, torchlib)


def lift(op: str, target: str | None, torchlib: Sequence[Present]) -> Lifted:
    """`op` is an ATen name such as "aten::add.Tensor" or "add", or a kernel's name."""
    return lift_entry(_entry_for(op), target, torchlib)
