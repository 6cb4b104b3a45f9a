"""Many samples in one export, and finding out which of them a failure belongs to."""

import contextlib
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import onnx
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.onnx._internal.exporter import _capture_strategies, _dispatching
from torch.utils._pytree import tree_leaves

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from faithful_ops.frontend.lowered import lowered_call
from faithful_ops.onnx.graph import op
from tools.sweep.samples import Key, Sample
from tools.sweep.second_opinions import second_opinion
from tools.sweep.verdicts import REFUSED, UNSUITED, WRONG, Verdict, eager, judge

BATCH = 48
AUTO = torch.export.Dim.AUTO


def refusal(stage: str, error: BaseException) -> Verdict:
    while error.__cause__:
        error = error.__cause__
    return Verdict(REFUSED, f"{stage}: {' '.join(str(error).split())[:240] or type(error).__name__}")


class _Batch(torch.nn.Module):
    def __init__(self, samples: list[Sample]) -> None:
        super().__init__()
        self.training = False
        self.inputs = [sample.tensors for sample in samples]
        widths = [len(tensors) for tensors in self.inputs]
        # In a closure, since torch.export undoes changes to a module's attributes.
        failures: dict[Sample, Verdict] = {}

        def calls(tensors: Iterator[torch.Tensor]) -> list[Any]:
            results = []
            for sample, width in zip(samples, widths, strict=True):
                try:
                    results += sample.call(list(itertools.islice(tensors, width)))
                except Exception as error:
                    if get_proxy_mode() is None:  # The guards family runs the model again, at other sizes.
                        raise
                    failures[sample] = refusal("capture", error)
            if failures:
                raise RuntimeError("Some samples cannot be captured.")
            return results

        self.calls, self.failures = calls, lambda: failures

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        return self.calls(iter(tensors))


class _Failures:
    """Lets an export go on past a node that cannot be translated, so that one export finds them all."""

    def __init__(self, lowers: bool) -> None:
        self._lowers = lowers
        self._dispatch = _dispatching.dispatch
        self._doomed: dict[torch.fx.Node, Verdict] = {}

    def dispatch(self, node: torch.fx.Node, registry: Any) -> Any:
        if self._lowers and node.target is not lowered_call:  # Our table asks for a stock translation.
            return self._dispatch(node, registry)

        def translate(*args: Any, **kwargs: Any) -> Any:
            sources = (x.args[0] if x.target is operator.getitem else x for x in node.all_input_nodes)
            verdict = inherited = next((self._doomed[x] for x in sources if x in self._doomed), None)
            try:
                if verdict is None:
                    function, message = self._dispatch(node, registry)
                    if function is not None:
                        return function(*args, **kwargs)
                    verdict = Verdict(REFUSED, f"export: {node.target}: {message}")
            except Exception as error:
                verdict = refusal("export", error)
            if not node.users and inherited is None:
                # No result leads here, so only smaller exports can tell whose node it is.
                raise RuntimeError(verdict.why.removeprefix("export: "))
            self._doomed[node] = verdict
            # Nothing folds or merges a random value.
            values = [op.RandomNormal(shape=[1]) for _ in tree_leaves(node.meta.get("val"))]
            return values if isinstance(node.meta.get("val"), list | tuple) else values[0]

        return translate, ""

    def by_sample(self, owners: list[Sample]) -> dict[Sample, Verdict]:
        if not self._doomed:
            return {}
        # The results of writes to inputs come first.
        results = next(iter(reversed(next(iter(self._doomed)).graph.nodes))).args[0][-len(owners) :]
        nodes = [x.args[0] if getattr(x, "target", None) is operator.getitem else x for x in results]
        return {owner: self._doomed[x] for owner, x in zip(owners, nodes, strict=False) if x in self._doomed}


def _export(
    batch: _Batch, stock: bool, owners: list[Sample], free_from: int | None
) -> tuple[onnx.ModelProto, dict[Sample, Verdict]]:
    inputs = tuple(itertools.chain(*vars(batch).pop("inputs")))
    shapes = tuple({k: AUTO for k, n in enumerate(x.shape) if free_from and n >= free_from} for x in inputs)
    free = (shapes,) if any(shapes) else None
    with contextlib.nullcontext() if stock else faithful_ops.register():
        failures = _Failures(lowers=not stock)
        with (
            mock.patch.object(_dispatching, "dispatch", failures.dispatch),
            # The exporter's later ways to capture take seconds to fail as the first did.
            mock.patch.object(_capture_strategies, "CAPTURE_STRATEGIES", _capture_strategies.CAPTURE_STRATEGIES[:1]),
        ):
            model = torch.onnx.export(batch, inputs, dynamic_shapes=free, dynamo=True, verbose=False).model_proto
    return model, failures.by_sample(owners)


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _names_read(inner)


