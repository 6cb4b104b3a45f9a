"""Answering a kernel's questions about its context ahead of time, and removing the code that the answers rule out.

An expression is worked out if it reads no local name, makes no node, and leads to `context()` or to torch.
"""

import ast
import builtins
import collections
import dataclasses
import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from faithful_ops.cli.lifting import sources
from faithful_ops.cli.lifting.sources import Definition, Import, expression, free_names, home_of, meaning_of
from faithful_ops.frontend import private
from faithful_ops.onnx.context import Context, context, using
from faithful_ops.onnx.graph import TORCH_TYPES
from faithful_ops.registry import overload_of
from faithful_ops.targets import TARGETS

PRESENT = "present_function"
"""The name that stands for torchlib's own function, until the real one is known."""
ASKS, BUILDS, ENTERS, OF_THE_OP = "asks", "builds", "enters", "of the op"
_CONTEXT = Definition(context.__module__, "context")
_NO_ANSWER = object()
_MOST_RESULTS = 64
_REWRITES = {
    r"torch\.finfo\(TORCH_TYPES\[.*\]\)": lambda call: call.args[0].slice,
    r"isinstance\(.*, Inserter\)": lambda _: _literal(False),  # torchlib has no passes
    r"onnx\.defs\.get_schema\(\w+\)": lambda call: expression("op[name].op_schema", name=call.args[0]),
    r"onnx\.defs\.OpSchema": lambda _: expression("Any"),
}


def facts_in_torchlib(target: str, op: str, has_present: bool) -> Context:
    """Nothing was traced, every result is read, and the file is for one runtime alone."""
    whole = TARGETS[target]
    alone = dataclasses.replace(whole, faults=set(whole.faults) - set(whole.borrowed_faults), borrowed_faults=())
    overload = overload_of(op)
    returns = private.schema(overload).returns if isinstance(overload, private.OpOverload) else ()
    read = range(_MOST_RESULTS if any(isinstance(x.type, torch.ListType) for x in returns) else len(returns))
    return _Untraced(alone, op=overload, stock=print if has_present else None, results_read=read)


class _Untraced(Context):
    @property
    def device(self) -> str:
        return "unknown"


def _own_traits(code: ast.AST) -> set[str]:
    asked = (x.attr for x in ast.walk(code) if isinstance(x, ast.Attribute) and isinstance(x.value, ast.Call))
    return {OF_THE_OP} if {"op", "stock", "results_read"} & set(asked) else set()


@functools.cache
def _step(meaning: Definition | Import) -> tuple[set[str], set[Definition | Import]]:
    """Its own traits, and what it names."""
    if isinstance(meaning, Import):
        builds = meaning == sources.OPSET or meaning.name == "evaluator"
        return {ASKS} if meaning.package in ("torch", "contextvars") else {BUILDS} if builds else set(), set()
    if meaning == _CONTEXT or meaning.name in ("_entering", "own_op", "reference_form"):
        return {ASKS if meaning == _CONTEXT else ENTERS}, set()
    statement = sources.statements_of(meaning.module)[meaning.name]
    named = (sources.resolve(meaning.module, name.id) for name in free_names(statement))
    return _own_traits(statement), set(filter(None, named))


@functools.cache
def traits_of(meaning: Definition | Import) -> frozenset[str]:
    """Whether it asks, builds nodes, enters a kernel or depends on the op, by itself or through what it names."""
    found, seen, todo = set[str](), {meaning}, [meaning]
    while todo:
        own, named = _step(todo.pop())
        found |= own
        todo += named - seen
        seen |= named
    return frozenset(found)


def _traits_in(code: ast.AST) -> set[str]:
    meanings = (meaning_of(node) for node in ast.walk(code) if isinstance(node, ast.Name))
    return {trait for meaning in meanings if meaning for trait in traits_of(meaning)}


