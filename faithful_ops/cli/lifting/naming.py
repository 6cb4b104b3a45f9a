"""Giving each lifted definition a name that is free where it goes, and writing it under that name."""

import ast
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from faithful_ops.cli.lifting import printing, sources
from faithful_ops.cli.lifting.adapting import Function, Lifted
from faithful_ops.cli.lifting.gathering import Part
from faithful_ops.cli.lifting.sources import Definition, meaning_of
from faithful_ops.cli.lifting.specialising import PRESENT


@dataclass(frozen=True)
class Code:
    helpers: str
    functions: list[str]
    found: list[ast.stmt]
    """The helpers that were there already."""


def _candidates(name: str) -> Iterator[str]:
    yield from (name, private := f"_{name.lstrip('_')}")
    yield from (f"{private}_{number}" for number in itertools.count(2))


@functools.lru_cache(maxsize=4096)
def _names_in(code: ast.AST) -> list[ast.Name]:
    """Many kernels share a helper, or a method."""
    if isinstance(code, ast.ClassDef):
        return [name for part in ast.iter_child_nodes(code) for name in _names_in(part)]
    return [node for node in ast.walk(code) if isinstance(node, ast.Name)]


def _renamed(part: Part, names: Mapping[Definition, str], present: str) -> ast.stmt:
    def new_name(node: ast.AST) -> str | None:
        """None if it stays."""
        if isinstance(node, ast.Name) and node.id == PRESENT:
            return present
        if isinstance(node, ast.Name) and isinstance(meaning := meaning_of(node), Definition):
            return None if names.get(meaning, node.id) == node.id else names[meaning]
        return None

    own = {name: names.get(Definition(part.home.module, name), name) for name in sources.bound_names(part.statement)}
    if all(old == new for old, new in own.items()) and not any(map(new_name, _names_in(part.statement))):
        return part.statement
    statement = copy.deepcopy(part.statement)
    for node in ast.walk(statement):
        vars(node).pop("text", None)
        if isinstance(node, ast.Name):
            is_target = isinstance(node.ctx, ast.Store) and isinstance(statement, ast.Assign | ast.AnnAssign)
            node.id = own.get(node.id, node.id) if is_target else new_name(node) or node.id
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        statement.name = own[statement.name]
    return statement


def registration(ops: tuple[str, ...], *flags: str) -> str:
    """The decorator, as onnxscript's formatter would leave it."""
    names = [f'"{op}"' for op in ops]
    first = names[0] if len(names) == 1 else printing.wrapped("(", names, ")", " " * len("    ,"))
    return printing.wrapped("@torch_op(", [first, *flags], ")")


def _registered(function: Function, text: str) -> str:
    flags = ("trace_only=True", *["complex=True"] * function.is_complex)
    return f"{registration(function.ops, *flags)}\n{text}" if function.ops else text


def written(lifted: Lifted, present: str, taken: Mapping[str, ast.stmt]) -> Code:
    """`present` is the name for torchlib's function, and `taken` has the statements that bind names already.

    A helper that is there already, as after the patch for a sister op, is left out.
    """
    names = {function.home: function.name for function in lifted.functions}
    used, new = {present, *names.values(), *(x.bound for x in lifted.imports)}, []
    found: list[ast.stmt] = []
    for part in lifted.helpers:
        homes = [Definition(part.home.module, name) for name in sources.bound_names(part.statement)]
        for choice in zip(*(_candidates(home.name) for home in homes), strict=False):
            names.update(zip(homes, choice, strict=True))
            others = [taken[name] for name in choice if name in taken]
            if used.isdisjoint(choice) and (
                not others or ast.dump(others[0]) == ast.dump(_renamed(part, names, present))
            ):
                used.update(choice)
                new += [] if others else [part]
                found += others
                break

    def text(part: Part) -> str:
        return printing.text_of(part.home.module, _renamed(part, names, present))

    helpers, is_constant = "", False
    for part in new:
        follows_one, is_constant = is_constant, isinstance(part.statement, ast.Assign | ast.AnnAssign)
        helpers += ("\n" if follows_one and is_constant else "\n\n\n") + text(part)
    return Code(helpers.lstrip("\n"), [_registered(function, text(function)) for function in lifted.functions], found)
