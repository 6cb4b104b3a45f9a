"""Time every entry of the catalogue against the stock export, at a small and a large size. The worst come first."""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import io
import logging
import math
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
import torch.ao.quantization.fx._decomposed

import faithful_ops
from benchmarks.catalogue.calls import CALLS, INPUTS, WEIGHTS, WIDTH
from benchmarks.timing import best_times, load
from tests import harness
from tests.cases import CASES
from tools.quick_exports import make_exports_quick

SMALL, LARGE = 2, 512
Speed = tuple[str, float, float]
"""The rival, which is eager if no stock file does the job, our speed over the rival's, and our time in ms."""
_MODULES = {"F": torch.nn.functional, "aten": torch.ops.aten, "math": math, "torch": torch}
_MODULES |= {
    "fft": torch.fft,
    "linalg": torch.linalg,
    "special": torch.special,
    "quantized": torch.ops.quantized_decomposed,
}


def case_for(call: str) -> harness.Case:
    """It is exported with 6 rows, and its further inputs are the small and the large ones."""
    names = [name for name in INPUTS if re.search(rf"(?<![.\w]){name}\b", call)]
    torch.manual_seed(0)
    # `len` would make a dynamic size a plain number.
    scope = {**_MODULES, **WEIGHTS, "WIDTH": WIDTH, "len": lambda x: x.shape[0]}
    fn, free = eval(f"lambda {', '.join(names)}: {call}", scope), ({0: torch.export.Dim.AUTO},) * len(names)
    example, *sizes = (tuple(INPUTS[name](rows) for name in names) for rows in (6, SMALL, LARGE))
    return harness.Case(call, None, fn, example, dynamic=free, more=sizes)


def files_for(folder: Path, case: harness.Case) -> tuple[Path, Path]:
    """The stock file and ours, exported unless they are there. An empty file stands for an export that failed."""
    name = hashlib.sha256(case.name.encode()).hexdigest()[:16]
    stock, ours = (folder / f"{name}.{kind}.onnx" for kind in ("stock", "faithful"))
    if not ours.exists():
        onnx.save(harness.exported(case), ours)
    if not stock.exists():
        stock.touch()
        with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
            onnx.save(harness.export(case.fn, case.args, case.dynamic, stock=True), stock)
    return stock, ours


def _is_near(got: Any, right: torch.Tensor) -> bool:
    got, right = torch.as_tensor(got).double(), right.double()
    return got.shape == right.shape and not (got - right).nan_to_num().norm() > 1e-2 * right.nan_to_num().norm()


def _stock_run(path: Path, args: Sequence[torch.Tensor], right: torch.Tensor | None) -> Callable[[], Any] | None:
    """None if that file does not load, does not run, or is so far from `right` that it must be doing other work."""
    try:
        result = (run := load(onnx.load(path), args))()
    except Exception:
        return None
    return run if right is None or _is_near(result, right) else None


def speeds(files: tuple[Path, Path], fn: Callable[..., Any], args: Sequence[Any], rounds: int) -> Speed:
    ours = load(onnx.load(files[1]), feeds := harness.as_outputs(args))
    with torch.no_grad():
        right = harness.as_outputs(fn(*args))[0]
        # Random draws, and the signs of eigenvectors, are not eager's in any file.
        rival = _stock_run(files[0], feeds, right if _is_near(ours(), right) else None)
        before, after = best_times([rival or functools.partial(fn, *args), ours], rounds)
    return "stock" if rival else "eager", before / after, after


def _cases(pattern: str, missing: set[str]) -> Iterator[harness.Case]:
    """The calls. A function that none of them has reached is then timed on a row of the tests, at that row's size."""
    yield from map(case_for, filter(re.compile(pattern).search, CALLS))
    for case in CASES:
        if case.kernel in missing and not case.options and re.search(pattern, case.name):
            yield dataclasses.replace(case, more=[case.args])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.catalogue", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that picks calls")
    parser.add_argument("--folder", type=Path, help="keep the exported files here, and use those that are there")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    make_exports_quick()
    torch.set_num_threads(1)
    missing, table = {entry.function.__name__ for entry in faithful_ops.kernels()}, []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.folder or Path(scratch)).mkdir(exist_ok=True)
        for case in _cases(arguments.pattern, missing):
            try:
                files = files_for(folder, case)
                found = [speeds(files, case.fn, args, arguments.rounds) for args in case.more]
            except Exception as error:
                print(f"{case.name} was not timed: {type(error).__name__}", file=sys.stderr)
                continue
            missing -= harness.kernels_used(onnx.load(files[1]))
            cells = f"`{case.name}`", *(f"{rival} | {speed:.3g} | {ms:.3g}" for rival, speed, ms in found)
            table.append((min((rival == "eager", speed) for rival, speed, _ in found), f"| {' | '.join(cells)} |"))
    print("| call | small: against | speed | ms | large: against | speed | ms |\n" + "|---" * 7 + "|")
    print("\n".join(line for _, line in sorted(table)))
    if missing and not arguments.pattern:
        print(f"No call reached these, most of which need an option or another target: {', '.join(sorted(missing))}.")


if __name__ == "__main__":
    main()