def _part(model: onnx.ModelProto, inputs: list[Any], outputs: list[Any]) -> onnx.ModelProto:
    """One sample's share of a model. onnx.utils.Extractor would reject an invalid neighbour."""
    needed, nodes = {output.name for output in outputs}, []
    for node in reversed(model.graph.node):
        if needed.intersection(filter(None, node.output)):
            needed.update(_names_read(node))
            nodes.append(node)
    constants, types = ([x for x in xs if x.name in needed] for xs in (model.graph.initializer, model.graph.value_info))
    graph = onnx.helper.make_graph(nodes[::-1], "part", inputs, outputs, constants, value_info=types)
    return onnx.helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=model.ir_version, functions=model.functions
    )


def _entangled(parts: dict[Sample, onnx.ModelProto]) -> set[Sample]:
    """A guard or a probe may hang on another sample's input or result."""
    owners = {value.name: sample for sample, part in parts.items() for value in part.graph.input}
    reads = ((sample, name) for sample, part in parts.items() for node in part.graph.node for name in _names_read(node))
    return {x for reader, name in reads if owners.get(name, reader) is not reader for x in (reader, owners[name])}


def _as_exported(sample: Sample, part: onnx.ModelProto, want: list[Any]) -> Verdict:
    try:
        got = Runner(part, threads=1)(sample.tensors)
    except Exception as error:
        return refusal("runtime", error)
    return judge(sample, got, want)


def _by_either(others: dict[Sample, Sample | None], sample: Sample, part: onnx.ModelProto, want: list[Any]) -> Verdict:
    verdict, other = _as_exported(sample, part, want), others[sample]
    return _as_exported(other, part, other.call(other.tensors)) if other and verdict.kind == WRONG else verdict


def run_batch(
    wanted: dict[Sample, list[Any]],
    stock: bool,
    examine: Callable[..., Verdict] = _as_exported,
    free_from: int | None = None,
) -> dict[Sample, Verdict]:
    """Export the samples together, and `examine` each one's part. Axes at least `free_from` long are dynamic."""
    samples = list(wanted)
    if not samples:
        return {}
    owners, batch = [sample for sample in samples for _ in wanted[sample]], _Batch(samples)
    try:
        model, verdicts = _export(batch, stock, owners, free_from)
        failure = None
        if len(model.graph.output) != len(owners):
            failure = Verdict(WRONG, f"{len(model.graph.output)} results for {len(owners)}")
    except Exception as error:
        failure = refusal("export", error)
    if failure:
        verdicts = batch.failures() or ({samples[0]: failure} if len(samples) == 1 else {})
        rest = [sample for sample in samples if sample not in verdicts]
        step = max(1, len(rest) if verdicts else math.ceil(len(rest) / 4))
        for start in range(0, len(rest), step):
            some = {sample: wanted[sample] for sample in rest[start : start + step]}
            verdicts |= run_batch(some, stock, examine, free_from)
        return verdicts
    inputs, outputs, parts = iter(model.graph.input), iter(model.graph.output), {}
    for sample, want in wanted.items():
        ends = list(itertools.islice(inputs, len(sample.tensors))), list(itertools.islice(outputs, len(want)))
        parts[sample] = _part(model, *ends)
    entangled = _entangled(parts)
    for sample, want in wanted.items():
        if sample in entangled and sample not in verdicts:
            verdicts |= run_batch({sample: want}, stock, examine, free_from)
        elif sample not in verdicts:
            verdicts[sample] = examine(sample, parts[sample], want)
    return verdicts


def run_samples(keys: list[Key], stock: bool) -> dict[Key, Verdict]:
    found = {}
    for start in range(0, len(keys), BATCH):
        samples = {key: key.sample for key in keys[start : start + BATCH]}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            wanted = {sample: want for sample in samples.values() if (want := eager(sample)) is not None}
            others = {sample: second_opinion(key) for key, sample in samples.items()}
            verdicts = run_batch(wanted, stock, functools.partial(_by_either, others))
        found |= {key: verdicts.get(sample, Verdict(UNSUITED)) for key, sample in samples.items()}
    return found
