"""Checks on the inputs' sizes, so that a run fails where the traced program would no longer be the model."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import onnx_ir as ir
import sympy

from faithful_ops.onnx.context import target_suffers
from faithful_ops.onnx.editing import Inserter
from faithful_ops.onnx.names import name_values
from faithful_ops.onnx.size_formulas import text_of, value_of
from faithful_ops.onnx.target import Fault

MARK = "faithful_ops.guard"
"""The key, in a node's metadata, of the condition that the node helps to check."""
GUARDS, BRANCHES = "faithful_ops.guards", "faithful_ops.branches"
"""The keys, in a file's metadata, of two lists of conditions."""


@dataclass(frozen=True)
class Guard:
    """A condition that the inputs must meet, or by which the file branches."""

    axes: tuple[str, ...]
    """Such as ("x.shape[0]",). A condition on data has none."""
    condition: str
    """Such as "x.shape[0] > 4"."""
    line: str | None
    """Where the model assumed it, as `model.py:12`."""


@dataclass(frozen=True)
class Reason:
    """Why a run must fail."""

    line: str | None
    """As `path:12`."""
    message: str | None = None
    """The error that the model raises there."""
    is_limit: bool = False
    """The model is known or likely to have an answer there."""


@dataclass(frozen=True)
class Axis:
    input: int
    """The position of an input of the graph."""
    number: int | None
    """None if the input is itself a size."""


def short_line(line: str | None) -> str | None:
    """A file must not tell where it was made."""
    return line and PurePath(line).name


def needs(condition: str, reason: Reason) -> str:
    """The name for the node of a check. It is the one text of ours that a runtime's message quotes."""
    where = f" ({short_line(reason.line)})" if reason.line else ""
    return f"This file needs {condition}{where}{f': {reason.message}' if reason.message else ''}"


def _axis_name(tensor: str | None, number: int | None) -> str:
    return f"{tensor}{'' if number is None else f'.shape[{number}]'}"


def text_with_names(formula: sympy.Basic, axes: Mapping[sympy.Symbol, tuple[str | None, int | None]]) -> str:
    return text_of(formula, {symbol: _axis_name(*axis) for symbol, axis in axes.items()})


def described(formula: sympy.Basic, axes: Mapping[sympy.Symbol, Axis], graph: ir.Graph, line: str | None) -> Guard:
    named = {symbol: (graph.inputs[axes[symbol].input].name, axes[symbol].number) for symbol in formula.free_symbols}
    return Guard(
        tuple(sorted(_axis_name(*axis) for axis in named.values())), text_with_names(formula, named), short_line(line)
    )


def guards_of(model: ir.Model, key: str = GUARDS) -> list[Guard]:
    """The guards or the branches of an exported or stored model."""
    stored = json.loads(model.metadata_props.get(key, "[]"))
    return [Guard(tuple(item["axes"]), item["condition"], item["line"]) for item in stored]


def record(model: ir.Model, key: str, conditions: Iterable[Guard]) -> None:
    if items := [dataclasses.asdict(guard) for guard in dict.fromkeys(conditions)]:
        model.metadata_props[key] = json.dumps(items)


def _anchor(graph: ir.Graph, readers: Sequence[ir.Value]) -> ir.Node:
    """A new Identity that the results depend on. It is in front of all else, if one of these inputs is read."""
    source = next((x for x in readers if x.uses() and x.shape), graph.outputs[0])
    uses, node = list(source.uses()), ir.node("Identity", [source])
    passed = node.outputs[0]
    passed.type, passed.shape = source.type, source.shape
    if source in readers:
        graph.insert_before(graph[0], node)
        for reader, index in uses:
            reader.replace_input_with(index, passed)
    else:
        graph.append(node)
        passed.name, source.name = source.name, f"{source.name}_unguarded"
        graph.outputs[0] = passed
    return node


def _check(graph: ir.Graph, formula: sympy.Basic, axes: Mapping[sympy.Symbol, Axis], name: str) -> None:
    """Reshape a tensor to its own shape, which costs no copy, or else to a larger one, which every runtime refuses."""
    symbols = sorted(formula.free_symbols, key=str)
    anchor = _anchor(graph, [graph.inputs[axes[symbol].input] for symbol in symbols])
    anchor.metadata_props[MARK] = name
    add, source = Inserter(anchor), anchor.inputs[0]
    assert source is not None

    def size(symbol: sympy.Symbol) -> ir.Value:
        value, number = graph.inputs[axes[symbol].input], axes[symbol].number
        return value if number is None else add("Gather", add("Shape", value), number)

    with add.as_current():
        broken = add("Cast", add("Not", value_of(formula, size)), to=ir.DataType.INT64)
    if len(source.shape or ()) == 1 and target_suffers(Fault.RESHAPE_TO_A_VECTOR_NEVER_FAILS):
        # A scatter out of range fails too. Its zero starts a Slice of the whole vector.
        check = add("ScatterElements", [0], add("Unsqueeze", broken, [0]), [0])
        checked = add("Slice", source, check, add("Shape", source))
    else:
        tensor = source if source.shape else add("Unsqueeze", source, [0])
        check = add("Reshape", tensor, add("Add", add("Shape", tensor), broken), allowzero=1)
        checked = check if source.shape else add("Squeeze", check, [0])
    check.producer().name = name  # type: ignore[union-attr]
    anchor.replace_input_with(0, checked)


def fixed_axis(formula: sympy.Basic, axes: Mapping[sympy.Symbol, Axis]) -> Axis | None:
    """The axis of a tensor that this condition gives one size."""
    fixed = axes.get(formula.lhs) if isinstance(formula, sympy.Eq) and formula.rhs.is_Integer else None
    return fixed if fixed is not None and fixed.number is not None else None


def add_guards(
    model: ir.Model, conditions: Mapping[sympy.Basic, Reason], axes: Mapping[sympy.Symbol, Axis]
) -> list[Guard]:
    """One that fixes a size makes that size static, and needs no node."""
    graph, guards = model.graph, list[Guard]()
    # Each check goes in front of the others, and the model's first should be the first to fail.
    for formula, reason in reversed(list(conditions.items())):
        guards.insert(0, guard := described(formula, axes, graph, reason.line))
        if fixed := fixed_axis(formula, axes):
            value = graph.inputs[fixed.input]
            value.shape = ir.Shape(
                int(formula.rhs) if k == fixed.number else n for k, n in enumerate(value.shape or ())
            )
        elif graph.outputs:
            _check(graph, formula, axes, needs(guard.condition, reason))
    if guards:
        name_values(model)
    return guards
