"""What a copy of onnxscript's torchlib has: which function translates which op, and where it stands."""

import ast
import functools
from dataclasses import dataclass
from pathlib import Path

import onnxscript

from faithful_ops.diagnose.files import BadFileError

OPS_FOLDER = Path("onnxscript/function_libs/torch_lib/ops")
INSTALLED = Path(onnxscript.__file__).parent.parent


@dataclass(frozen=True)
class Present:
    """A function that torchlib has now."""

    file: Path
    """From the root of the work tree."""
    node: ast.FunctionDef
    ops: tuple[str, ...]
    """A private function has none, and nor has a stub."""
    is_complex: bool

    @property
    def module(self) -> str:
        return ".".join(self.file.with_suffix("").parts)


def text_at(root: Path, file: Path) -> str:
    try:
        return (root / file).read_text(encoding="utf-8")
    except (FileNotFoundError, NotADirectoryError):
        raise BadFileError(f"{root} is not a work tree of onnxscript: it has no {file}.") from None
    except UnicodeDecodeError:
        raise BadFileError(f"{root / file} is not UTF-8 text.") from None


def parsed(text: str, file: Path) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise BadFileError(f"{file} is not valid Python: {error}.") from None


def registration_of(function: ast.FunctionDef) -> ast.Call | None:
    calls = (x for x in function.decorator_list if isinstance(x, ast.Call))
    return next((call for call in calls if ast.unparse(call.func) == "torch_op"), None)


@functools.lru_cache(maxsize=16)
def _functions_in(text: str, file: Path) -> list[Present]:
    found = []
    for node in parsed(text, file).body:
        if isinstance(node, ast.FunctionDef):
            call = registration_of(node)
            flags = {word.arg for word in call.keywords if ast.unparse(word.value) == "True"} if call else set()
            names = ast.walk(call.args[0]) if call and "private" not in flags else ()
            ops = tuple(str(name.value) for name in names if isinstance(name, ast.Constant))
            found.append(Present(file, node, ops, "complex" in flags))
    return found


def present_functions(root: Path) -> list[Present]:
    files = {OPS_FOLDER / "core.py", *(path.relative_to(root) for path in (root / OPS_FOLDER).glob("*.py"))}
    return [function for file in sorted(files) for function in _functions_in(text_at(root, file), file)]