def _source(value: Any) -> str | None:
    if isinstance(value, ir.DataType):
        return f"ir.DataType.{value.name}"
    if type(value) in (set, frozenset):
        members = _source(sorted(value, key=str))
        return members and f"frozenset({members})"
    if type(value) in (tuple, list):
        items = [_source(item) for item in value]
        text = "".join(f"{item}, " for item in items)
        return None if None in items else f"({text})" if isinstance(value, tuple) else f"[{text}]"
    is_plain = value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    return repr(value) if is_plain else None


def _answered(node: ast.expr) -> ast.expr:
    vars(node)["is_answer"] = True
    return node


def _literal(value: Any) -> ast.expr | None:
    return None if (text := _source(value)) is None else _answered(expression(text))


def _is_answer(node: ast.AST) -> bool:
    return "is_answer" in vars(node)


def _is_static(code: ast.expr) -> bool:
    return all(home_of(name) for name in free_names(code)) and BUILDS not in _traits_in(code)


def _first_name(code: ast.AST) -> str | None:
    """Of `a.b().c`, "a"."""
    while isinstance(code, ast.Call | ast.Attribute):
        code = code.func if isinstance(code, ast.Call) else code.value
    return getattr(code, "id", None)


def _is_boolean(code: ast.expr) -> bool:
    return isinstance(code, ast.Compare) or (isinstance(code, ast.UnaryOp) and isinstance(code.op, ast.Not))


def _negated(test: ast.Compare) -> ast.Compare | None:
    """So that an answer does not read `not x not in y`."""
    opposite = {ast.In: ast.NotIn, ast.NotIn: ast.In}.get(type(test.ops[0])) if len(test.ops) == 1 else None
    return ast.Compare(test.left, [opposite()], test.comparators) if opposite else None


def only_answer(statement: ast.stmt) -> ast.Constant | None:
    """The answer that a function gives, if that is all that is left of it."""
    body = [x for x in statement.body if not isinstance(x, ast.Expr)] if isinstance(statement, ast.FunctionDef) else []
    result = body[0].value if len(body) == 1 and isinstance(body[0], ast.Return) else None
    return result if isinstance(result, ast.Constant) and _is_answer(result) else None


def _reads(code: ast.AST) -> set[str]:
    augmented = {x.target for x in ast.walk(code) if isinstance(x, ast.AugAssign)}
    names = (x for x in ast.walk(code) if isinstance(x, ast.Name) and not home_of(x))
    return {name.id for name in names if isinstance(name.ctx, ast.Load) or name in augmented}


def _bindings(statement: ast.stmt) -> list[tuple[ast.expr, ast.expr]]:
    """The targets and values of an assignment, one by one."""
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return []
    target, value = statement.targets[0], statement.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        is_starred = any(isinstance(x, ast.Starred) for x in (*target.elts, *value.elts))
        return [] if is_starred else list(zip(target.elts, value.elts, strict=True))
    return [(target, value)]


class _WithoutLocals(ast.NodeTransformer):
    """Removes where these names are bound, and puts their values, if they have any, where they are read."""

    def __init__(self, values: dict[str, ast.expr | None]) -> None:
        self.values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node if home_of(node) else self.values.get(node.id) or node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST | None:
        return None if node.name in self.values else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        pairs = _bindings(node)
        kept = [pair for pair in pairs if getattr(pair[0], "id", None) not in self.values]
        if len(kept) < len(pairs):
            if not kept:
                return None
            sides = (side[0] if len(kept) == 1 else ast.Tuple(list(side), ast.Load()) for side in zip(*kept))  # noqa: B905
            node.targets[0], node.value = sides
        return self.generic_visit(node)


