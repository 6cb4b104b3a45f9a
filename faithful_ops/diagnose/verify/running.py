"""Running and timing a saved file on a model's inputs."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

from faithful_ops.diagnose import calls, eager, places, runtime
from faithful_ops.diagnose.calls import Call, MismatchError
from faithful_ops.diagnose.files import read_onnx
from faithful_ops.diagnose.report.records import Output, Run, Timing
from faithful_ops.diagnose.verify.oracle import Oracle
from faithful_ops.exporter.options import Options


class File:
    """A saved model, and how the example's inputs map to its own."""

    def __init__(self, path: Path, module: torch.nn.Module, example: Call) -> None:
        self.path, self.module, self.example = path, module, example
        model = read_onnx(path)
        self.signature = onnx.GraphProto(input=calls.file_inputs(model.graph), output=model.graph.output)
        made = {entry.key.removeprefix("faithful_ops."): entry.value for entry in model.metadata_props}
        families = tuple(filter(None, made.get("families", "").split(",")))
        self.options = Options(families, made.get("reference", "opmath"))

    def feeds(self, call: Call) -> list[torch.Tensor]:
        order = calls.input_order(self.signature, self.example.leaves(self.module))
        return calls.feeds(self.signature, order, call.leaves(self.module))

    def fits(self, oracle: Oracle) -> bool:
        """Whether the file takes this input, and has the model's outputs."""
        try:
            self.feeds(oracle.call)
            calls.output_order(self.signature, oracle.results)
        except MismatchError:
            return False
        return True

    def judged(self, oracle: Oracle, outputs: Sequence[torch.Tensor]) -> Iterator[Output]:
        return map(oracle.judge, calls.output_order(self.signature, oracle.results), outputs)

    def runs(self, oracles: Mapping[str, Oracle], provider: str, optimized: bool) -> Iterator[Run]:
        runner = None
        for label, oracle in oracles.items():
            try:
                runner = runner or runtime.Runner(self.path, provider, optimize=optimized, arena=False)
                calls.output_order(self.signature, oracle.results)
                results = runner(self.feeds(oracle.call))
            except Exception as error:
                message = str(error) if isinstance(error, MismatchError) else places.summary(error)
                yield Run(label, provider, optimized, (), message, False)
            else:
                outputs = tuple(self.judged(oracle, results))
                yield Run(label, provider, optimized, outputs, None, all(output.ok for output in outputs))

    def all_runs(self, oracles: Mapping[str, Oracle], providers: Sequence[str]) -> list[Run]:
        return [run for provider in providers for on in (True, False) for run in self.runs(oracles, provider, on)]


def _median_time(action: Callable[[], Any]) -> float:
    """In milliseconds, after one warm-up, over at least 3 calls and up to 50 in a second."""
    action()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 1 and len(times) < 50):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def timings(files: Mapping[str, File], module: torch.nn.Module, call: Call, providers: Sequence[str]) -> list[Timing]:
    def forward() -> None:
        module(*call.args, **call.kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    call = call.cloned()
    with eager.standing_in(module, eager.cloned), torch.no_grad():
        result = [Timing("eager", _median_time(forward))]
    for provider in providers:
        for name, file in files.items():
            runner, feeds = runtime.Runner(file.path, provider, threads=torch.get_num_threads()), file.feeds(call)
            label = f"{name} on {provider.removesuffix('ExecutionProvider')}"
            result.append(Timing(label, _median_time(lambda: runner(feeds))))  # noqa: B023
    return result
