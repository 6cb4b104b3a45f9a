"""One kernel and its helpers as a module that stands alone, in the form of onnxscript's torchlib."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from faithful_ops.onnx.target import Fault
from faithful_ops.registry import Entry, catalogue
from faithful_ops.targets import DEFAULT

_OWN = "faithful_ops."
_TORCHLIB_IMPORTS = (
    "from onnxscript.function_libs.torch_lib.registration import torch_op",
    "from onnxscript.onnx_types import TensorType",
)
_ABOUT_THE_CONDITION = (
    "# The kernel is for the calls where this holds. `call` has the arguments as attributes.\n"
    "# For the other calls, keep torchlib's present body."
)
# Where PyTorch's OpInfo name is not the op's own.
_OP_INFO_NAMES = {
    "embedding_bag": "nn.functional.embedding_bag",
    "_embedding_bag": "ops.aten.embedding_bag",
    "_embedding_bag_forward_only": "ops.aten.embedding_bag",
    "embedding_renorm": "ops.aten.embedding_renorm",
    "_fft_c2c": "ops.aten._fft_c2c",
    "_fft_c2r": "ops.aten._fft_c2r",
    "_fft_r2c": "ops.aten._fft_r2c",
    "linear": "nn.functional.linear",
}


@dataclass(frozen=True)
class _Module:
    lines: list[str]
    definitions: dict[str, ast.stmt]
    """The top-level statement that binds each name."""


def _bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.split(".")[0] for alias in statement.names]
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else getattr(statement, "targets", [])
    return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]


def _default_target() -> str:
    """As a statement, without the records that it is made from."""

    def listed(prefix: str, members: Iterable[object]) -> str:
        return f"[{', '.join(sorted(f'{prefix}.{x.name}' for x in members if isinstance(x, Fault | ir.DataType)))}]"

    missing = "".join(f'    "{op}": {listed("ir.DataType", types)},\n' for op, types in DEFAULT.missing.items())
    flags = f"faults={listed('Fault', DEFAULT.faults)}, borrowed_faults={listed('Fault', DEFAULT.borrowed_faults)}"
    return f'TARGETS = {{"cpu": Target("cpu", {{\n{missing}}}, {flags}, branches_on_data={DEFAULT.branches_on_data})}}'


@functools.cache
def _module(name: str) -> _Module:
    source = inspect.getsource(sys.modules[name])
    if name == Fault.__module__:
        source += _default_target()
    definitions = {bound: statement for statement in ast.parse(source).body for bound in _bound_names(statement)}
    return _Module(source.splitlines(), definitions)


def _is_kernel(module: str, statement: ast.stmt) -> bool:
    function = vars(sys.modules[module]).get(statement.name) if isinstance(statement, ast.FunctionDef) else None
    return any(entry.function is function for entry in catalogue())


class _Collector:
    """Gathers definitions, each after those that it uses."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.blocks: list[str] = []
        self._owners: dict[str, tuple[str, ast.stmt]] = {}

    def add(self, module: str, name: str) -> None:
        source = _module(module)
        statement = source.definitions[name]
        if isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith(_OWN):
            self.add(str(statement.module), name)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            alias = statement.names[_bound_names(statement).index(name)]
            start = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
            self.imports.add(f"{start}import {ast.unparse(alias)}")
        elif name not in self._owners:
            self._owners.update(dict.fromkeys(_bound_names(statement), (module, statement)))
            self._add_definition(module, source, statement)
        elif ast.dump(self._owners[name][1]) != ast.dump(statement):
            raise LookupError(f"{name} means two things, in {module} and {self._owners[name][0]}; rename one")

    def _add_names_in(self, module: str, code: ast.AST) -> None:
        for node in ast.walk(code):
            if isinstance(node, ast.Name) and node.id in _module(module).definitions:
                self.add(module, node.id)

    def add_condition(self, module: str, kernel: str) -> list[str]:
        """The kernel's `when` as a statement, if it has one. It may stand in a helper that makes the decorator."""
        definitions = _module(module).definitions
        (decorator,) = getattr(definitions[kernel], "decorator_list", [])
        maker = definitions[decorator.func.id]
        keywords = (node for part in (decorator, maker) for node in ast.walk(part) if isinstance(node, ast.keyword))
        when = next((word.value for word in keywords if word.arg == "when" and ast.unparse(word.value) != "when"), None)
        if when is None:
            return []
        self._add_names_in(module, when)
        return [f"{_ABOUT_THE_CONDITION}\nAPPLIES = {ast.unparse(when)}"]

    def _add_definition(self, module: str, source: _Module, statement: ast.stmt) -> None:
        decorators = getattr(statement, "decorator_list", [])
        # A kernel's own decorator is for our catalogue, so neither it nor what it names comes along.
        left_out = decorators if _is_kernel(module, statement) else []
        for part in ast.iter_child_nodes(statement):
            if part not in left_out:
                self._add_names_in(module, part)
        first = (decorators[0] if decorators and not left_out else statement).lineno - 1
        while first and source.lines[first - 1].startswith("#"):
            first -= 1
        self.blocks.append("\n".join(source.lines[first : statement.end_lineno]))


