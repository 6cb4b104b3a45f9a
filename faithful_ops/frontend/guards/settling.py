"""The guards of one traced graph."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.assumptions import Assumption, Kind
from faithful_ops.frontend.guards.axes import FreeAxes
from faithful_ops.frontend.guards.broadcasts import Broadcasts, rename_untrue_sizes
from faithful_ops.frontend.guards.choosing import Chooser
from faithful_ops.frontend.guards.trials import Trials
from faithful_ops.frontend.options import Options
from faithful_ops.frontend.paths.exploring import Paths, Trace
from faithful_ops.onnx.guards import Reason
from faithful_ops.onnx.target import Fault


def _declared(paths: Paths, axes: FreeAxes) -> dict[sympy.Symbol, Any]:
    """The `Dim` or the name that the user gave to each axis."""
    dims: dict[tuple[int, int], Any] = {}

    def note(_: Any, tensor: Any, spec: Any) -> None:
        if isinstance(tensor, torch.Tensor) and spec:
            pairs = spec.items() if isinstance(spec, dict) else enumerate(spec)
            dims.update({(id(tensor), axis % tensor.ndim): dim for axis, dim in pairs})

    if isinstance(shapes := paths.dynamic_shapes, dict | tuple | list):
        inputs = private.combine_args(paths.model, *paths.inputs)
        private.map_over_shapes(
            note, inputs if isinstance(shapes, dict) else type(shapes)(inputs.values()), shapes, tree_name="inputs"
        )
    leaves = private.tree_leaves(paths.inputs)
    keys = {symbol: (id(leaves[places[0][0]]), places[0][1]) for symbol, places in axes.in_call.items()}
    return {symbol: dims[key] for symbol, key in keys.items() if key in dims}


def _ranges(dims: dict[sympy.Symbol, Any]) -> list[Assumption]:
    ends = [(x, getattr(dim, "min", None) or 0, getattr(dim, "max", None) or 2**31) for x, dim in dims.items()]
    formulas = [x >= least for x, least, _ in ends if least > 2] + [x <= most for x, _, most in ends if most < 2**31]
    return [Assumption(formula, Kind.RANGE, None) for formula in formulas]


def guards_of_trace(
    paths: Paths, trace: Trace, lowered: ExportedProgram, later: Sequence[Assumption], options: Options
) -> dict[sympy.Basic, Reason]:
    """`later` is what lowering assumed. This may change which axis `lowered` reads for a size, and names of sizes."""
    axes = FreeAxes(lowered)
    if not axes.example:
        return {}
    ways = [leaf.path for leaf in paths.leaves if leaf.trace is trace]
    example = FreeAxes(paths.traces[0].program).example
    starts = [axes.example | dict(point) for point in (ways[0].point, example) if point]
    trials = Trials(paths.model, trace.log, lowered, options, ways)
    dims = _declared(paths, axes)
    names = {
        x: name for x, dim in dims.items() if (name := dim if isinstance(dim, str) else getattr(dim, "__name__", ""))
    }
    chooser, broadcasts = Chooser(axes, trials, starts), Broadcasts(lowered.graph, axes, trials, names)
    # Some versions of torch have ways to fix a size that leave no note.
    fixed = [Assumption(sympy.Eq(x, n), Kind.FIXED, None) for x, n in axes.traced_as.items() if n.is_number]
    assumptions = [*trace.notes.values(), *later, *fixed, *_ranges(dims)]
    # What the model's own guards rule out needs no trial.
    for assumption in sorted(assumptions, key=lambda x: x.kind not in (Kind.BRANCH, Kind.NUMBER)):
        if assumption.kind not in (Kind.BROADCAST, Kind.EQUAL):
            chooser.consider(assumption)
        for start in starts if assumption.kind in (Kind.BROADCAST, Kind.EQUAL) else ():
            broadcasts.consider(assumption, start)
    for formula, line in broadcasts.guards():
        chooser.add(formula, line)
    runs = [(point, axes.example) for point in broadcasts.points] + [(point, point) for point in chooser.allowed]
    rename_untrue_sizes(lowered.graph, trials, runs)
    must_stop = bool(chooser.guards) and Fault.ONE_THREAD_DROPS_ERRORS in options.context.target.faults
    return {x: Reason(line, is_limit=must_stop and chooser.model_works_beyond(x)) for x, line in chooser.guards.items()}
