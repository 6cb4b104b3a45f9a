"""Our own source as syntax trees, in which each global name knows the definition or the import that it stands for."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import NamedTuple

from faithful_ops.cli.lifting import stand_ins

STAND_INS = stand_ins.__name__
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Definition(NamedTuple):
    module: str
    name: str


class Import(NamedTuple):
    """`from module import name as alias`. Without a module, it is `import name as alias`."""

    module: str
    name: str
    alias: str | None = None

    @property
    def bound(self) -> str:
        return self.alias or self.name

    @property
    def package(self) -> str:
        return (self.module or self.name).partition(".")[0]


OPSET = Import("onnxscript.onnx_opset", "opset18", "op")


def imports_in(statement: ast.stmt) -> list[Import]:
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return []
    return [Import(getattr(statement, "module", None) or "", x.name, x.asname) for x in statement.names]


def bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else getattr(statement, "targets", [])
    assigned = [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return assigned or [x.bound for x in imports_in(statement)]


def _assigned_in(node: ast.AST) -> Iterator[str]:
    """The names that a statement or an expression binds in the scope around it."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, _COMPREHENSIONS):
        yield from (inner.target.id for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr))
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _assigned_in(child)


def free_names(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """The names that this code reads, and does not bind itself."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in local:
        yield node
    body: list[ast.AST] = []
    inner = local
    if isinstance(node, _SCOPES):
        body = [*node.body] if isinstance(node.body, list) else [node.body]
        arguments = () if isinstance(node, ast.ClassDef) else ast.iter_child_nodes(node.args)
        inner |= {x.arg for x in arguments if isinstance(x, ast.arg)} | {x for part in body for x in _assigned_in(part)}
    elif isinstance(node, _COMPREHENSIONS):
        local |= {name for generator in node.generators for name in _assigned_in(generator.target)}
    for child in ast.iter_child_nodes(node):
        # A method does not see the names of its class.
        is_method = isinstance(node, ast.ClassDef) and isinstance(child, ast.FunctionDef)
        yield from free_names(child, inner if child in body and not is_method else local)


def marked(code: ast.AST, module: str) -> ast.AST:
    """The code, with a note on each global name of where it is looked up. The note moves with the name."""
    for name in free_names(code):
        vars(name)["home"] = module
    return code


def expression(text: str, **parts: ast.expr) -> ast.expr:
    """Code with the global names of `stand_ins`, in which `parts` take the place of their names."""

    class Filling(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return parts.get(node.id, node)

    return Filling().visit(marked(ast.parse(text, mode="eval").body, STAND_INS))


def home_of(name: ast.Name) -> str | None:
    """None for a local name."""
    return vars(name).get("home")


@functools.cache
def lines_of(module: str) -> list[str]:
    return inspect.getsource(sys.modules[module]).splitlines()


@functools.cache
def tree_of(module: str) -> ast.Module:
    return ast.parse("\n".join(lines_of(module)))


@functools.cache
def statements_of(module: str) -> dict[str, ast.stmt]:
    """The top-level statement that binds each name. They are shared, so they must not be edited."""
    return {name: statement for statement in tree_of(module).body for name in bound_names(statement)}


def parsed_anew(definition: Definition) -> ast.stmt:
    """A marked copy of its statement, with the same line numbers."""
    statement = statements_of(definition.module)[definition.name]
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ()))) - 1
    text = "\n" * first + "\n".join(lines_of(definition.module)[first : statement.end_lineno])
    return marked(ast.parse(text), definition.module).body[0]  # type: ignore[attr-defined]


@functools.cache
def resolve(module: str, name: str) -> Definition | Import | None:
    """None for a builtin. A stand-in goes before the definition of the same name."""
    if (statement := statements_of(module).get(name)) is None:
        return None
    if name == OPSET.bound:
        return OPSET
    if found := next((x for x in imports_in(statement) if x.bound == name), None):
        return resolve(found.module, found.name) if found.package == "faithful_ops" else found
    has_stand_in = name in statements_of(STAND_INS) and not imports_in(statements_of(STAND_INS)[name])
    return Definition(STAND_INS if has_stand_in else module, name)


def meaning_of(name: ast.Name) -> Definition | Import | None:
    return vars(name).get("meaning") or (None if (home := home_of(name)) is None else resolve(home, name.id))


def name_for(definition: Definition) -> ast.Name:
    """It need not be in its module's source."""
    name = ast.Name(definition.name, ast.Load())
    vars(name).update(home=definition.module, meaning=definition)
    return name


def quoted_names(code: ast.AST) -> Iterator[str]:
    """Those in annotations that are strings."""
    for node in ast.walk(code):
        types = [getattr(node, field, None) for field in ("annotation", "returns")]
        if isinstance(node, ast.AnnAssign) and getattr(node.annotation, "id", "") == "TypeAlias":
            types.append(node.value)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "TypeVar":
            types += [word.value for word in node.keywords]
        for text in (x.value for part in types if part for x in ast.walk(part) if isinstance(x, ast.Constant)):
            if isinstance(text, str):
                yield from (name.id for name in free_names(ast.parse(text)))
