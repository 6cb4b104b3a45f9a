"""Tracing the model's Python code. It is the only stage that patches torch, and private.py says why it does."""

import contextlib
import contextvars
import functools
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from faithful_ops.frontend import isolation, private
from faithful_ops.frontend.forms import TraceableForms
from faithful_ops.frontend.gradients import traced_below_autograd
from faithful_ops.frontend.guards.assumptions import Notes, deciding, noting, watching_numbers
from faithful_ops.frontend.guards.axes import FreeAxes
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.patching import patched
from faithful_ops.frontend.paths.exploring import Explorer, Paths
from faithful_ops.frontend.paths.recording import Recording
from faithful_ops.frontend.request import Request
from faithful_ops.frontend.state import assignments_as_writes
from faithful_ops.frontend.surroundings import StartAgain, Surroundings
from faithful_ops.onnx.context import RefusedError, holding
from faithful_ops.ops.quantized.stand_ins import quantized_stand_ins
from faithful_ops.ops.recurrent.tracing import fresh_dispatch, steady_weights
from faithful_ops.registry import define_own_ops

_is_tracing = contextvars.ContextVar("is_tracing", default=False)


def is_tracing() -> bool:
    return _is_tracing.get()


def _counts_as_integers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    items, *places = original(*args, **kwargs)
    return items, *(x if x.dtype == torch.int64 else x.new_empty(x.shape, dtype=torch.int64) for x in places)


def _keep_sizes_symbolic(original: Callable[..., Any], dtype: torch.dtype) -> Any:
    convert = original(dtype)
    if not dtype.is_complex:
        return convert
    return lambda x: torch.sym_float(x) if isinstance(x, torch.SymInt | torch.SymFloat) else convert(x)


def _has_a_quotient(original: Callable[..., bool], formula: sympy.Basic) -> bool:
    return original(formula) or any(type(x).__name__ == "IntTrueDiv" for x in formula.atoms(sympy.Function))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch logs the whole traceback when an op refuses its sizes, and then raises. We try such sizes on purpose."""
    logger = logging.getLogger(private.FAKE_LOGGER)
    logger.addFilter(is_shown := lambda record: not record.exc_info)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@contextlib.contextmanager
def tracing(options: Options) -> Iterator[Notes]:
    """For all that traces, which decomposing a program does once more. It gives what is assumed of sizes."""
    private.require_all()
    define_own_ops()
    for fill in filter(callable, (private.dynamo_rules, private.dynamo_answers)):  # torch 2.7 has a plain table.
        fill()
    hooks: dict[str, Callable[..., Any]] = {"override_composites": isolation.overriding_composites}
    if "complex" in options:
        hooks["dtype_to_type_ctor"] = _keep_sizes_symbolic
    if "arguments" in options:
        hooks["cannot_be_written"] = _has_a_quotient
    if "arguments" in options and torch.__version__ < "2.9":
        hooks["traced_unique"] = _counts_as_integers
    notes: Notes = {}
    noted = noting(notes) if "guards" in options else contextlib.nullcontext()
    with holding(_is_tracing, True), patched(hooks), noted, _quietly():
        yield notes


def _trace_once(
    strategy: Any,
    request: Request,
    options: Options,
    surroundings: Surroundings,
    on_attempt: Callable[[Any], None],
    recording: Recording | None,
    inputs: Any,
) -> torch.export.ExportedProgram:
    model, settings, is_example = (
        request.model,
        request.settings,
        recording is None or (recording.path.point is None and not recording.path.given),
    )
    trace = strategy(verbose=is_example and settings["verbose"] is not False, artifacts_dir=settings["artifacts_dir"])
    with contextlib.ExitStack() as stack:
        # A model that fills a cache on its first call would be left with the trace's tensors, which have no values.
        stack.enter_context(isolation.standing_in(model))
        stack.enter_context(fresh_dispatch())
        if options.families and "NonStrict" in strategy.__name__:
            stack.enter_context(steady_weights(model))
            if "quantized" in options:
                stack.enter_context(quantized_stand_ins(model))
            stack.enter_context(TraceableForms(options, surroundings.see_call, surroundings.has_gradients))
            stack.enter_context(surroundings.around(model))
            stack.enter_context(watching_numbers(surroundings.see_number))
            if "state" in options and not isinstance(model, torch.jit.ScriptModule):
                stack.enter_context(assignments_as_writes(model))
            stack.enter_context(surroundings.rolling_loops(model))
            if recording:
                stack.enter_context(recording.around(model, surroundings.around))
            if surroundings.has_gradients:
                stack.enter_context(traced_below_autograd(model))
        elif recording:
            stack.enter_context(deciding(recording))
        if "guards" in options and "JitTrace" in strategy.__name__:
            # This last resort of torch 2.7 only warns when it keeps the example's data.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("error", category=torch.jit.TracerWarning, module=r"(?!torch\.)")
        printed = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        result = trace(model, *inputs, dynamic_shapes=request.shapes)
    if is_example:
        if result.exported_program is None and surroundings.ask_for_less():
            raise StartAgain
        if result.exported_program is not None:
            surroundings.see_program(model, inputs)
        on_attempt(result)
    if result.exported_program is None:
        raise result.exception
    if is_example:  # torch prints the whole graph of a trace that fails.
        sys.stderr.write(printed.getvalue())
    return result.exported_program


def _trace(*args: Any) -> torch.export.ExportedProgram:
    while True:
        with contextlib.suppress(StartAgain):
            return _trace_once(*args)


def as_an_export(function: Callable[..., Any]) -> Callable[..., Any]:
    """Models ask `torch.onnx.is_in_onnx_export()`. The exporter of torch 2.7 leaves that false."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (private.exporting(function) if torch.__version__ >= "2.8" else function)(*args, **kwargs)

    return call


def capture(
    request: Request,
    options: Options,
    notes: Notes,
    surroundings: Surroundings,
    on_attempt: Callable[[Any], None] = lambda _: None,
) -> torch.export.ExportedProgram:
    """Try the exporter's ways of tracing in its order. If all fail, the first one's error is the cause.

    It gives the program of the example's path, which holds all the paths in `paths`.
    """
    model, inputs, errors = request.model, (request.args, request.kwargs), list[Exception]()
    if isinstance(model, torch.export.ExportedProgram):
        if paths := getattr(model, "paths", None):
            notes.update({FreeAxes(trace.program).shape_env: trace.notes for trace in paths.traces})
        return model
    # Unasked, torch 2.8 goes on to a draft, which keeps the example's side of each branch on data.
    ways = [(x, False) for x in private.strategies if "Draft" not in x.__name__ or torch.__version__ >= "2.9"]
    explores = (
        "guards" in options and isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)
    )
    # The strict tracer can leave a number from data symbolic, so fixing one comes after it.
    ways[2:2] = [(ways[0][0], True)] * explores
    for strategy, fixes_counts in ways:
        if fixes_counts and "DataDependent" not in type(errors[0]).__name__:
            continue
        trace = functools.partial(_trace, strategy, request, options, surroundings, on_attempt)
        found = Paths(model, inputs, request.named_shapes)
        explorer = Explorer(found, notes, trace) if explores else None
        try:
            program = explorer.start(fixes_counts) if explorer else trace(None, inputs)
        except RefusedError:  # The strict tracer would only hide the cause.
            raise
        except Exception as error:
            if surroundings.is_as_in_eager:  # It would take the route that gives other results.
                raise
            errors.append(error)
            continue
        if explorer:
            explorer.explore()
            program, found.code = private.copy_of(program), program.graph_module.code
            vars(program)["paths"] = found
        return program
    raise errors[0]
