"""Many samples in one export, and finding out which of them a failure belongs to."""

import contextlib
import itertools
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import onnx
import torch
from torch.onnx._internal.exporter import _capture_strategies

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from tools.sweep.samples import Sample, samples_of
from tools.sweep.verdicts import REFUSED, UNSUITED, WRONG, Verdict, eager, judge

BATCH = 32


def _refusal(stage: str, error: BaseException) -> Verdict:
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
                    failures[sample] = _refusal("capture", error)
            if failures:
                raise RuntimeError("Some samples cannot be captured.")
            return results

        self.calls, self.failures = calls, lambda: failures

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        return self.calls(iter(tensors))


def _export(batch: _Batch, stock: bool) -> onnx.ModelProto:
    inputs = tuple(itertools.chain(*vars(batch).pop("inputs")))
    # The exporter's later ways to capture take seconds to fail as the first did.
    first_only = mock.patch.object(
        _capture_strategies, "CAPTURE_STRATEGIES", _capture_strategies.CAPTURE_STRATEGIES[:1]
    )
    with first_only, contextlib.nullcontext() if stock else faithful_ops.register():
        return torch.onnx.export(batch, inputs, dynamo=True, verbose=False).model_proto


def _to_blame(error: BaseException, owners: list[Sample]) -> set[Sample]:
    """The samples that need the FX node whose translation failed, or any node of an op that has none."""
    while error.__cause__ and "Error when translating node" not in str(error):
        error = error.__cause__
    node = next((frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__)), None)
    if not isinstance(node, torch.fx.Node):
        return set()
    missing = re.search("No ONNX function found.*No decompositions registered", str(error.__cause__))
    doomed = set()
    for other in node.graph.nodes:
        if other is node or (missing and other.target == node.target) or doomed.intersection(other.all_input_nodes):
            doomed.add(other)
    # The results of writes to inputs come first.
    results = next(iter(reversed(node.graph.nodes))).args[0][-len(owners) :]
    return {owner for owner, x in zip(owners, results, strict=False) if isinstance(x, torch.fx.Node) and x in doomed}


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


def _run_batch(wanted: dict[Sample, list[Any]], stock: bool) -> dict[Sample, Verdict]:
    samples = list(wanted)
    if not samples:
        return {}
    owners, batch = [sample for sample in samples for _ in wanted[sample]], _Batch(samples)
    model, verdicts = None, {}
    try:
        model = _export(batch, stock)
    except Exception as error:
        blamed = samples if len(samples) == 1 else _to_blame(error, owners)
        verdicts = batch.failures() or dict.fromkeys(blamed, _refusal("export", error))
    if model is not None and len(model.graph.output) != len(owners):
        why = f"{len(model.graph.output)} results for {len(owners)}"
        model, verdicts = None, {samples[0]: Verdict(WRONG, why)} if len(samples) == 1 else {}
    if model is None:
        rest = [sample for sample in samples if sample not in verdicts]
        parts = 1 if len(verdicts) > 1 else 4
        for start in range(parts):
            verdicts |= _run_batch({sample: wanted[sample] for sample in rest[start::parts]}, stock)
        return verdicts
    inputs, outputs = iter(model.graph.input), iter(model.graph.output)
    for sample, want in wanted.items():
        tensors = sample.tensors
        part = _part(model, list(itertools.islice(inputs, len(tensors))), list(itertools.islice(outputs, len(want))))
        try:
            got = Runner(part, threads=1)(tensors)
        except Exception as error:
            verdicts[sample] = _refusal("runtime", error)
        else:
            verdicts[sample] = judge(sample, got, want)
    return verdicts


def run_samples(name: str, dtype: torch.dtype, numbers: list[int], stock: bool) -> dict[int, Verdict]:
    samples, verdicts = samples_of(name, dtype), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for start in range(0, len(numbers), BATCH):
            wanted = {samples[number]: eager(samples[number]) for number in numbers[start : start + BATCH]}
            verdicts |= _run_batch({sample: want for sample, want in wanted.items() if want is not None}, stock)
    return {number: verdicts.get(samples[number], Verdict(UNSUITED)) for number in sorted(numbers)}
