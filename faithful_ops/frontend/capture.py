"""Tracing the model's Python code. It is the only stage that patches torch, and private.py says why it does."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from faithful_ops.frontend import isolation, private
from faithful_ops.frontend.forms import TraceableForms
from faithful_ops.frontend.guards.assumptions import Notes, noting
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.patching import patched
from faithful_ops.frontend.request import Request
from faithful_ops.ops.recurrent.tracing import fresh_dispatch, steady_weights
from faithful_ops.registry import define_own_ops


def _counts_as_integers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    items, *places = original(*args, **kwargs)
    return items, *(x if x.dtype == torch.int64 else x.new_empty(x.shape, dtype=torch.int64) for x in places)


def _keep_sizes_symbolic(original: Callable[..., Any], dtype: torch.dtype) -> Any:
    convert = original(dtype)
    if not dtype.is_complex:
        return convert
    return lambda x: torch.sym_float(x) if isinstance(x, torch.SymInt | torch.SymFloat) else convert(x)


@contextlib.contextmanager
def tracing(options: Options, notes: Notes) -> Iterator[None]:
    """For all that traces, which decomposing a program does once more. What is assumed of sizes goes into `notes`."""
    private.require_all()
    define_own_ops()
    hooks: dict[str, Callable[..., Any]] = {"override_composites": isolation.overriding_composites}
    if "complex" in options:
        hooks["dtype_to_type_ctor"] = _keep_sizes_symbolic
    if "arguments" in options and torch.__version__ < "2.9":
        hooks["traced_unique"] = _counts_as_integers
    with patched(hooks), noting(notes) if "guards" in options else contextlib.nullcontext():
        yield


def _attempt(strategy: Any, request: Request, options: Options) -> Any:
    model, settings = request.model, request.settings
    trace = strategy(verbose=settings["verbose"] is not False, artifacts_dir=settings["artifacts_dir"])
    with contextlib.ExitStack() as stack:
        # A model that fills a cache on its first call would be left with the trace's tensors, which have no values.
        stack.enter_context(isolation.standing_in(model))
        stack.enter_context(fresh_dispatch())
        if options.families and "NonStrict" in strategy.__name__:
            stack.enter_context(steady_weights(model))
            stack.enter_context(TraceableForms(options))
        return trace(model, request.args, request.kwargs, dynamic_shapes=request.shapes)


def as_an_export(function: Callable[..., Any]) -> Callable[..., Any]:
    """Models ask `torch.onnx.is_in_onnx_export()`. The exporter of torch 2.7 leaves that false."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (private.exporting(function) if torch.__version__ >= "2.8" else function)(*args, **kwargs)

    return call


def capture(request: Request, options: Options, on_attempt: Callable[[Any], None]) -> torch.export.ExportedProgram:
    """Try the exporter's ways of tracing in its order. If all fail, the first one's error is the cause."""
    if isinstance(request.model, torch.export.ExportedProgram):
        return request.model
    errors = []
    # Unasked, torch 2.8 goes on to a draft, which keeps the example's side of each branch on data.
    for strategy in (x for x in private.strategies if "Draft" not in x.__name__ or torch.__version__ >= "2.9"):
        on_attempt(result := _attempt(strategy, request, options))
        if result.exported_program is not None:
            return result.exported_program
        errors.append(result.exception)
    raise errors[0]
