"""The guards family's part in one export."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import sympy
import torch

from faithful_ops.frontend import private
from faithful_ops.frontend.guards.assumptions import Assumption, Kind, Notes, recorded_by_torch
from faithful_ops.frontend.guards.axes import FreeAxes
from faithful_ops.frontend.guards.broadcasts import Broadcasts, true_sizes
from faithful_ops.frontend.guards.choosing import Chooser, tightest
from faithful_ops.frontend.guards.trials import Trials
from faithful_ops.frontend.nodes import traced
from faithful_ops.onnx.context import RefusedError
from faithful_ops.onnx.guards import Axis, add_guards, fixed_axis
from faithful_ops.onnx.target import Fault, Target


@dataclass
class Watch:
    """It notes assumptions while the model is traced, settles them before translation, and writes guards at the end."""

    dynamic_shapes: Any
    dynamic_axes: Any
    """These two are as the user gave them. The exporter drops their names before it traces."""
    model: Any = None
    notes: Notes = field(default_factory=dict)
    guards: dict[sympy.Basic, str | None] = field(default_factory=dict)
    axes: dict[sympy.Symbol, Axis] = field(default_factory=dict)
    renamed: dict[int, dict[int, str]] = field(default_factory=dict)

    def _names(self, program: torch.export.ExportedProgram, axes: FreeAxes) -> dict[sympy.Symbol, str]:
        """The names that the user gave to axes."""
        if self.dynamic_axes or not isinstance(self.model, torch.nn.Module):
            # The names are out of reach, so axes that have come out equal count as declared so.
            return {symbol: str(size) for symbol, size in axes.traced_as.items()}
        named: dict[tuple[int, int], str] = {}

        def note(_: Any, tensor: Any, spec: Any) -> None:
            if isinstance(tensor, torch.Tensor) and spec:
                for axis, dim in spec.items() if isinstance(spec, dict) else enumerate(spec):
                    if name := dim if isinstance(dim, str) else getattr(dim, "__name__", None):
                        named[id(tensor), axis % tensor.ndim] = name

        if isinstance(shapes := self.dynamic_shapes, dict | tuple | list):
            inputs = private.combine_args(self.model, *program.example_inputs)
            private.map_over_shapes(
                note, inputs if isinstance(shapes, dict) else type(shapes)(inputs.values()), shapes, tree_name="inputs"
            )
        leaves = private.tree_leaves(program.example_inputs)
        keys = {symbol: (id(leaves[places[0][0]]), places[0][1]) for symbol, places in axes.in_call.items()}
        return {symbol: named[key] for symbol, key in keys.items() if key in named}

    def settle(self, program: torch.export.ExportedProgram, target: Target) -> None:
        axes = FreeAxes(program)
        if axes.shape_env is None:
            return
        is_traced_here = not isinstance(self.model, torch.export.ExportedProgram)
        earlier = [] if is_traced_here else recorded_by_torch(axes.shape_env)
        # Some versions of torch have ways to fix a size that leave no note.
        fixed = [Assumption(sympy.Eq(x, n), Kind.FIXED, None) for x, n in axes.traced_as.items() if n.is_number]
        assumptions = [*earlier, *self.notes.get(axes.shape_env, {}).values(), *fixed]
        trials = Trials(self.model if is_traced_here else None, program)
        chooser = Chooser(axes, trials)
        equalities = [x for x in assumptions if x.kind in (Kind.BROADCAST, Kind.EQUAL)]
        broadcasts = Broadcasts(program.graph, axes, trials, self._names(program, axes) if equalities else {})
        # What the model's own guards rule out needs no trial.
        for assumption in sorted(assumptions, key=lambda x: x.kind not in (Kind.BRANCH, Kind.NUMBER)):
            (broadcasts if assumption.kind in (Kind.BROADCAST, Kind.EQUAL) else chooser).consider(assumption)
        for formula, line in broadcasts.guards():
            chooser.add(formula, line)
        runs = [(point, axes.example) for point in broadcasts.points] + [(point, point) for point in chooser.allowed]
        self.renamed = true_sizes(program.graph, axes, trials, runs)
        self.guards, self.axes = tightest(chooser.guards), axes.in_file
        for formula, line in self.guards.items() if Fault.ONE_THREAD_DROPS_ERRORS in target.faults else ():
            if not fixed_axis(formula, self.axes) and chooser.model_works_beyond(formula):
                cause = "the model does something else at other sizes, and this target may not stop such a run"
                way_out = 'fix that axis, write the line so that it holds at every size, or pass `skip=["guards"]`'
                raise RefusedError(cause, way_out).at("a condition on a size", line)

    def rename_sizes(self, values: Any, nodes: Any) -> None:
        """The exporter has given these values the traced shapes of these nodes, and some of those do not hold."""
        pairs = (
            zip(private.tree_leaves(values), private.tree_leaves(traced(nodes)), strict=False) if self.renamed else ()
        )
        for value, tensor in pairs:
            if (names := self.renamed.get(id(tensor))) and isinstance(value, ir.Value) and value.shape is not None:
                value.shape = ir.Shape(names.get(axis, size) for axis, size in enumerate(value.shape))

    def write(self, model: ir.Model) -> None:
        if self.guards:
            add_guards(model, self.guards, self.axes)
