"""The exported matrix functions against eager's LAPACK.

Prints their speed on one thread, and exits with 1 if a target is missed. With `accuracy`, prints their errors.
"""

import logging
import statistics
import sys
import warnings

import torch
from torch import Tensor, linalg

from benchmarks.timing import Workload, best_times, export, load
from tests.harness import relative_error
from tests.ops.linalg.hard import OPS, arguments_for, errors_of
from tests.ops.linalg.runs import as_file
from tools.quick_exports import make_exports_quick


def regular(*shape: int) -> tuple[Tensor]:
    return (torch.randn(shape) + 3 * shape[-1] ** 0.5 * torch.eye(shape[-1]),)


def positive(*shape: int) -> tuple[Tensor]:
    a = torch.randn(shape)
    return (a @ a.mT / shape[-1] + torch.eye(shape[-1]),)


def nearest_rotation(a: Tensor) -> Tensor:
    u, _, vh = linalg.svd(a)
    return u @ vh


def groups() -> dict[str, tuple[float, float, dict[str, Workload]]]:
    """For each group: the target for the geometric mean of the ratios, the floor for each, and the workloads."""
    small = {
        "inverse, 10000 of 3 x 3": Workload(linalg.inv, regular(10_000, 3, 3)),
        "inverse, 10000 of 4 x 4": Workload(linalg.inv, regular(10_000, 4, 4)),
        "det, 10000 of 3 x 3": Workload(linalg.det, regular(10_000, 3, 3)),
        **{
            f"solve, 2000 of {n} x {n}": Workload(linalg.solve, (*regular(2000, n, n), torch.randn(2000, n)))
            for n in (5, 8, 16)
        },
        "cholesky, 4000 of 6 x 6": Workload(linalg.cholesky, positive(4000, 6, 6)),
        "qr, 4000 of 4 x 4": Workload(linalg.qr, regular(4000, 4, 4)),
        "eigh, 4000 of 3 x 3": Workload(linalg.eigh, positive(4000, 3, 3)),
        "svd's u @ vh, 4000 of 3 x 3": Workload(nearest_rotation, regular(4000, 3, 3)),
    }
    large = {
        "inverse, 256": Workload(linalg.inv, regular(256, 256)),
        "solve, 256 with 16 columns": Workload(linalg.solve, (*regular(256, 256), torch.randn(256, 16))),
        "cholesky, 512": Workload(linalg.cholesky, positive(512, 512)),
        "qr's r, 256": Workload(lambda a: linalg.qr(a).R, regular(256, 256)),
        "eigh, 64": Workload(linalg.eigh, positive(64, 64)),
        "svd's u @ vh, 64": Workload(nearest_rotation, regular(64, 64)),
    }
    return {"small": (1, 1 / 3, small), "large": (1 / 10, 1 / 20, large)}


def ratio(name: str, work: Workload) -> float:
    def eager() -> Tensor:
        results = work.fn(*work.args)
        return results if isinstance(results, Tensor) else results[0]

    ours = load(export(work, faithful=True), work.args)
    theirs, mine = best_times([eager, ours], rounds=7)
    print(f"{name:30}{theirs:8.2f} ms{mine:8.2f} ms{theirs / mine:8.3f}x   error {relative_error(ours(), eager()):.0e}")
    return theirs / mine


def print_errors() -> None:
    """The largest backward error on the tests' hard matrices, in eps, with LAPACK's in brackets."""
    for name, (function, _, _) in OPS.items():
        run = as_file(function, *arguments_for(name, 5, 5, torch.float32), free=(0, 1, 2))
        cells = []
        for n in (3, 10, 100):
            args = arguments_for(name, n, n, torch.float32, copies=300 // n)
            ours, lapack = (errors_of(name, args, results).max() for results in (run(*args), function(*args)))
            cells.append(f"n = {n}: {ours:4.1f} ({lapack:4.1f})")
        print(f"{name:12}", *cells, sep="   ")


def main() -> bool:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    make_exports_quick()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if sys.argv[1:] == ["accuracy"]:
        print_errors()
        return False
    print(f"{'':30}{'eager':>11}{'the file':>11}")
    missed = False
    for group, (target, floor, workloads) in groups().items():
        ratios = [ratio(*item) for item in workloads.items()]
        mean = statistics.geometric_mean(ratios)
        print(f"{group}: mean {mean:.3f}x (target {target:.3g}), least {min(ratios):.3f}x (floor {floor:.3g})")
        missed |= mean < target or min(ratios) < floor
    return missed


if __name__ == "__main__":
    sys.exit(main())
