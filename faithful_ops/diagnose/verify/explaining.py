"""From a run that failed, or that the noise leaves open, to its cause and what to do about it."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import onnx
import torch

from faithful_ops.diagnose import places
from faithful_ops.diagnose.calls import as_real
from faithful_ops.diagnose.observing import Observation
from faithful_ops.diagnose.progress import Show
from faithful_ops.diagnose.report.records import Step
from faithful_ops.diagnose.report.reports import VerifyReport
from faithful_ops.diagnose.verify.amplifier import amplifier
from faithful_ops.diagnose.verify.departure import departure
from faithful_ops.diagnose.verify.locate import CannotLocateError, Locator
from faithful_ops.diagnose.verify.measure import SUSPICIOUS
from faithful_ops.diagnose.verify.oracle import Oracle
from faithful_ops.diagnose.verify.replay import Replay, ReplayError
from faithful_ops.diagnose.verify.running import File, Judged
from faithful_ops.diagnose.verify.stream import Stream
from faithful_ops.diagnose.verify.weights import Weights
from faithful_ops.frontend import isolation
from faithful_ops.frontend.state import state_of
from faithful_ops.registry import catalogue

_TO_DECIDE = (
    "Judge the values before the op that amplifies the noise, by verifying a model that returns them. "
    "Or pass rtol and atol, to say how near to eager is near enough."
)
_FOR_A_NARROWED_FILE = (
    "The file is quantised or converted, so it cannot be within PyTorch's noise. Pass the rtol and atol that you can "
    "accept, and keep faithful_ops.sensitive_nodes out of that step."
)
_FOR_FROZEN_STATE = (
    'Keep it in a registered buffer, and export with faithful_ops and its "state" family on. '
    "The file then takes the state as inputs, which start from faithful_ops.initial_state."
)
_OTHER_SIDE = "an input may take another side of a branch than the example does. Verify with it as the example"
_FOR_A_SIZE = "Write that line so that it holds at every size, or keep the axis to the sizes at which it does."


def _noted(report: VerifyReport, note: str) -> VerifyReport:
    return replace(report, notes=(*report.notes, note))


@dataclass(frozen=True)
class Explainer:
    file: File
    judged: Sequence[Judged]
    trace: Callable[[], Observation]
    show: Show

    def _reaching_a_result(self, names: Sequence[str]) -> list[str]:
        with contextlib.suppress(Exception):
            if names and (program := self.trace().decomposed):
                return [name for name in state_of([program]) if name in names]
        return []

    def with_frozen(self, report: VerifyReport, streams: Sequence[Stream]) -> VerifyReport:
        """A frozen buffer fails a file even if these few steps do not show it, as with a count of warm-up calls."""

        def lacking(names: Iterable[str]) -> list[str]:
            return [name for name in dict.fromkeys(names) if name not in self.file.state]

        names = lacking(x for s in streams for x in s.needed(lacking(s.written))) if not report.ok else []
        names = names or self._reaching_a_result(lacking(x for s in streams for x in s.still_changing()))
        if not names:
            return report
        if report.ok and self.judged[0].oracle.tolerance:
            return _noted(report, f"These steps are within the tolerance, but the file freezes {', '.join(names)}.")
        return replace(report, ok=False, frozen=tuple(names), advice=_FOR_FROZEN_STATE)

    def with_weights(self, report: VerifyReport) -> VerifyReport:
        """Other weights fail a file even if these inputs do not show them, as rows of a table that they never read."""
        # A state of zeros hides the weights that act on it until a later step.
        later = (judged for judged in self.judged if judged.failed and judged.oracle.call.earlier)
        first = self.judged[0] if self.judged[0].failed else next(later, self.judged[0])

        def holds_with(swap: isolation.Convert) -> bool:
            with contextlib.suppress(Exception), isolation.standing_in(self.file.module, swap):
                oracle = Oracle(self.file.module, first.oracle.call, first.oracle.opmath, first.oracle.tolerance)
                return next(self.file.runs({"": oracle}, first.run.provider, first.run.optimized)).run.ok
            return False

        if first.run.error or first.oracle.is_random:
            return report
        weights = Weights(self.file.path, self.file.module, self.file.state)
        names = weights.differing(holds_with if first.failed else None)
        if not names:
            return report
        if report.ok and first.oracle.tolerance:
            return _noted(report, f"The file is within the tolerance, but its weights differ in {', '.join(names)}.")
        advice = "Load the checkpoint that the file was exported from, or export this model again."
        return replace(report, ok=False, weights=tuple(names), advice=advice)

    def _advice(self, fault: Step, judged: Judged) -> str:
        options = self.file.options
        mending = sorted({e.family for e in catalogue() if e.op == fault.op and e.family not in options})
        if not options.families:
            return "Export with faithful_ops, and verify again. This file was made without it."
        if mending:
            return f"Export with the {' and '.join(mending)} family on, which replaces this op."
        if judged.run.input != "example" and self.judged[0].run.ok and self.file.has_other_sizes(judged.oracle.call):
            return _FOR_A_SIZE
        return "Write that line with other ops. If a later tool changed the file, keep that tool away from this op."

    def _fault(self, replay: Replay, judged: Judged) -> tuple[Step | None, list[Step]]:
        run, oracle = replace(judged.run, ok=not judged.failed), judged.oracle
        # The replay has the example's path alone.
        may_leave_the_path = self.file.has_branches and run.input != "example"

        def holds(outputs: list[torch.Tensor]) -> bool:
            results = [o for o in self.file.judged(oracle, outputs) if o.decided]
            return all(o.ok and not (run.ok and (o.excess or 0) > SUSPICIOUS) for o in results)

        try:
            baseline = [as_real(x) for x in replay.finish(replay.start(oracle.call.cloned()))]
            follows, stop = (run.ok and not may_leave_the_path) or holds(baseline), None
        except ReplayError as error:
            problem = f"was traced for other sizes than this input's: {places.summary(places.root_cause(error))}"
            stop = Step(places.op_name(error.node.target), places.of_node(error.node), math.inf, 0.0, problem)
            follows = False
        if follows:
            model = onnx.load(self.file.path, format="protobuf")
            return Locator(model, replay, oracle.call.cloned(), run, holds, baseline).locate(self.show)
        if may_leave_the_path:
            raise CannotLocateError(_OTHER_SIDE)
        if not run.ok and self.file.has_other_sizes(oracle.call):
            stop = departure(self.file.module, replay, self.file.example, oracle.call) or stop
        if stop is None or run.ok:
            raise CannotLocateError(
                "the traced graph already differs from eager when PyTorch runs it. Look for Python code that "
                "branches on a size, on a number or on the model's state, which tracing fixes at the example's"
            )
        return stop, []

    def _with_fault(self, report: VerifyReport, judged: Judged, fault: Step | None) -> VerifyReport:
        if fault is None:
            note = "No op alone has more than PyTorch's own noise: small errors add up, or flip a comparison."
            return _noted(report, note) if judged.failed else report
        if not judged.failed:
            if not judged.doubtful:
                return report
            problem = "near the noise, but moved by the op at fault"
            outputs = tuple(
                replace(o, ok=False, decided=True, problem=problem) if o in judged.doubtful else o
                for o in judged.run.outputs
            )
            run = replace(judged.run, outputs=outputs, ok=False)
            report = replace(report, ok=False, runs=tuple(run if r is judged.run else r for r in report.runs))
        return replace(report, fault=fault, advice=self._advice(fault, judged))

    def with_cause(self, report: VerifyReport, every_op: bool) -> VerifyReport:
        """Run the ops one by one if a run failed, or if its noise could hide a fault."""
        usable = [judged for judged in self.judged if self.file.fits(judged.oracle) and not judged.oracle.is_random]
        usable = [judged for judged in usable if not (self.file.crashes and judged.run.optimized)]
        # A fault that shows without the runtime's optimisations is the simpler one to find.
        judged = min(usable, key=lambda j: (not j.failed, j.run.ok, not j.doubtful, j.run.optimized), default=None)
        if judged is None or (judged.run.ok and not judged.doubtful and not every_op):
            return report
        replay, oracle = None, judged.oracle
        with torch.random.fork_rng(()):
            try:
                self.show("Tracing the model")
                seen = self.trace()
                if seen.decomposed is None or seen.graph is None:
                    raise CannotLocateError("the model does not trace")
                module, example = self.file.module, self.file.example
                replay = Replay(module, seen.decomposed, seen.graph, example, oracle.opmath, oracle.vectors)
                fault, steps = self._fault(replay, judged)
                report = self._with_fault(replace(report, steps=tuple(steps)), judged, fault)
            except Exception as error:  # the verdict on the outputs stands
                reason = (
                    str(error) if isinstance(error, CannotLocateError) else places.summary(places.root_cause(error))
                )
                lead = "No op can be named" if judged.failed else "The ops cannot be run one by one"
                report = _noted(report, f"{lead}: {reason}.")
                if every_op and report.ok and reason == _OTHER_SIDE:
                    return replace(self, judged=self.judged[:1]).with_cause(report, every_op)
            if not report.ok and self.file.is_narrowed and not oracle.tolerance:
                return replace(report, advice=_FOR_A_NARROWED_FILE)
            if report.verdict != "cannot tell":
                return report
            if replay is not None:
                open_ones = [i for i, output in enumerate(judged.run.outputs) if not output.decided]
                with contextlib.suppress(ReplayError):
                    report = replace(report, amplifier=amplifier(replay, oracle.call.cloned(), open_ones))
        return replace(report, advice=_TO_DECIDE)
