"""Exporting programs in batches, judging each against eager, and shrinking one that fails."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import Tensor

import faithful_ops
from faithful_ops.diagnose.runtime import Runner
from faithful_ops.onnx.state import state_in
from tools.programs.program import FREE_SIZES, Program
from tools.sweep.exports import AUTO, refusal, run_batch
from tools.sweep.samples import Sample
from tools.sweep.sizes import STOPS
from tools.sweep.verdicts import MATCH, REFUSED, UNSUITED, WRONG, Verdict

GUARDED = "g"
"""At some other size, one of the file's guards stops the run."""
_GUARD = re.compile("This file needs|Got invalid dimensions for input")
_OTHER_SIZES = [dict(zip(FREE_SIZES, pair, strict=True)) for pair in ((9, 8), (7, 13), (2, 3), (1, 6), (5, 1), (0, 4))]
# A rounded value goes through at most nine more statements, each of which rounds once or sums a few items.
_ROUNDINGS = 16


def _difference(program: Program, values: Mapping[str, Tensor], got: Sequence[Tensor]) -> str | None:
    """Exact values must be equal. Rounded ones may be off by some last places of the largest value on the way."""
    floats = [x for x in values.values() if x.is_floating_point()]
    largest = max([1.0, *(x.double().abs().nan_to_num(0, 0, 0).max().item() for x in floats if x.numel())])
    coarsest = max([0.0, *(torch.finfo(x.dtype).eps for x in floats)])
    for name, result in zip(program.outputs, got, strict=True):
        want = values[name]
        if (result.dtype, result.shape) != (want.dtype, want.shape):
            return f"{name} is {result.dtype}{list(result.shape)}, not {want.dtype}{list(want.shape)}"
        # Products of many exact values outgrow the significand, and then the order of a sum shows.
        is_rounded = name in program.rounded or largest * coarsest > 2**-12
        allowed = _ROUNDINGS * coarsest * largest if name in program.rounded else 0.0
        share = 2 * torch.finfo(want.dtype).eps if is_rounded and want.is_floating_point() else 0.0
        good = torch.isclose(result.double(), want.double(), share, allowed, equal_nan=True)
        if not (good := good if want.is_floating_point() else result == want).all():
            return f"{name}: {(~good).sum()} of {good.numel()} differ, first {result[~good][0]} for {want[~good][0]}"
    return None


def _calls(program: Program) -> Iterator[tuple[list[Tensor], dict[str, Tensor], bool]]:
    """Arguments that eager takes, its values, and whether the buffers go on from the call before.

    They are the example, other sizes, and each input alone at size 1. Other data lead along other branches.
    """
    count, ones, seen = len(program.inputs) - program.buffers, dict.fromkeys(FREE_SIZES, 1), set()
    sizes: Sequence[Mapping[int, int]]
    for sizes in ([], *([other] * count for other in _OTHER_SIZES), *([{}] * i + [ones] for i in range(count))):
        if (shapes := tuple(x.shape for x in program.arguments(sizes))) in seen:
            continue
        seen.add(shapes)
        buffers = program.arguments()[count:]
        for turn in range(4 if program.stands_alone else 1):
            arguments = program.arguments(sizes, turn)[:count]
            try:
                values = program.values(*(x.clone() for x in arguments), *buffers)
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError, TypeError):
                break
            yield arguments, {name: x.clone() for name, x in values.items()}, turn > 0


