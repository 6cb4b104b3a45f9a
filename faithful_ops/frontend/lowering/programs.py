"""Lowering every path of a program, and joining them into the one graph that is translated."""

import contextlib
from dataclasses import dataclass
from typing import Any

import sympy
from torch.export import ExportedProgram

from faithful_ops.frontend.guards.assumptions import Kind, recorded_by_torch
from faithful_ops.frontend.guards.axes import FreeAxes
from faithful_ops.frontend.guards.choosing import tightest
from faithful_ops.frontend.guards.programs import as_guards, guards_of_program
from faithful_ops.frontend.guards.settling import guards_of_trace
from faithful_ops.frontend.lowering.assertions import ASSERTIONS
from faithful_ops.frontend.lowering.preparing import prepare
from faithful_ops.frontend.observer import Observer
from faithful_ops.frontend.paths.emitting import as_program
from faithful_ops.frontend.paths.exploring import Leaf, Paths, Trace
from faithful_ops.frontend.paths.joining import Guards, Joined, Joiner
from faithful_ops.frontend.paths.path import Path
from faithful_ops.frontend.paths.steps import Reader
from faithful_ops.frontend.state import state_of
from faithful_ops.frontend.target_limits import Traced
from faithful_ops.frontend.translation import Translator
from faithful_ops.onnx.context import RefusedError
from faithful_ops.onnx.guards import Axis, fixed_axis
from faithful_ops.onnx.target import Fault


@dataclass
class Findings:
    """What `lower` knows of a program, for the stages after it."""

    example: ExportedProgram
    """The example's path, lowered."""
    whole: ExportedProgram
    """All paths, for translation only."""
    translator: Translator
    traced: Traced
    joined: Joined
    axes: dict[sympy.Symbol, Axis]
    state: dict[str, Any]
    opset: int | None
    observer: Observer


def _paths_of(program: ExportedProgram) -> Paths:
    """A program that was traced without us has one path. If one of ours has been edited, only its own path is known."""
    paths: Paths | None = getattr(program, "paths", None)
    if paths is None:
        trace = Trace(program)
        return Paths(None, None, None, [trace], [Leaf(Path(), trace)])
    paths.traces[0].program = program
    return paths if paths.code == program.graph_module.code else paths.only_first()


def _lowered(paths: Paths, trace: Trace, translator: Translator, observer: Observer) -> tuple[ExportedProgram, Guards]:
    axes, is_ours = FreeAxes(trace.program), paths.model is not None
    given = [] if is_ours else guards_of_program(trace.program)
    recorded = axes.shape_env.guards if axes.shape_env else []
    count = len(recorded)
    lowered = prepare(trace.program, translator, is_ours, observer.decomposed)
    if "guards" not in translator.options:
        return lowered, {}
    # Our decompositions branch on sizes too, and on the plugin route nothing else notes that.
    later = [x for x in recorded_by_torch(recorded[count:]) if x.kind is Kind.BRANCH]
    if not is_ours:
        return lowered, as_guards([*given, *later], axes)
    return lowered, guards_of_trace(paths, trace, lowered, later, translator.options)


def _refuse_what_cannot_stop(joined: Joined, axes: dict[sympy.Symbol, Axis]) -> None:
    reasons = [reason for formula, reason in joined.guards.items() if not fixed_axis(formula, axes)]
    for reason in (reason for reason in (*reasons, *joined.checked.values()) if reason.is_limit):
        cause = "the model does something else on other inputs, and this target may not stop such a run"
        way_out = 'fix that axis, write the line so that it holds for every input, or pass `skip=["guards"]`'
        raise RefusedError(cause, way_out).at("a condition", reason.line)


def lower_paths(program: ExportedProgram, translator: Translator, opset: int | None, observer: Observer) -> Findings:
    paths, options = _paths_of(program), translator.options
    first, *others = paths.traces
    traced = Traced([trace.program for trace in paths.traces], options.context.target)
    lowered = {first: _lowered(paths, first, translator, observer)}
    for trace in others:
        with contextlib.suppress(Exception):  # The file then refuses to go that way.
            lowered[trace] = _lowered(paths, trace, translator, Observer())
    example, programs = lowered[first][0], [program for program, _ in lowered.values()]
    state = state_of(programs) if "state" in options else []
    has_checks = any(node.target in ASSERTIONS for node in example.graph.nodes)
    reader = Reader(state) if state or has_checks or programs[1:] else None
    joined = Joiner(paths, lowered, reader).joined(paths.leaves)
    assert joined is not None
    joined.guards, axes = tightest(joined.guards), FreeAxes(example).in_file
    if (joined.guards or joined.checked) and Fault.ONE_THREAD_DROPS_ERRORS in options.context.target.faults:
        _refuse_what_cannot_stop(joined, axes)
    whole = as_program(joined.body, reader, example) if reader and joined.body else example
    first_values = {name: reader.ports[name][2].detach().clone() for name in state} if reader else {}
    return Findings(example, whole, translator, traced, joined, axes, first_values, opset, observer)
