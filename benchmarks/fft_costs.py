"""Fit the cost model by which FFT plans are chosen, and show how well it chooses. Prints this machine's costs."""

import math
import random

import numpy as np
import onnx_ir as ir
import torch

from benchmarks.timing import best_times, load
from faithful_ops.onnx.control_flow import subgraph
from faithful_ops.onnx.graph import FLOAT
from faithful_ops.ops.fft import plan
from faithful_ops.ops.fft.matrices import stage_matrices
from faithful_ops.ops.fft.stages import run_stages

LENGTHS = (256, 320, 400, 512, 960, 1008, 1024, 2048, 4096, 6000, 8190, 16_000)
PLANS_PER_LENGTH = 12


def nanoseconds(plans: list[plan.Radices]) -> np.ndarray:
    """The time of each plan's stages on one block of real columns."""
    n = math.prod(plans[0])
    runs, block = [], torch.randn(n, plan.block_size(n))
    for radices in plans:
        stages, _ = stage_matrices(radices, True, 1.0)
        graph = subgraph("plan", lambda x, stages=stages: [run_stages(x, stages, FLOAT)], ir.val("x", FLOAT))
        graph.opset_imports[""] = 18
        runs.append(load(ir.to_proto(ir.Model(graph, ir_version=9)), [block]))
    return 1e6 * np.array(best_times(runs, 30))


def main() -> None:
    random.seed(0)
    groups = []
    for n in LENGTHS:
        fitting = [r for r in plan.factorisations(n) if 4 * plan.entry_count(r, True) <= plan.REAL_BUDGET]
        # Half are the best by the present model, where the fit matters most. The rest are drawn at random.
        fitting.sort(key=lambda radices: np.sum(plan.work(radices, True, plan.TYPICAL_BATCH), 0) @ plan.NANOSECONDS)
        half = PLANS_PER_LENGTH // 2
        plans = fitting[:half] + random.sample(fitting[half:], min(half, len(fitting[half:])))
        work = np.array([np.sum(plan.work(r, True, plan.block_size(n)), 0) for r in plans])
        groups.append((plans, work, nanoseconds(plans)))
    counts, times = (np.concatenate([group[k] for group in groups]) for k in (1, 2))
    # The last column is the fixed cost of a run. Dividing by the time makes the fit one of relative errors.
    terms = np.c_[counts, np.ones(len(times))] / times[:, None]
    costs = np.linalg.lstsq(terms, np.ones(len(times)), rcond=None)[0]
    print(f"NANOSECONDS = ({', '.join(f'{cost:.3g}' for cost in costs[:-1])})")
    print(f"The fit is off by {np.abs(terms @ costs - 1).mean():.0%} on average.\n")
    print("| length | chosen | fastest measured | time of the chosen, against it |\n" + "|---" * 4 + "|")
    for n, (plans, _, measured) in zip(LENGTHS, groups, strict=True):
        print(f"| {n} | {plans[0]} | {plans[measured.argmin()]} | {measured[0] / measured.min():.2f} |")


if __name__ == "__main__":
    main()
