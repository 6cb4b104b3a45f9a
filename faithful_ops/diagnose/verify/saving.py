"""What `verify(save=)` writes: each run, and all that `replay.py` needs to reach the same verdict without torch."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from faithful_ops.diagnose import calls
from faithful_ops.diagnose.calls import MismatchError, as_real
from faithful_ops.diagnose.report.records import VerifyRecord
from faithful_ops.diagnose.saved.folder import Expected, Facts, SavedRun, write_folder
from faithful_ops.diagnose.saved.replay import binades, samples_needed
from faithful_ops.diagnose.verify import crashes
from faithful_ops.diagnose.verify.measure import ALLOWED, ALLOWED_STEPS, Noise, Reach
from faithful_ops.diagnose.verify.oracle import STEPPED_RUNS, Oracle
from faithful_ops.diagnose.verify.running import File, Judged


class _Sampled(Oracle):
    def noises(self) -> Iterator[dict[str, Noise]]:
        """The noise of each result after one sample, after two, and so on. Another device may need them all."""
        yield self._noise
        most = max(samples_needed(noise.eager.numel()) for noise in self._noise.values())
        for _ in range(0 if self.is_random else most - 1):
            self._resample()
            yield self._noise

    def reaches(self) -> dict[str, Reach]:
        """For each result that the roundings of a quantised model reach, the most that a step there moves it."""
        for _ in range(STEPPED_RUNS if self._reaches else 0):
            self._run_off_by_a_step()
        return {name: reach for name, reach in self._reaches.items() if reach.largest}


def _sample(noise: Noise, first: torch.Tensor | None) -> dict[str, Any]:
    """What it allows beyond the first sample. Values of a like size share that."""
    decoy = noise.decoy_excess()
    found: dict[str, Any] = {} if decoy is None or decoy == torch.inf else {"decoy": decoy / ALLOWED}
    if first is None:
        return found | {"wrong_values": noise.flips * ALLOWED}
    allowed = noise.units() * ALLOWED
    groups = torch.as_tensor(binades(noise.exact[allowed > first].double().numpy())).long()
    largest = torch.zeros(2100, dtype=torch.float64).scatter_reduce_(0, groups, allowed[allowed > first], "amax")
    return found | {"allowed_by_binade": [[binade, float(largest[binade])] for binade in groups.unique().tolist()]}


def _expected(oracle: Oracle, names: Sequence[str]) -> list[Expected]:
    def of(name: str, rule: dict[str, Any], **tensors: torch.Tensor) -> Expected:
        value = oracle.results[name]
        return Expected(name, as_real(value), {"is_number": not isinstance(value, torch.Tensor), **rule}, tensors)

    if tolerance := oracle.tolerance:
        sizes = {name: as_real(oracle.results[name]).double().abs() for name in names}
        return [of(name, {}, allowed=tolerance.atol + tolerance.rtol * sizes[name]) for name in names]
    found: dict[str, Expected] = {}
    sampled = _Sampled(oracle.module, oracle.call, oracle.opmath, None, oracle.vectors)
    reaches = sampled.reaches()
    for name in filter(reaches.__contains__, names):
        steps = {"largest": reaches[name].largest * ALLOWED_STEPS, "length": reaches[name].length * ALLOWED_STEPS}
        found[name] = of(name, {"steps": steps})
    others = [name for name in names if name not in found]
    for noises in sampled.noises() if others else ():
        for name in others:
            noise = noises[name]
            if name not in found:
                # The first sample says nothing of a type that has no wider one.
                rule: dict[str, Any] = {"samples": [], "fewest_samples": 2 if noise.eager.dtype == torch.float64 else 1}
                allowed = {"allowed": noise.units() * ALLOWED} if noise.eager.is_floating_point() else {}
                found[name] = of(name, rule, exact=noise.exact, **allowed)
            found[name].rule["samples"].append(_sample(noise, found[name].tensors.get("allowed")))
    return [found[name] for name in names]


def _traced_faults(report: VerifyRecord, judged: Sequence[Judged]) -> dict[tuple[str, str], dict[str, Any]]:
    """The results, by run and name, that are near the noise and failed only when the ops were run one by one."""
    runs = (run for run in report.runs if not any(run is each.run for each in judged))
    outputs = [(run.input, x) for run in runs for x in run.outputs if x.decided and not x.ok and x.excess is not None]
    fault = report.fault and f"{report.fault.op} at {report.fault.place}"
    # The margin is for the rounding of the same figure in NumPy.
    return {(label, x.name): {"fault_from": 0.999 * x.excess / ALLOWED, "fault": fault} for label, x in outputs}  # type: ignore[operator]


def _findings(report: VerifyRecord) -> list[str]:
    found = {"Its weights are not the model's in": report.weights, "It freezes the model's state in": report.frozen}
    return [f"{text} {', '.join(names)}." for text, names in found.items() if names]


def save_runs(folder: Path, file: File, report: VerifyRecord, judged: Sequence[Judged], given: Collection[str]) -> int:
    """`given` has the labels of the user's own inputs, and of their steps. Returns the number of runs."""
    oracles = {each.run.input: each.oracle for each in reversed(judged)}
    labels, findings = list[str](), _findings(report)
    for label in dict.fromkeys(each.run.input for each in judged):
        try:
            calls.output_order(file.signature, oracles[label].results)
            file.feeds(file.example)
            labels.append(label)
        except MismatchError as error:
            findings.append(str(error))
    faults, order = _traced_faults(report, judged), list(map(calls.state_name, file.state))

    def saved(number: int, label: str) -> SavedRun:
        oracle, leaves = oracles[label], file.example.leaves(file.module)
        # A step follows the one before it, and another size follows the example.
        after = None if not oracle.call.earlier else number - 1 if label in given else 0
        state = file.state.values() if after is None else [oracles[labels[after]].results[name] for name in order]
        inputs = map(oracle.call.leaves(file.module).get, calls.input_order(file.signature, leaves))
        results = _expected(oracle, [*calls.output_order(file.signature, oracle.results), *order])
        results = [Expected(x.name, x.value, {**x.rule, **faults.get((label, x.name), {})}, x.tensors) for x in results]
        return SavedRun(label, [*map(as_real, inputs), *state], results, after, label not in given)

    facts = Facts(report.model, len(file.state), list(dict.fromkeys(findings)), [crashes.MESSAGE] * file.crashes)
    write_folder(folder, file.path, (saved(number, label) for number, label in enumerate(labels)), facts)
    return len(labels)
