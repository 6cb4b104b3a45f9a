"""Planting faults in one model's file, and what `verify` makes of each."""

import copy
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
import torch

import faithful_ops
from faithful_ops.diagnose import VerifyReport, places
from faithful_ops.diagnose.runtime import Runner
from tools.judge.faults import FAINT, FAULTS, scaled
from tools.judge.models import MODELS


@dataclass(frozen=True)
class Trial:
    model: str
    fault: str
    node: str
    moved: float
    """How far the fault moves an output, in units of eager's largest error in that output against float64."""
    caught: bool
    located: bool
    """The report names the planted node's module and line, or the weight that was changed."""


def _flat(result: object) -> list[torch.Tensor]:
    return list(result) if isinstance(result, tuple) else [result]  # type: ignore[list-item]


class Subject:
    """One model. The noise is measured here with `model.double()`, and not with the code that is on trial."""

    def __init__(self, name: str) -> None:
        self.name, (self.model, self.args) = name, MODELS[name]()
        self.file = faithful_ops.export(self.model, self.args, verbose=False).model_proto
        self.right = Runner(self.file, threads=1)(self.args)

        def wide(x: object) -> object:
            is_float = isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
            return x.to(torch.promote_types(x.dtype, torch.float64)) if is_float else x  # type: ignore[attr-defined]

        exact = copy.deepcopy(self.model)._apply(wide)
        vars(exact).update({name: wide(value) for name, value in vars(exact).items()})
        with torch.no_grad():
            pairs = zip(_flat(self.model(*self.args)), _flat(exact(*map(wide, self.args))), strict=True)
            self.noise = [float((own - true).abs().max()) or 1e-30 for own, true in pairs]

    def untouched(self) -> Iterator[VerifyReport]:
        """As a stored file, op by op, and with a dynamic batch at the sizes that `verify` chooses."""
        yield faithful_ops.verify(self.model, self.args, program=self.file, every_op=True)
        yield faithful_ops.verify(
            self.model, self.args, dynamic_shapes=tuple({0: torch.export.Dim.AUTO} for _ in self.args)
        )

    def _moved(self, file: onnx.ModelProto) -> float | None:
        """None if the file no longer runs or gives other shapes, which any check would notice."""
        try:
            got = Runner(file, threads=1)(self.args)
        except Exception:
            return None
        if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in self.right]:
            return None
        gaps = (
            (a.double() - b.double()).abs().nan_to_num(torch.inf).max() for a, b in zip(got, self.right, strict=True)
        )
        return max(float(gap) / noise for gap, noise in zip(gaps, self.noise, strict=True))

    def trials(self, faults: Sequence[str], count: int) -> Iterator[Trial]:
        """Up to `count` of each fault, at nodes drawn with a fixed seed. One that changes no output is no fault."""
        for fault in faults:
            order = list(range(len(self.file.graph.node)))
            random.Random(f"{self.name} {fault}").shuffle(order)
            found = 0
            for index in order:
                file, node = copy.deepcopy(self.file), self.file.graph.node[index]
                if (
                    found == count
                    or not FAULTS[fault](file, file.graph.node[index])
                    or not (moved := self._moved(file))
                ):
                    continue
                if fault == FAINT:
                    file = copy.deepcopy(self.file)
                    scaled(file, file.graph.node[index], 1 + 1e-3 * 12 / moved)
                    if not 8 < (moved := self._moved(file) or 0) < 20:
                        continue
                found += 1
                report = faithful_ops.verify(self.model, self.args, program=file)
                _, place = places.of_onnx_node({entry.key: entry.value for entry in node.metadata_props})
                in_weights = any(
                    name in node.input or name.rpartition(".")[0] == place.module for name in report.weights
                )
                located = in_weights or (report.fault is not None and report.fault.place == place)
                yield Trial(self.name, fault, node.name, moved, report.verdict == "fails", located)
