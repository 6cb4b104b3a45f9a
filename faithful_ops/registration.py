"""Sending the exports of a whole process through our pipeline."""

import contextlib
import functools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from faithful_ops import pipeline
from faithful_ops.frontend import private
from faithful_ops.frontend.capture import is_tracing
from faithful_ops.frontend.lowered import Lowered
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.patching import patched
from faithful_ops.frontend.request import Request

_lock, _patches = threading.Lock(), contextlib.ExitStack()
_options: Options | None = None


def _export(original: Callable[..., Any], model: Any, *args: Any, **settings: Any) -> Any:
    if (options := _options) is None or isinstance(model, Lowered):
        return original(model, *args, **settings)
    # torch 2.8 adds these for its fallback on the legacy exporter, which would have none of our kernels.
    settings.pop("legacy_export_kwargs", None)
    return pipeline.export(Request(model, *args, **settings), options)


def _trace_program(original: Callable[..., Any], model: Any, *args: Any, **settings: Any) -> Any:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    is_users = next(name for name in callers if not str(name).startswith("faithful_ops")) == "torch.export"
    if (options := _options) is None or is_tracing() or not is_users or settings.get("preserve_module_call_signature"):
        return original(model, *args, **settings)
    return pipeline.trace(options, model, *args)


def _legacy_export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    warn_legacy_once()
    return original(*args, **kwargs)


@functools.cache
def warn_legacy_once() -> None:
    warnings.warn(
        "faithful_ops is registered, but its kernels are not in use: this export goes through the legacy "
        "TorchScript exporter. Pass dynamo=True to torch.onnx.export.",
        stacklevel=6,
    )


def registered() -> Options | None:
    return _options


def set_registered(options: Options | None) -> Options | None:
    """Set the options of the whole process, and return those before."""
    global _options
    with _lock:
        if options is None:
            _patches.close()
        elif _options is None:
            private.require_all()
            hooks = {"export_compat": _export, "trace_program": _trace_program, "legacy_export": _legacy_export}
            _patches.enter_context(patched(hooks, all_threads=True))
        before, _options = _options, options
        return before
