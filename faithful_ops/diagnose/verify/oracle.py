"""The verdict on a file's outputs for one input."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch

from faithful_ops.diagnose import eager
from faithful_ops.diagnose.calls import Call, as_real, flat_results
from faithful_ops.diagnose.places import summary
from faithful_ops.diagnose.report.records import Errors, Output
from faithful_ops.diagnose.saved.replay import SOME_VALUES, samples_needed
from faithful_ops.diagnose.verify import measure, quantization
from faithful_ops.diagnose.verify.measure import ALLOWED, ALLOWED_STEPS, Noise, Reach
from faithful_ops.diagnose.verify.vectors import NOTE, FileVectors, Matrices

STEPPED_RUNS = 6


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


def _flat(result: Any) -> dict[str, Any]:
    """The file gives a quantised result as floats."""
    results = flat_results(result).items()
    return {name: x.dequantize() if isinstance(x, torch.Tensor) and x.is_quantized else x for name, x in results}


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Oracle:
    """Eager's results for one input, and how much noise they hold."""

    def __init__(
        self,
        module: torch.nn.Module,
        call: Call,
        opmath: bool,
        tolerance: Tolerance | None,
        vectors: FileVectors | None = None,
    ) -> None:
        self.module, self.call, self.opmath, self.tolerance, self.vectors = module, call, opmath, tolerance, vectors
        self.notes: list[str] = []
        mode, matrices = eager.Opmath() if opmath else None, Matrices()
        result, drew = eager.run(module, call, modes=[mode, vectors])
        if vectors:
            vectors.choosing = False
        self.results = _flat(result)
        if mode and mode.mattered:
            self.notes.append(
                'Eager ran half-precision sums and powers in float32, as reference="opmath" and CUDA do. '
                'To follow CPU eager, pass reference="cpu".'
            )
        exact: dict[str, Any] = {}
        true_values = quantization.TrueValues()
        if drew:
            self.notes.append("The model draws random numbers, which no file repeats. Is it in eval() mode?")
        else:
            try:
                with true_values:
                    exact = _flat(eager.run_in_float64(module, call, mode=vectors or matrices))
            except Exception as error:
                self.notes.append(f"No float64 run ({summary(error)}). The noise is eager's answer to moved inputs.")
        self.matrices = matrices.found
        """The matrices whose eigenvectors or singular vectors the model takes."""
        self.notes += [NOTE] * bool(self.matrices)
        self.notes += [quantization.NOTE] * (true_values.rounds and tolerance is None)
        self.is_random, self._has_float64, self._samples = drew, bool(exact), 1
        self._first: dict[str, Noise] = {}
        self._noise = {
            name: self._first_sample(value, exact.get(name))
            for name, value in self.results.items()
            if isinstance(value, torch.Tensor | int | float)
        }
        self._reaches = {name: Reach(noise.eager) for name, noise in self._noise.items() if true_values.rounds}
        self._stepped_runs = 0

    @staticmethod
    def _first_sample(value: Any, exact: Any) -> Noise:
        want = as_real(value)
        usable = exact is not None and as_real(exact).shape == want.shape
        return Noise(want, as_real(exact) if usable else want)

    def _resample(self) -> None:
        """One sample of a few values can be tiny by luck, so a failure is confirmed against more."""
        self._first = self._first or {name: noise.copy() for name, noise in self._noise.items()}
        self._samples = seed = self._samples + 1
        # Without a wider run to compare with, the noise is what one more rounding of each input does.
        widest = [name for name, x in self._noise.items() if not self._has_float64 or x.eager.dtype == torch.float64]
        ulps, mode = 1 if widest else 16, eager.Opmath() if self.opmath else None
        # Moved weights or inputs may be outside what the model accepts.
        with contextlib.suppress(Exception):
            moved = _flat(eager.run(self.module, self.call, eager.jitter(seed, ulps), [mode, self.vectors])[0])
            for name in widest:
                self._noise[name].add(as_real(moved[name]), self._noise[name].eager)
            if len(widest) < len(self._noise):
                with quantization.TrueValues():
                    exact = _flat(eager.run_in_float64(self.module, self.call, eager.jitter(seed, ulps), self.vectors))
                for name, noise in self._noise.items():
                    noise.add(as_real(moved[name]), as_real(exact[name]))

    def _run_off_by_a_step(self) -> None:
        self._stepped_runs += 1
        modes = [eager.Opmath() if self.opmath else None, quantization.OffByAStep(self.module, self._stepped_runs)]
        with contextlib.suppress(Exception):  # Moved values may be outside what the model accepts.
            for each, moved in _flat(eager.run(self.module, self.call, modes=modes)[0]).items():
                if each in self._reaches:
                    self._reaches[each].add(as_real(moved))

    def _excess_in_steps(self, name: str, got: torch.Tensor) -> float | None:
        """None for an output that no rounding reaches, or that has eager's own values."""
        if name not in self._reaches or self.tolerance is not None or measure.identical(got, self._noise[name].eager):
            return None
        reach = self._reaches[name]
        while reach.excess(got) > ALLOWED_STEPS and self._stepped_runs < STEPPED_RUNS:
            self._run_off_by_a_step()
        return reach.excess(got) if reach.largest else None

    def _in_steps(self, output: Output, excess: float) -> Output:
        reach = self._reaches[output.name]
        problem, decided = None, True
        if excess > ALLOWED_STEPS:
            problem = f"error {excess:.3g} times that of one quantisation step"
        elif reach.eager.is_floating_point() and 0 < reach.excess(torch.zeros_like(reach.eager)) <= excess:
            problem, decided = "the steps are too large to tell", False
        return replace(output, noise=reach.largest, excess=excess, problem=problem, ok=not problem, decided=decided)

    def _problem(self, noise: Noise, got: torch.Tensor, errors: Errors, excess: float) -> str | None:
        if errors.nan_mismatches or errors.inf_mismatches:
            return "NaN or infinity in other places than eager's"
        if self.tolerance is not None:
            count = measure.outside_tolerance(got, noise.eager, self.tolerance.rtol, self.tolerance.atol)
            return f"{count} of {got.numel()} values outside rtol and atol" if count else None
        if excess <= ALLOWED:
            return None
        return f"error {excess:.3g} times PyTorch's own" if got.is_floating_point() else "other values than eager's"

    def judge(self, name: str, got: torch.Tensor) -> Output:
        noise, value = self._noise[name], self.results[name]
        want, is_tensor = noise.eager, isinstance(value, torch.Tensor)
        shape, dtype = (tuple(value.shape), _type_name(value.dtype)) if is_tensor else ((), type(value).__name__)
        if got.shape != want.shape:
            problem: str | None = f"shape {list(got.shape)} in the file, {list(want.shape)} in eager"
            return Output(name, shape, dtype, None, None, None, problem, False)
        if is_tensor and got.dtype != want.dtype:
            problem = f"{_type_name(got.dtype)} in the file, {_type_name(want.dtype)} in eager"
            return Output(name, shape, dtype, measure.errors(got, want), None, None, problem, False)
        got = got.to(want.dtype)
        if want.dtype == torch.float64 and self._samples == 1 and not self.is_random:
            self._resample()  # the first sample says nothing of a type that has no wider one
        errors, excess = measure.errors(got, want), noise.excess(got)
        if not (errors.nan_mismatches or errors.inf_mismatches) and (steps := self._excess_in_steps(name, got)):
            return self._in_steps(Output(name, shape, dtype, errors, None, None, None, False), steps)
        could_be_noise = not (errors.nan_mismatches or errors.inf_mismatches or self.tolerance or self.is_random)
        first = self._first[name].excess(got) if name in self._first else excess
        while could_be_noise and excess > ALLOWED and self._samples < samples_needed(got.numel(), excess / ALLOWED):
            self._resample()
            excess = noise.excess(got)
        # If more samples hardly raise the noise, a first one of enough values was no luck, and it stands.
        excess = first if ALLOWED < first <= 2 * excess and got.numel() >= SOME_VALUES else excess
        problem = self._problem(noise, got, errors, excess)
        own = measure.errors(want, noise.exact).max_abs
        if problem is None and self.tolerance is None and noise.hides_anything(excess):
            problem = "the noise is too large to tell"
            return Output(name, shape, dtype, errors, own, excess, problem, False, decided=False)
        return Output(name, shape, dtype, errors, own, excess, problem, problem is None)

    def in_doubt(self, output: Output) -> bool:
        """Whether an output that passed differs from eager by so much that only the single ops can tell why."""
        if self.tolerance is not None or output.errors is None or not output.errors.differing:
            return False
        if output.name in self._reaches and self._reaches[output.name].largest:
            return False  # An op alone would be a step off too.
        return not output.decided or (output.excess or 0) > measure.SUSPICIOUS or self._noise[output.name].is_coarse()
