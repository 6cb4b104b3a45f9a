"""Gathering the definitions, methods and imports that some functions need, and no others."""

import ast
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from faithful_ops.cli.lifting import sources
from faithful_ops.cli.lifting.sources import Definition, Import, meaning_of
from faithful_ops.cli.lifting.specialising import PRESENT

_OPERATORS = {
    ast.Add: "add radd", ast.Sub: "sub rsub", ast.Mult: "mul rmul", ast.Div: "truediv rtruediv", ast.USub: "neg",
    ast.BitAnd: "and", ast.BitOr: "or", ast.Invert: "invert", ast.Lt: "lt gt", ast.Gt: "lt gt", ast.MatMult: "matmul",
}  # fmt: skip
_OPERATOR_METHODS = {kind: {f"__{name}__" for name in names.split()} for kind, names in _OPERATORS.items()}
_FOR_OPERATORS = set().union(*_OPERATOR_METHODS.values())


@dataclass(frozen=True)
class Part:
    """A top-level statement."""

    home: Definition
    statement: ast.stmt


def _uses(part: Part, code: ast.AST) -> tuple[list[Definition | Import], set[str]]:
    """What the code names, and the methods that it may call. The answer is kept on the node, which may be shared."""
    if "uses" not in vars(code):
        nodes = list(ast.walk(code))
        meanings = [meaning_of(node) for node in nodes if isinstance(node, ast.Name)]
        meanings += [sources.resolve(part.home.module, name) for name in sources.quoted_names(code)]
        methods = {x.attr for x in nodes if isinstance(x, ast.Attribute)}
        methods |= {x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)}
        methods |= {name for x in nodes for name in _OPERATOR_METHODS.get(type(x), ())}
        methods |= {x.id for x in nodes if isinstance(x, ast.Name) and x.id == PRESENT}
        methods |= {f"__{x.attr.strip('_')}__" for x in nodes if isinstance(x, ast.Attribute)}  # as in `operator.add`
        vars(code)["uses"] = list(filter(None, meanings)), methods
    return vars(code)["uses"]


def _is_called(member: ast.stmt, methods: set[str]) -> bool:
    if not isinstance(member, ast.FunctionDef):
        return (_FOR_OPERATORS - methods).isdisjoint(sources.bound_names(member))
    # onnxscript calls `eval`, and Python the special methods.
    is_special = member.name == "eval" or (member.name.startswith("__") and member.name not in _FOR_OPERATORS)
    return is_special or member.name in methods


def _constants_first(helpers: Sequence[Part]) -> list[Part]:
    """Those that need no function."""
    constants, known = list[Part](), set[Definition]()
    for part in helpers:
        if isinstance(part.statement, ast.Assign | ast.AnnAssign) and all(
            isinstance(x, Import) or x in known for x in _uses(part, part.statement)[0]
        ):
            constants.append(part)
            known.update(Definition(part.home.module, name) for name in sources.bound_names(part.statement))
    return [*constants, *(part for part in helpers if part not in constants)]


def needed_by(roots: Sequence[Part], read: Callable[[Definition], ast.stmt]) -> tuple[list[Part], set[Import], bool]:
    """The helpers, without the methods that nothing calls; the imports; and whether torchlib's function is called."""
    methods: set[str] = set()

    def visit(part: Part) -> None:
        pieces: list[ast.AST] = [statement := part.statement]
        if isinstance(statement, ast.ClassDef):
            statement = copy.copy(statement)
            statement.body = [member for member in statement.body if _is_called(member, methods)]
            pieces = [*statement.bases, *statement.decorator_list, *statement.body]
        for piece in pieces:
            meanings, called = _uses(part, piece)
            methods.update(called)
            for meaning in meanings:
                if isinstance(meaning, Import):
                    imports.add(meaning)
                elif meaning not in seen:
                    seen.update(Definition(meaning.module, name) for name in sources.bound_names(read(meaning)))
                    visit(Part(meaning, read(meaning)))
        if part not in roots:
            helpers.append(Part(part.home, statement))

    while True:
        helpers, imports, seen, known = list[Part](), set[Import](), {root.home for root in roots}, len(methods)
        for root in roots:
            visit(root)
        if len(methods) == known:
            return _constants_first(helpers), imports, PRESENT in methods