def _with_torchlib_signature(source: str) -> str:
    """torchlib reads a kernel's annotations, and knows only tensors and plain Python types."""
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    arguments = function.args
    for argument in (*arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg):
        if argument is not None and argument.annotation is not None:
            text = ast.unparse(argument.annotation)
            if text not in ("bool", "int", "float", "str"):
                argument.annotation = ast.Name("TensorType") if text == "ir.Value" else None
    lines = source.splitlines()
    header_end = next(index for index, line in enumerate(lines) if line.endswith(":") and ") ->" in line)
    lines[function.lineno - 1 : header_end + 1] = [f"def {function.name}({ast.unparse(arguments)}):"]
    return "\n".join(lines)


def _find(op: str) -> Entry:
    name = op.replace("aten.", "aten::", 1).removesuffix(".default")
    names = {name, f"aten::{name}"}
    found = [entry for entry in catalogue() if names & {entry.op, entry.op.split(".")[0], entry.function.__name__}]
    if found:
        return min(found, key=lambda entry: (entry.on_tensors, entry.op not in names))
    raise LookupError(f"No kernel is called {op!r}; `faithful-ops kernels` lists them.")


def lifted_module(op: str) -> str:
    """The source of the kernel for `op`: an ATen name such as "aten::add.Tensor" or "add", or a function's name."""
    entry = _find(op)
    function = entry.function
    if entry.on_tensors or function.__name__ not in _module(function.__module__).definitions:
        raise LookupError(f"{entry.op} is served by a rule for many ops, which has no torchlib form.")
    collector = _Collector()
    collector.add(function.__module__, function.__name__)
    definition = collector.blocks.pop()
    condition = collector.add_condition(function.__module__, function.__name__)
    ops = tuple(other.op for other in catalogue() if other.function is function and not other.op.startswith("faithful"))
    flag = "" if "real" in entry.inputs else ", complex=True"
    decorators = f"@torch_op({ops!r}, trace_only=True{flag})\n"
    imports = sorted({*collector.imports, *_TORCHLIB_IMPORTS})
    name = entry.op.split("::")[1].split(".")[0]
    row = f'TorchLibOpInfo("{_OP_INFO_NAMES.get(name, name)}", {function.__name__}{flag}),'
    header = (
        f'"""{function.__name__}, from faithful_ops (MIT licence).\n\n'
        f"Fixes: {entry.fixes}.\nError bound: {entry.bound}.\n\n"
        f'The row for TESTED_TORCHLIB_OPS in torchlib\'s ops_test_data.py:\n\n    {row}\n"""\n\n'
    )
    kernel = decorators + _with_torchlib_signature(definition)
    return "\n\n\n".join([header + "\n".join(imports), *collector.blocks, *condition, kernel]) + "\n"
