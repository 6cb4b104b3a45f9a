"""From FX nodes, ONNX nodes, stacks and exceptions to the user's own module and line."""

import ast
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch

from faithful_ops import private
from faithful_ops.diagnose.report.records import Place

_NOT_THE_USERS = (
    *(str(Path(path).parent / "_")[:-1] for path in (torch.__file__, sympy.__file__, Path(__file__).parent)),
    *(str(getattr(sys.modules[name], "__file__", "<")) for name in ("contextlib", "functools")),
    "<eval_with_key>",
    "<frozen",
    "<string>",
)


def op_name(target: Any) -> str:
    """As the catalogue spells it: "aten::add.Tensor"."""
    if isinstance(target, private.OpOverload):
        return str(target.name())
    return str(getattr(target, "__name__", target))


def _last_own(frames: Iterable[tuple[str, Any]]) -> str | None:
    return next(
        (f"{path}:{line}" for path, line in reversed(list(frames)) if not path.startswith(_NOT_THE_USERS)), None
    )


def _in_trace(stack_trace: str | None) -> str | None:
    return _last_own(re.findall(r'File "(.+?)", line (\d+)', stack_trace or ""))


def _path(scopes: Iterable[str]) -> str:
    return next((scope for scope in reversed(list(scopes)) if scope != "_empty_nn_module_stack_from_metadata_hook"), "")


def of_node(node: torch.fx.Node) -> Place:
    scopes = (path for path, _ in (node.meta.get("nn_module_stack") or {}).values())
    return Place(_path(scopes), _in_trace(node.meta.get("stack_trace")))


def of_onnx_node(metadata: dict[str, str]) -> tuple[str | None, Place]:
    """The ATen op that an ONNX node came from, and its place."""
    scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))
    target = re.search(r"target=torch\.ops\.(\w+)\.([\w.]+?)(\.default)?\]", metadata.get("pkg.torch.onnx.fx_node", ""))
    place = Place(_path(scopes[:-1]), _in_trace(metadata.get("pkg.torch.onnx.stack_trace")))
    return target and f"{target[1]}::{target[2]}", place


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


def of_error(error: BaseException, model: Any) -> Place:
    place = of_stack(traceback.walk_tb(error.__traceback__), model)
    # An error in a later pass over the graph quotes the traced stack.
    quoted = _in_trace(str(error).partition("Original traceback:")[2])
    return Place(place.module, quoted or place.source)


def summary(error: BaseException) -> str:
    """One line of an exception's message."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[\d;]*m", "", str(error)).splitlines() if line.strip()]
    first = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : | For more information.*", "", lines[0]) if lines else ""
    details = [line[2:] for line in lines[1:2] if line.startswith("- ")]
    message = " ".join([first, *details])
    return f"{type(error).__name__}: {message if len(message) <= 400 else message[:400] + '...'}".removesuffix(": ")
