"""From edited syntax trees back to text. An unchanged statement keeps its layout, and all keep their comments."""

import ast
import copy
import functools
import itertools
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from faithful_ops.cli.lifting.sources import Import, lines_of, tree_of

WIDTH = 95
"""That of onnxscript's formatter."""
_INDENT = "    "
_STRING = re.compile(r"""("(?:[^"\\]|\\.)*")|'((?:[^'"\\]|\\.)*)'|('(?:[^'\\]|\\.)*')""")


def unparsed(code: ast.AST) -> str:
    """With double quotes."""
    return _STRING.sub(lambda x: x[1] or x[3] or f'"{x[2]}"', ast.unparse(ast.fix_missing_locations(code)))


@functools.cache
def _originals(module: str) -> dict[tuple[int, int], ast.stmt]:
    return {(x.lineno, x.col_offset): x for x in ast.walk(tree_of(module)) if isinstance(x, ast.stmt)}


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ()))) - 1


def _lead(lines: Sequence[str], statement: ast.stmt) -> int:
    """Where the comments above a statement begin."""
    first = _first_line(statement)
    while first and lines[first - 1].lstrip().startswith("#"):
        first -= 1
    return first


def _bare(statement: ast.stmt) -> ast.stmt:
    """Only the head of a compound statement, without decorators."""
    head = copy.copy(statement)
    vars(head).update(body=[ast.Pass()], orelse=[], decorator_list=[])
    return head


def _block(module: str, statements: Sequence[ast.stmt]) -> Iterator[str]:
    for index, statement in enumerate(statements or [ast.Pass()]):
        lines, original = lines_of(module), _original(module, statement)
        follows_function = index and isinstance(statements[index - 1], ast.FunctionDef)
        if follows_function or (index and original and not lines[_lead(lines, original) - 1].strip()):
            yield ""
        yield textwrap.indent(text_of(module, statement), _INDENT)


def _original(module: str, statement: ast.stmt) -> ast.stmt | None:
    found = _originals(module).get((vars(statement).get("lineno", 0), vars(statement).get("col_offset", 0)))
    return found if type(found) is type(statement) else None


def _signature(function: ast.FunctionDef) -> str:
    # A comma starts a parameter unless it is inside brackets, as in `tuple[int, int]` and `= (1, 1)`.
    items = re.findall(r"(?:\[.*?\]+|\(.*?\)|[^,])+", unparsed(function.args))
    items = [item.strip().replace("=", " = ", ":" in item) for item in items]
    return wrapped(f"def {function.name}(", items, f") -> {unparsed(function.returns)}:" if function.returns else "):")


def _parts(module: str, statement: ast.stmt) -> Iterator[str]:
    lines, original = lines_of(module), _original(module, statement)

    def copied(start: int, end: int | None) -> str:
        return re.sub("^elif ", "if ", textwrap.dedent("\n".join(lines[start:end])))

    if original and (comments := copied(_lead(lines, original), _first_line(original))):
        yield comments
    if original and ast.dump(original) == ast.dump(statement):
        yield copied(_first_line(original), original.end_lineno)
    elif not isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.If | ast.For | ast.While | ast.With):
        text = unparsed(copy.copy(statement))
        is_tuple = isinstance(value := getattr(statement, "value", None), ast.Tuple) and len(value.elts) > 1
        yield re.sub(r"(= |^return )\((.*)\)$", r"\1\2", text) if is_tuple else text
    else:
        yield from (f"@{unparsed(decorator)}" for decorator in getattr(statement, "decorator_list", ()))
        if original and ast.dump(_bare(original)) == ast.dump(_bare(statement)):
            yield copied(original.lineno - 1, _lead(lines, vars(original)["body"][0])).rstrip()
        elif isinstance(statement, ast.FunctionDef):
            yield _signature(statement)
        else:
            yield unparsed(_bare(statement)).rpartition("\n")[0]
        yield from _block(module, statement.body)
        if otherwise := getattr(statement, "orelse", None):
            yield from ("else:", *_block(module, otherwise))


def text_of(module: str, statement: ast.stmt) -> str:
    """The statement, which was read from this module. The text is kept on it, since many kernels share a helper."""
    if isinstance(statement, ast.ClassDef) or "text" not in vars(statement):
        vars(statement)["text"] = "\n".join(_parts(module, statement))
    return vars(statement)["text"]


def wrapped(start: str, items: Sequence[str], end: str, indent: str = "") -> str:
    """A call or a tuple, on one line if it fits there, and else with an item on each."""
    line = f"{start}{', '.join(items)}{end}"
    return line if len(indent + line) <= WIDTH and "\n" not in line else _exploded(start, items, end)


def _exploded(start: str, items: Sequence[str], end: str) -> str:
    return "\n".join([start, *(textwrap.indent(f"{item},", _INDENT) for item in items), end])


def import_statement(imports: Sequence[Import]) -> str:
    """For one import, or for several from one module. They are in isort's order: constants, classes, the rest."""
    ordered = sorted(imports, key=lambda x: (not x.name.isupper(), not x.name[0].isupper(), _naturally(x.name)))
    names = [f"{x.name} as {x.alias}" if x.alias else x.name for x in ordered]
    line = f"from {imports[0].module} import {', '.join(names)}" if imports[0].module else f"import {names[0]}"
    return line if len(line) <= WIDTH else _exploded(f"from {imports[0].module} import (", names, ")")


def _naturally(name: str) -> list[str]:
    return [part.zfill(4) if part.isdigit() else part for part in re.split(r"(\d+)", name.lower())]


def import_groups(imports: Iterable[Import]) -> list[list[Import]]:
    """Those that go in one statement, together."""
    groups: dict[object, list[Import]] = {}
    for each in sorted(imports, key=import_place):
        groups.setdefault(each if each.alias or not each.module else each.module, []).append(each)
    return list(groups.values())


def import_place(each: Import) -> tuple[int, bool, str, str]:
    """A key for isort's order, in onnxscript's repository. The first item numbers the section."""
    is_standard = each.package in sys.stdlib_module_names
    section = 0 if each.package == "__future__" else 1 if is_standard else 3 if each.package == "onnxscript" else 2
    return section, bool(each.module), each.module or each.name, each.name


def import_block(groups: Iterable[Sequence[Import]], known: Mapping[tuple[Import, ...], str | None]) -> str:
    """The statements in their sections. `known` has the text of those that are written already."""
    ordered = sorted(groups, key=lambda group: import_place(group[0])[:3])
    sections = itertools.groupby(ordered, lambda group: import_place(group[0])[0])
    return "\n\n".join("\n".join(known.get(tuple(x)) or import_statement(x) for x in part) for _, part in sections)
