"""The sweep at other sizes: each sample is exported with every axis `Dim.AUTO`, and run at sizes it has not seen."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.utils._pytree import tree_map_only

from faithful_ops.diagnose.runtime import Runner
from tools.sweep import results
from tools.sweep.exports import run_batch
from tools.sweep.samples import Key, Sample, named_like, samples_of, spread
from tools.sweep.verdicts import MATCH, REFUSED, UNSUITED, WRONG, Verdict, eager, judge

FOLDER = Path(__file__).parent / "size_results"
STOPS = "s"
"""The file is right at the example's sizes, and fails to run at some other size that eager takes."""
MUST_STOP = "g"
"""It fails only where eager gives another number of results or of axes, which no file can."""
_WORST_FIRST = (WRONG, STOPS, REFUSED, MUST_STOP, MATCH)
SAMPLES = 1
BATCH = 12
"""Tracing slows down as one program collects symbols."""

_UNCHECKED = (
    "*batch_norm*", "*embedding_bag", "_segment_reduce.*", "_unsafe_*", "*lu_solve", "lu_unpack", "*ldl_solve",
    "*.ctc_loss", "*.multi_margin_loss",
)  # fmt: skip
"""Eager does not check that their sizes and indices fit, and reads out of bounds. Only their batch is repeated."""
_FACTORISED = ("linalg.*", "cholesky*")

Shapes = tuple[tuple[int, ...], ...]

_CHANGES: tuple[Callable[[int], int], ...] = (
    lambda n: 2 * n,
    lambda n: (n + 2) | 1,
    lambda n: max(n - 2, min(n, 2)),
    lambda n: 1,
    lambda n: 0,
)
"""Larger, odd, smaller, one and none."""


def chosen_samples(name: str, dtype: torch.dtype) -> list[int]:
    """The samples' numbers, with first those that have the fewest axes of size 0 or 1."""
    samples = samples_of(name, dtype)

    def plainness(number: int) -> int:
        sizes = [n for x in samples[number].tensors for n in x.shape]
        return 3 if max(sizes, default=0) < 2 else 2 if 0 in sizes else int(1 in sizes)

    return sorted(spread(len(samples)), key=plainness)


def _groups(example: Shapes) -> list[set[tuple[int, int]]]:
    """Axes of one size change together, since the op may tie them. So do axes in one place, and each axis alone."""
    axes = [(i, k, n) for i, shape in enumerate(example) for k, n in enumerate(shape)]
    groups = [{(i, k) for i, k, n in axes if n > 1}]
    groups += [{(i, k) for i, k, n in axes if n == size} for size in sorted({n for *_, n in axes})]
    groups += [{(i, k) for i, k, _ in axes if k == place % len(example[i])} for place in (0, -1)]
    return groups + [{(i, k)} for i, k, _ in axes[:8]]


def _like(x: torch.Tensor, shape: tuple[int, ...], name: str, random: torch.Generator) -> torch.Tensor:
    """Values from the range of x's own, so that they stay in the op's domain and indices stay indices."""
    if shape == x.shape:
        return x
    if named_like(name, _UNCHECKED):
        return x[torch.arange(shape[0]) % len(x)]
    items = x.flatten() if x.numel() else x.new_ones(1)
    a, b = (items[torch.randint(len(items), shape, generator=random)] for _ in range(2))
    if not x.is_floating_point() or torch.equal(items, items.round()):
        return a
    # Ties would leave the index of a maximum open.
    drawn = torch.lerp(a, b, torch.rand(shape, generator=random).to(x)) * (1 - torch.rand(shape, generator=random) / 64)
    if len(shape) < 2 or not named_like(name, _FACTORISED):
        return drawn
    # A heavy diagonal with distinct items: well conditioned, positive definite, and with its eigenvalues apart.
    weights = (2 + torch.arange(shape[-1])) * torch.eye(*shape[-2:]) * items.abs().max()
    return drawn / max(*shape[-2:], 1) + weights


def _resized(sample: Sample, shapes: Shapes, name: str) -> Sample:
    like = functools.partial(_like, name=name, random=torch.Generator().manual_seed(0))
    tensors = map(like, sample.tensors, shapes)
    arguments = tree_map_only(
        torch.Tensor, lambda _: next(tensors), sample.arguments, is_leaf=lambda x: isinstance(x, torch.Size)
    )
    return dataclasses.replace(sample, arguments=arguments)


