"""A failure in one of our stages is the same kind of error as one in torch's own, with a short message."""

import contextlib
import linecache
import re
import tempfile
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from faithful_ops.frontend.guards.assumptions import is_model
from faithful_ops.frontend.nodes import last_own_line
from faithful_ops.frontend.request import Request
from faithful_ops.onnx.context import RefusedError

_WAYS_OUT = {
    "DataDependent|data-dependent": "Python or torch needs a number here that only the data can give. Keep it in a "
    "tensor, state what you know of it with `torch._check`, or compute it outside the model and pass it in.",
    r"numpy\(\)|data pointer|data_ptr": "Tensors have no values while they are traced. Write this with torch's own "
    "functions, or move it out of `forward`.",
    "Constraints violated|dynamic_shapes": "Make `dynamic_shapes` mirror the inputs, and use `torch.export.Dim.AUTO` "
    "for an axis whose limits you do not know.",
    "": "See that the model runs on these inputs in PyTorch. If it does, write this step with other ops, or move it "
    "out of `forward`.",
}


class _Refused(torch.onnx.OnnxExporterError, ValueError):
    """A refusal is a ValueError on the plugin route too."""


def _users_line(error: BaseException) -> str | None:
    """The innermost line of the model's that was running, or that made the node which was."""
    own = ((frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__) if is_model(frame))
    frames = [f"{path}:{n}" for path, n in own if path != "<string>"]
    return frames[-1] if frames else last_own_line(str(error).partition("Original traceback:")[2])


def _in_short(error: Exception) -> str:
    """torch's first paragraph, without the graphs and the advice on logging that follow it."""
    cause = f"{type(error).__name__}: {str(error).strip()}".split("\n\n")[0]
    parts = [textwrap.shorten(cause, 500)]
    if line := _users_line(error):
        path, _, number = line.rpartition(":")
        parts.append(f"  at {line}: {linecache.getline(path, int(number)).strip()}".removesuffix(": "))
    return "\n".join([*parts, next(way for sign, way in _WAYS_OUT.items() if re.search(sign, cause))])


@contextlib.contextmanager
def stage(job: str, request: Request, *, runs_the_model: bool = True) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_refusal = isinstance(error, RefusedError)
        if isinstance(error, RefusedError):
            error.line = error.line or _users_line(error)
        is_short = runs_the_model and not is_refusal
        message = f"The export failed to {job}. {_in_short(error) if is_short else f'{type(error).__name__}: {error}'}"
        if request.settings["report"]:
            (folder := Path(request.settings["artifacts_dir"])).mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", -1, "utf-8", None, ".md", "onnx_export_", folder, False) as report:
                report.write(f"# The export failed to {job}\n\n```pytb\n{traceback.format_exc()}```\n")
            message += f"\nA report has been saved to {report.name}."
        raise (_Refused if is_refusal else torch.onnx.OnnxExporterError)(message) from error