def _examine(sample: Sample, part: onnx.ModelProto, _: list[Any]) -> Verdict:
    program, worst = sample.function, Verdict(MATCH)
    assert isinstance(program, Program)
    try:
        runners = {"on": Runner(part, threads=1), "off": Runner(part, threads=1, optimize=False)}
    except Exception as error:
        return Verdict(REFUSED, f"runtime: {' '.join(str(error).split())[:240]}")
    first = [torch.from_numpy(x.first) for x in state_in({x.key: x.value for x in part.metadata_props})]
    states: dict[str, list[Tensor] | None] = {}
    for number, (arguments, values, goes_on) in enumerate(_calls(program)):
        for setting, run in runners.items():
            if (state := states.get(setting) if goes_on and first else first) is None:
                continue  # The call before has failed.
            states[setting] = None
            where = f"at {[list(x.shape) for x in arguments]}, optimisations {setting}"
            try:
                got = run([*arguments, *state])
            except Exception as error:
                kind = REFUSED if number == 0 else GUARDED if _GUARD.search(str(error)) else STOPS
                if worst.kind in (MATCH, GUARDED):
                    worst = Verdict(kind, f"{where}: {' '.join(str(error).split())[:400]}")
                continue
            states[setting] = got[len(program.outputs) :]
            if why := _difference(program, values, got[: len(program.outputs)]):
                return Verdict(WRONG, f"{where}: {why}")
    return worst


class _Module(torch.nn.Module):
    def __init__(self, program: Program, buffers: Sequence[Tensor]) -> None:
        super().__init__()
        self.program, self.training = program, False
        for k, buffer in enumerate(buffers):
            self.register_buffer(f"buffer_{k}", buffer)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self.program(*tensors, *self.buffers())


def _alone(sample: Sample, program: Program, stock: bool) -> Verdict:
    count = len(program.inputs) - program.buffers
    inputs, buffers = tuple(sample.tensors[:count]), sample.tensors[count:]
    shapes = tuple({k: AUTO for k, n in enumerate(x.shape) if n in FREE_SIZES} for x in inputs)
    export: Any = torch.onnx.export if stock else faithful_ops.export
    try:
        result = export(_Module(program, buffers), inputs, dynamic_shapes=(shapes,), dynamo=True, verbose=False)
    except Exception as error:
        return refusal("export", error)
    return _examine(sample, result.model_proto, [])


def verdicts(programs: Sequence[Program], stock: bool = False) -> list[Verdict]:
    """All that can be are exported in one file."""
    samples, wanted = [Sample(program, (tuple(program.arguments()), {})) for program in programs], {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in samples:
            with contextlib.suppress(Exception):  # Shrinking makes many that are not valid.
                wanted[sample] = sample.call(sample.tensors)
        alone = {x: program for x, program in zip(samples, programs, strict=True) if program.stands_alone}
        together = {x: want for x, want in wanted.items() if want and x not in alone}
        found = run_batch(together, stock, _examine, free_from=min(FREE_SIZES))
        found |= {x: _alone(x, program, stock) for x, program in alone.items() if wanted.get(x)}
    return [found.get(sample, Verdict(UNSUITED)) for sample in samples]


def _smaller(program: Program) -> Iterator[Program]:
    """Without a statement and all that reads it, or with its first operand standing in for its result."""
    for index, step in enumerate(program.steps):
        before, after = program.steps[:index], program.steps[index + 1 :]
        gone, kept = {step.result}, []
        for later in after:
            if gone.intersection(later.operands):
                gone.add(later.result)
            else:
                kept.append(later)
        yield replace(program, steps=(*before, *kept))
        if step.result and len(kept) < len(after):
            bypassed = (replace(x, text=re.sub(rf"\b{step.result}\b", step.operands[0], x.text)) for x in after)
            yield replace(program, steps=(*before, *bypassed))


def shrunk(program: Program, verdict: Verdict, stock: bool = False) -> tuple[Program, Verdict]:
    """A program from which no statement can be taken without losing the kind of fault."""
    candidates = sorted(dict.fromkeys(x for x in _smaller(program) if x.steps), key=lambda x: len(x.steps))
    for start in range(0, len(candidates), 4):
        some = candidates[start : start + 4]
        for candidate, found in zip(some, verdicts(some, stock), strict=True):
            if found.kind == verdict.kind:
                return shrunk(candidate, found, stock)
    return program, verdict