def _at_others(sample: Sample, name: str) -> Iterator[tuple[Shapes, Sample, list[Any]]]:
    """The sample at each other size that eager takes, with eager's results."""
    example = tuple(tuple(x.shape) for x in sample.tensors)
    seen, groups, changes = {example}, _groups(example), _CHANGES
    if named_like(name, _UNCHECKED):
        batch = {(i, 0) for i, shape in enumerate(example) if len(shape) > 1 and shape[0] == example[0][0]}
        groups, changes = [batch], _CHANGES[:2]
    for group in groups:
        is_free = False
        for change in changes:
            shapes = tuple(
                tuple(change(n) if (i, k) in group else n for k, n in enumerate(shape))
                for i, shape in enumerate(example)
            )
            # Many ops return before their checks if a tensor is empty, and so take sizes that do not fit.
            if shapes in seen or (change(2) == 0 and not is_free):
                continue
            seen.add(shapes)
            if (right := eager(other := _resized(sample, shapes, name))) is not None:
                is_free |= change(2) > 2
                yield shapes, other, right


def _ranks(results: list[Any]) -> list[int]:
    return [torch.as_tensor(x).ndim for x in results]


def _verdict(run: Runner, sample: Sample, want: list[Any], failure: str) -> Verdict:
    try:
        got = run(sample.tensors)
    except Exception as error:
        return Verdict(failure, " ".join(str(error).split())[:300])
    return judge(sample, got, want)


def _at_other_sizes(names: dict[Sample, str], sample: Sample, part: onnx.ModelProto, want: list[Any]) -> Verdict:
    try:
        run = Runner(part, threads=1)
    except Exception as error:
        return Verdict(REFUSED, f"runtime: {' '.join(str(error).split())[:240]}")
    if (verdict := _verdict(run, sample, want, REFUSED)).kind != MATCH:
        return verdict
    for shapes, other, right in _at_others(sample, names[sample]):
        kind, why = _verdict(run, other, right, STOPS if _ranks(right) == _ranks(want) else MUST_STOP)
        if _WORST_FIRST.index(kind) < _WORST_FIRST.index(verdict.kind):
            verdict = Verdict(kind, f"at {[list(shape) for shape in shapes]}: {why}")
        if kind == WRONG:
            break
    return verdict


def run_resized(keys: list[Key], stock: bool) -> dict[Key, Verdict]:
    """Each sample's worst verdict over all its sizes."""
    samples, verdicts = {key: key.sample for key in keys}, dict[Sample, Verdict]()
    examine = functools.partial(_at_other_sizes, {sample: key.name for key, sample in samples.items()})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wanted = [(sample, want) for sample in samples.values() if (want := eager(sample)) is not None]
        for start in range(0, len(wanted), BATCH):
            verdicts |= run_batch(dict(wanted[start : start + BATCH]), stock, examine, free_from=1)
        # One sample that cannot be followed at other sizes makes the guards of all its neighbours more cautious.
        for sample, want in wanted if len(wanted) > 1 else ():
            if verdicts[sample].kind == STOPS and "This file needs" in verdicts[sample].why:
                verdicts |= run_batch({sample: want}, stock, examine, free_from=1)
    return {key: verdicts.get(sample, Verdict(UNSUITED)) for key, sample in samples.items()}


def outcomes(exporter: str, folder: Path = FOLDER) -> dict[str, str]:
    """Each entry's worst stored verdict."""
    stored = results.load(folder, "float32", exporter)
    worst = {name: [kind for kind in _WORST_FIRST if kind in x] for name, x in stored.items()}
    return {name: kinds[0] for name, kinds in worst.items() if kinds}


def section() -> list[str]:
    """This sweep's lines of docs/generated/coverage.md."""
    words = {MATCH: "ok", MUST_STOP: "must stop", STOPS: "fails to run", REFUSED: "refused", WRONG: "**wrong**"}
    stock, ours = outcomes("stock"), outcomes("faithful")
    differing = [name for name in ours if {stock.get(name), ours[name]} & {MUST_STOP, STOPS, WRONG}]
    pairs = {name: (words.get(stock.get(name, ""), "-"), words[ours[name]]) for name in differing}
    return [
        "## At other sizes",
        "",
        "`python -m tools.sweep --sizes` exports one float32 sample of each entry with every axis `Dim.AUTO`.",
        "It runs each file at larger, odd and smaller sizes, and at 1 and 0, wherever eager takes them.",
        "An entry counts under its worst run. It is refused if a sample does not export, or does not run at the",
        "example's own sizes. It fails to run if only some other size gives an error, a guard's included.",
        "It must stop where eager gives another number of results or of axes, as `unbind` does, which no file can.",
        "",
        "| exporter | entries | match | must stop | fail to run | refused | silently wrong |",
        "| --- | --- | --- | --- | --- | --- | --- |",
        *(
            f"| {name} | {len(found)} | {' | '.join(str([*found.values()].count(kind)) for kind in words)} |"
            for name, found in (("stock", stock), ("faithful", ours))
        ),
        "",
        "| stock | faithful | entries |",
        "| --- | --- | --- |",
        *(
            f"| {' | '.join(pair)} | {', '.join(f'`{name}`' for name in pairs if pairs[name] == pair)} |"
            for pair in sorted(set(pairs.values()))
        ),
    ]
