"""From FX nodes, ONNX nodes, stacks and exceptions to the user's own module and line."""

import ast
import itertools
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch

from faithful_ops.diagnose.report.records import Place
from faithful_ops.frontend import private
from faithful_ops.frontend.lowering.recorder import ORIGIN

_NOT_THE_USERS = (
    *(str(Path(path).parent / "_")[:-1] for path in (torch.__file__, sympy.__file__, Path(__file__).parent)),
    *(str(getattr(sys.modules[name], "__file__", "<")) for name in ("contextlib", "functools")),
    "<eval_with_key>",
    "<frozen",
    "<string>",
)
_EXPORT_ENTRY = str(Path("torch", "export", "__init__.py"))


def op_name(target: Any) -> str:
    """As the catalogue spells it: "aten::add.Tensor"."""
    if isinstance(target, private.OpOverload):
        return str(target.name())
    return str(getattr(target, "__name__", target))


def _last_own(frames: Iterable[tuple[str, Any]]) -> str | None:
    own = [f"{path}:{line}" for path, line in frames if not path.startswith(_NOT_THE_USERS)]
    return own[-1] if own else None


def _lines_in(stack_trace: str | None) -> list[tuple[str, int]]:
    return [(path, int(line)) for path, line in re.findall(r'File "(.+?)", line (\d+)', stack_trace or "")]


def _path(scopes: Iterable[str]) -> str:
    return next((scope for scope in reversed(list(scopes)) if scope != "_empty_nn_module_stack_from_metadata_hook"), "")


def of_node(node: torch.fx.Node) -> Place:
    scopes = (path for path, _ in (node.meta.get("nn_module_stack") or {}).values())
    return Place(_path(scopes), _last_own(_lines_in(node.meta.get("stack_trace"))))


def source_files(program: torch.export.ExportedProgram) -> set[str]:
    """The files of the code that made a program's nodes."""
    return {path for node in program.graph.nodes for path, _ in _lines_in(node.meta.get("stack_trace"))}


def of_short_line(line: str | None, sources: Iterable[str]) -> Place:
    """An ONNX file records "model.py:12". The folder is put back if just one of the sources has that name."""
    name, _, number = (line or "").rpartition(":")
    found = [path for path in sources if Path(path).name == name and not path.startswith(_NOT_THE_USERS)]
    return Place(source=f"{found[0]}:{number}" if len(found) == 1 else line)


def of_onnx_node(metadata: dict[str, str]) -> tuple[str | None, Place]:
    """The ATen op that an ONNX node came from, and its place."""
    scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))
    target = re.search(r"target=torch\.ops\.(\w+)\.([\w.]+?)(\.default)?\]", metadata.get("pkg.torch.onnx.fx_node", ""))
    place = Place(_path(scopes[:-1]), _last_own(_lines_in(metadata.get("pkg.torch.onnx.stack_trace"))))
    return target and f"{target[1]}::{target[2]}", place


def origin_of(metadata: dict[str, str]) -> str | None:
    """The op that the model called, even if it was decomposed on the way to this ONNX node: "aten::stft"."""
    origin = metadata.get(ORIGIN, "").removesuffix(".default").replace(".", "::", 1)
    return origin or of_onnx_node(metadata)[0]


def of_stack(frames: Iterable[tuple[FrameType, int]], model: Any) -> Place:
    frames = list(frames)
    paths = {id(module): path for path, module in model.named_modules()} if isinstance(model, torch.nn.Module) else {}
    inside = [paths[key] for frame, _ in frames if (key := id(frame.f_locals.get("self"))) in paths]
    return Place(_path(inside), _last_own((frame.f_code.co_filename, line) for frame, line in frames))


def frames_of(error: BaseException, within: Path) -> list[tuple[FrameType, int]]:
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if Path(frame.f_code.co_filename).is_relative_to(within)]


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)


def _is_installed(source: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(source).parts)


def _traced_lines(error: BaseException) -> tuple[str, list[tuple[str, int]]]:
    """The module and stack of what a pass over the traced graph was working on when it failed."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        held = list(frame.f_locals.values())
        # An assertion on sizes remembers the whole stack at which the model made it.
        for value in (value for value in held if type(value).__name__ == "RuntimeAssert"):
            stack = [(entry.filename, entry.lineno) for entry in value.stack.summary()]
            inside = itertools.takewhile(lambda entry: not entry[0].endswith(_EXPORT_ENTRY), reversed(stack))
            return "", list(inside)[::-1]
        for value in (value for value in held if isinstance(value, torch.fx.Node) and value.meta.get("stack_trace")):
            return of_node(value).module, _lines_in(value.meta["stack_trace"])
    return "", []


def of_error(error: BaseException, model: Any) -> tuple[Place, ...]:
    """The user's line that led to an error, and the library's line if it was raised inside one."""
    frames = list(traceback.walk_tb(error.__traceback__))
    module = of_stack(frames, model).module
    # An error in a later pass over the graph may quote the traced stack.
    lines = _lines_in(str(error).partition("Original traceback:")[2])
    lines = lines or [(frame.f_code.co_filename, line) for frame, line in frames]
    if _last_own(lines) is None:
        inner, lines = _traced_lines(error)
        module = module or inner
    home = getattr(sys.modules.get(type(model).__module__), "__file__", None)
    sources = (
        _last_own(entry for entry in lines if entry[0] == home),
        _last_own(entry for entry in lines if not _is_installed(entry[0])),
        _last_own(lines),
    )
    found = tuple(Place(module, source) for source in dict.fromkeys(sources) if source)
    return found or ((Place(module),) if module else ())


def summary(error: BaseException) -> str:
    """One line of an exception's message."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[\d;]*m", "", str(error)).splitlines() if line.strip()]
    first = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : | For more information.*", "", lines[0]) if lines else ""
    if guard := re.search(r"Name:'(This file needs .*?)' Status", first):
        return guard[1]
    # ONNX Runtime puts a source path and a C++ signature before the reason.
    first = re.sub(
        r"Non-zero status code returned while running |\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? ", "", first
    )
    details = [line[2:] for line in lines[1:2] if line.startswith("- ")]
    message = " ".join([first, *details])
    return f"{type(error).__name__}: {message if len(message) <= 400 else message[:400] + '...'}".removesuffix(": ")
