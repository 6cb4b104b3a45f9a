"""Time PyTorch eager, the stock export and the faithful export in one run. Prints Markdown tables."""

import argparse
import functools
import logging
import warnings

import torch

from benchmarks.timing import best_times, export, load
from benchmarks.workloads import GROUPS, RIVALS
from tests.harness import relative_error
from tools.quick_exports import make_exports_quick


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--group", choices=GROUPS, action="append", help="the default is all")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    make_exports_quick()
    torch.set_num_threads(arguments.threads)
    for group in arguments.group or GROUPS:
        rival = [f"{RIVALS[group]} ms"] if group in RIVALS else []
        heads = [group, "eager ms", "stock ms", "faithful ms", "speed-up", *rival, "error"]
        print(f"\n| {' | '.join(heads)} |\n" + "|---" * len(heads) + "|")
        for name, make in GROUPS[group].items():
            torch.manual_seed(0)
            work = make()
            files = [(work, False), (work, True), *([(work.rival, False)] if work.rival else [])]
            runs = [load(export(w, faithful), w.args, arguments.threads) for w, faithful in files]
            with torch.no_grad():
                eager = functools.partial(work.fn, *work.args)
                error = relative_error(runs[1](), eager())
                times = best_times([eager, *runs], arguments.rounds)
            cells = [
                *(f"{t:.3g}" for t in times[:3]),
                f"{times[1] / times[2]:.3g}",
                *("".join(f"{t:.3g}" for t in times[3:]) for _ in rival),
            ]
            print(f"| {name} | {' | '.join(cells)} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
