"""A failure in one of our stages is the same kind of error as one in torch's own."""

import contextlib
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from faithful_ops.frontend.request import Request
from faithful_ops.onnx.context import RefusedError


class _Refused(torch.onnx.OnnxExporterError, ValueError):
    """A refusal is a ValueError on the plugin route too."""


@contextlib.contextmanager
def stage(job: str, request: Request) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"The export failed to {job}. {type(error).__name__}: {error}"
        if request.settings["report"]:
            (folder := Path(request.settings["artifacts_dir"])).mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", -1, "utf-8", None, ".md", "onnx_export_", folder, False) as report:
                report.write(f"# The export failed to {job}\n\n```pytb\n{traceback.format_exc()}```\n")
            message += f"\nA report has been saved to {report.name}."
        raise (_Refused if isinstance(error, RefusedError) else torch.onnx.OnnxExporterError)(message) from error
