"""Running and timing a saved file on a model's inputs."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from faithful_ops.diagnose import calls, eager, places, runtime
from faithful_ops.diagnose.calls import Call, MismatchError, as_real
from faithful_ops.diagnose.files import read_onnx
from faithful_ops.diagnose.report.records import Output, Run, Timing
from faithful_ops.diagnose.verify import crashes
from faithful_ops.diagnose.verify.measure import identical
from faithful_ops.diagnose.verify.oracle import Oracle
from faithful_ops.diagnose.verify.vectors import FileVectors, with_vectors_exposed
from faithful_ops.frontend import isolation
from faithful_ops.frontend.options import Options
from faithful_ops.onnx.guards import BRANCHES
from faithful_ops.onnx.state import state_in
from faithful_ops.targets import DEFAULT, TARGETS

_MOST_CHOICES = 4


@dataclass(frozen=True)
class Judged:
    """A run, and what it was judged against."""

    run: Run
    oracle: Oracle

    @property
    def failed(self) -> bool:
        return not self.run.ok and not self.run.is_open

    @property
    def doubtful(self) -> list[Output]:
        return [output for output in self.run.outputs if self.oracle.in_doubt(output)]


def _narrows(node: onnx.NodeProto) -> bool:
    to_half = node.op_type == "Cast" and any(x.name == "to" and x.i == onnx.TensorProto.FLOAT16 for x in node.attribute)
    return "quantizelinear" in node.op_type.lower() or (to_half and "cast" in node.name)


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    is_bfloat16 = array.dtype.name == "bfloat16"  # torch does not read that type from NumPy.
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


class File:
    """A saved model, and how the example's inputs map to its own."""

    def __init__(self, path: Path, module: torch.nn.Module, example: Call) -> None:
        self.path, self.module = path, module
        model = read_onnx(path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.state = {state.buffer: _as_tensor(state.first) for state in state_in(metadata)}
        """The values that the first step is fed, by buffer."""
        self.has_branches, own = BRANCHES in metadata, slice(-len(self.state) or None)
        self.example = replace(example, state=tuple(filter(eager.buffers_of(module).__contains__, self.state)))
        self.signature = onnx.GraphProto(input=calls.file_inputs(model.graph)[own], output=model.graph.output[own])
        """Without the state."""
        self.signature.metadata_props.extend(model.graph.metadata_props)
        self.opset = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), 0)
        # The exporter records an origin in each of its nodes, so these were put in by a later tool.
        self.is_narrowed = any(not node.metadata_props and _narrows(node) for node in model.graph.node)
        self.crashes = crashes.crashes_on_load(model.graph, path)
        made = {key.removeprefix("faithful_ops."): value for key, value in metadata.items()}
        families = tuple(filter(None, made.get("families", "").split(",")))
        # Files of the first release record no target, and those of a later one may have a target that we lack.
        target = made["target"] if made.get("target") in TARGETS else DEFAULT.name
        self.options = Options(families, made.get("reference", "opmath"), target)

    def start_as_the_model(self) -> list[str]:
        """Take the model's buffers for the first state, and give the names of those that this changes."""
        own = {name: as_real(x) for name, x in eager.state_before(self.module, self.example, False).items()}
        moved = [name for name, value in own.items() if not identical(value, self.state[name])]
        self.state |= own
        return moved

    def feeds(self, call: Call) -> list[torch.Tensor]:
        """For the model's own inputs."""
        if unknown := [name for name in self.state if name not in self.example.state]:
            raise MismatchError(f"The file has the state {', '.join(unknown)}, and the model has no such buffer.")
        order = calls.input_order(self.signature, self.example.leaves(self.module))
        return calls.feeds(self.signature, order, call.leaves(self.module))

    def all_feeds(self, runner: runtime.Runner, call: Call) -> list[torch.Tensor]:
        """With the state that the file's own earlier runs leave."""
        state = list(self.state.values())
        for earlier in call.earlier if state else ():
            state = runner(self.feeds(earlier) + state)[-len(state) :]
        return self.feeds(call) + state

    def has_other_sizes(self, call: Call) -> bool:
        pairs = zip(self.feeds(call), self.feeds(self.example), strict=True)
        return any(tensor.shape != example.shape for tensor, example in pairs)

    def fits(self, oracle: Oracle) -> bool:
        """Whether the file takes this input, and has the model's outputs."""
        try:
            self.feeds(oracle.call)
            calls.output_order(self.signature, oracle.results)
        except MismatchError:
            return False
        return True

    def judged(self, oracle: Oracle, outputs: Sequence[torch.Tensor]) -> Iterator[Output]:
        names = [*calls.output_order(self.signature, oracle.results), *map(calls.state_name, self.state)]
        return map(oracle.judge, names, outputs)

    def _judge(
        self, oracle: Oracle, results: list[torch.Tensor], inner: list[list[torch.Tensor]]
    ) -> tuple[Oracle, list[Output]]:
        """Eager goes on with the file's eigenvectors and singular vectors, from among its `inner` values."""
        if not oracle.matrices:
            return oracle, list(self.judged(oracle, results))
        tried = []
        for choice in range(_MOST_CHOICES):
            vectors = FileVectors([*inner, results], oracle.matrices, choice)
            following = Oracle(self.module, oracle.call, oracle.opmath, oracle.tolerance, vectors)
            tried.append((following, list(self.judged(following, results))))
            if all(output.ok for output in tried[-1][1]):
                return tried[-1]
            if not vectors.has_more:
                break
        return tried[0]

    def runs(
        self, oracles: Mapping[str, Oracle], provider: str, optimized: bool, default_settings: bool = False
    ) -> Iterator[Judged]:
        settings: dict[str, Any] = {"optimize": optimized, "arena": False, "default_settings": default_settings}
        runner = exposed = None
        for label, oracle in oracles.items():
            if self.crashes and optimized and provider == runtime.CPU:
                yield Judged(Run(label, provider, optimized, (), crashes.MESSAGE, False), oracle)
                continue
            try:
                runner = runner or runtime.Runner(self.path, provider, **settings)
                calls.output_order(self.signature, oracle.results)
                results, inner = runner(feeds := self.all_feeds(runner, oracle.call)), []
            except Exception as error:
                message = str(error) if isinstance(error, MismatchError) else places.summary(error)
                yield Judged(Run(label, provider, optimized, (), message, False), oracle)
                continue
            if oracle.matrices:
                # Without the inner values, only vectors among the outputs can be followed.
                with contextlib.suppress(Exception):
                    if exposed is None:
                        model, groups = with_vectors_exposed(self.path)
                        exposed = runtime.Runner(model, provider, **settings)
                    values = exposed(feeds)
                    inner = [[values[i] for i in group] for group in groups]
            oracle, outputs = self._judge(oracle, results, inner)
            yield Judged(Run(label, provider, optimized, tuple(outputs), None, all(o.ok for o in outputs)), oracle)

    def all_runs(self, oracles: Mapping[str, Oracle], providers: Sequence[str]) -> list[Judged]:
        # OpenVINO's optimisations cannot be turned off.
        settings = [(name, on) for name in providers for on in (True, False) if on or name != runtime.OPENVINO]
        return [judged for provider, on in settings for judged in self.runs(oracles, provider, on)]


def _median_time(action: Callable[[], Any], reset: Callable[[], None] = lambda: None) -> float:
    """In milliseconds, after one warm-up, over at least 3 calls and up to 50 in a second."""
    action()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 1 and len(times) < 50):
        reset()
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def timings(files: Mapping[str, File], module: torch.nn.Module, call: Call, providers: Sequence[str]) -> list[Timing]:
    def forward() -> None:
        module(*call.args, **call.kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def reset() -> None:
        """So many calls in a row could fill a cache."""
        for name in call.state:
            module.get_buffer(name).copy_(first[name])

    call, first = call.cloned(), eager.buffers_of(module)
    with isolation.standing_in(module, isolation.cloned), torch.no_grad():
        result = [Timing("eager", _median_time(forward, reset))]
    for provider in providers:
        for name, file in files.items():
            runner = runtime.Runner(file.path, provider, threads=torch.get_num_threads())
            feeds = file.all_feeds(runner, call)
            label = f"{name} on {provider.removesuffix('ExecutionProvider')}"
            result.append(Timing(label, _median_time(lambda: runner(feeds))))  # noqa: B023
    return result