class Specialiser(ast.NodeTransformer):
    """Gives definitions as they are for one target and one op."""

    def __init__(self, facts: Context) -> None:
        self._facts = facts
        self._own: dict[Definition, ast.stmt] = {}

    _shared: dict[tuple[str, Definition], ast.stmt] = {}  # noqa: RUF012

    def definition(self, which: Definition) -> ast.stmt:
        """It is shared, so it must not be edited."""
        done: dict[Any, ast.stmt] = self._own if OF_THE_OP in traits_of(which) else self._shared
        if (key := (self._facts.target.name, which)) not in done:
            # It is entered first, since a function may call itself.
            done[key] = sources.parsed_anew(which)
            self.specialise(done[key])
        return done[key]

    def specialise(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.FunctionDef):
            statement.decorator_list = [x for x in statement.decorator_list if ENTERS not in _traits_in(x)]
        self.visit(statement)

    def _value(self, code: ast.expr) -> Any:
        names: dict[str, Any] = {PRESENT: self._facts.stock}
        for name in free_names(code):
            if name.id != PRESENT:
                names[name.id] = getattr(sys.modules[str(home_of(name))], name.id, getattr(builtins, name.id, None))
        try:
            with using(self._facts):
                return eval(ast.unparse(code), names)
        except (LookupError, AttributeError, TypeError):
            # The answer does not exist, as for a traced tensor. Such code must turn out to be dead.
            return _NO_ANSWER

    def _answer(self, code: ast.expr) -> Any:
        is_question = any(map(_is_answer, ast.walk(code))) or ASKS in _traits_in(code)
        return self._value(code) if is_question and _is_static(code) else _NO_ANSWER

    def _by_type(self, call: ast.Call) -> ast.expr | None:
        """A question about an element type that is not known yet becomes a list of types."""
        unknown = [i for i, x in enumerate(call.args) if not _is_static(x)]
        if len(unknown) != 1 or call.keywords or not inspect.isroutine(function := self._answer(call.func)):
            return None
        is_ours = function.__module__ and function.__module__.startswith("faithful_ops.")
        parameters = list(inspect.signature(function).parameters.values()) if is_ours else []
        if not any(x.annotation in (ir.DataType, ir.DataType | None) for x in parameters[unknown[0] :][:1]):
            return None

        def for_type(dtype: ir.DataType) -> Any:
            args = [expression(str(_source(dtype))) if i in unknown else x for i, x in enumerate(call.args)]
            return self._value(ast.Call(call.func, args, []))

        answers = {dtype: for_type(dtype) for dtype in TORCH_TYPES}
        if not {type(answer) for answer in answers.values()} <= {bool, object}:
            return None
        yes, no = (tuple(dtype for dtype, x in answers.items() if x is answer) for answer in (True, False))
        if not (yes and no):
            return _literal(bool(yes)) if yes or no else None
        test = f"x in {_source(yes)}" if len(yes) < len(no) else f"x not in {_source(no)}"
        return expression(test, x=self.visit(call.args[unknown[0]]))

    def _lookup_of_ops(self, op_type: ast.expr, dtype: ast.expr) -> ast.expr:
        target = self._facts.target
        table = ", ".join(f"{name!r}: {_source(tuple(sorted(types)))}" for name, types in target.missing.items())
        everywhere = _source(tuple(sorted(target.missing_types)))
        return expression(f"dtype not in {{{table}}}.get(op_type, ()) + {everywhere}", op_type=op_type, dtype=dtype)

    def _replacement(self, node: ast.expr) -> ast.expr | None:
        if isinstance(node, ast.Call | ast.Attribute):
            text = ast.unparse(node) if _first_name(node) in ("context", "isinstance", "onnx", "torch") else ""
            if text == "context().stock" and self._facts.stock:
                return _answered(expression(PRESENT))
            for pattern, rewrite in _REWRITES.items():
                if re.fullmatch(pattern, text):
                    return self.visit(rewrite(node))
        if (answer := _literal(self._answer(node))) or not isinstance(node, ast.Call):
            return answer
        if by_type := self._by_type(node):
            return by_type
        if isinstance(node.func, ast.Attribute) and ast.unparse(node.func) == "context().target.has":
            return self._lookup_of_ops(*node.args)
        called = meaning_of(node.func) if isinstance(node.func, ast.Name) else None
        is_asking = isinstance(called, Definition) and called != _CONTEXT and ASKS in traits_of(called)
        return only_answer(self.definition(called)) if is_asking else None  # type: ignore[arg-type]

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.Call | ast.Attribute | ast.Compare | ast.UnaryOp | ast.Subscript):
            return super().visit(node)
        if _is_answer(node) or not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return node
        if found := self._replacement(node):
            return found
        self.generic_visit(node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not) and isinstance(node.operand, ast.Compare):
            node = _negated(node.operand) or node
        # Its parts may have been answered by now.
        return (any(map(_is_answer, ast.iter_child_nodes(node))) and _literal(self._answer(node))) or node

    def _test(self, code: ast.expr) -> tuple[ast.expr, bool | None]:
        """A condition, and its truth if that is known."""
        code = self._operands(code, self._test, is_test=True) if isinstance(code, ast.BoolOp) else self.visit(code)
        answer = self._answer(code)
        return (code, None) if answer is _NO_ANSWER else (_answered(ast.Constant(bool(answer))), bool(answer))

    def _operands(self, node: ast.BoolOp, visit: Callable[..., Any], is_test: bool) -> ast.expr:
        deciding, kept = isinstance(node.op, ast.Or), list[ast.expr]()
        for position, operand in enumerate(node.values, 1):
            operand, truth = visit(operand)
            is_flag = truth is not None and (is_test or isinstance(getattr(operand, "value", None), bool))
            if truth is deciding:
                binds = any(isinstance(x, ast.NamedExpr) for part in kept for x in ast.walk(part))
                kept = [operand] if is_flag and not binds else [*kept, operand]
                break
            is_last = position == len(node.values)
            if truth is None or (is_last and not (kept and (is_test or (is_flag and _is_boolean(kept[-1]))))):
                kept.append(operand)
        return kept[0] if len(kept) == 1 else ast.BoolOp(node.op, kept)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        def with_truth(operand: ast.expr) -> tuple[ast.expr, bool | None]:
            operand = self.visit(operand)
            return operand, bool(self._value(operand)) if _is_answer(operand) else None

        return self._operands(node, with_truth, is_test=False)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        node.test, truth = self._test(node.test)
        if truth is not None:
            return self.visit(node.body if truth else node.orelse)
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        return node

    def _block(self, statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in statements:
            result = self.visit(statement)
            for each in result if isinstance(result, list) else [result]:
                yield each
                if isinstance(each, ast.Return | ast.Raise):
                    return

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        node.test, truth = self._test(node.test)
        if truth is not None:
            return list(self._block(node.body if truth else node.orelse))
        node.body, node.orelse = list(self._block(node.body)), list(self._block(node.orelse))
        return [node] if node.body or node.orelse else []

    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        node.test, truth = self._test(node.test)
        return [] if truth else [node]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        read = _reads(node)
        self.generic_visit(node.args)
        while True:
            node.body = list(self._block(node.body))
            inner = [x for part in node.body for x in ast.walk(part)]
            stores = collections.Counter(
                x.id for x in inner if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
            )
            stores.update(x.arg for x in ast.walk(node) if isinstance(x, ast.arg))
            bound = {
                getattr(name, "id", ""): value for x in inner if isinstance(x, ast.stmt) for name, value in _bindings(x)
            }
            functions = {x.name for x in inner if isinstance(x, ast.FunctionDef)}
            gone: dict[str, ast.expr | None] = dict.fromkeys((read - _reads(node)) & {*bound, *functions})
            gone |= {name: value for name, value in bound.items() if stores[name] == 1 and _is_answer(value)}
            if not gone:
                return node
            node.body = [x for x in map(_WithoutLocals(gone).visit, node.body) if x]
