"""Export random programs, and print those that do not match eager. Exits with 1 if any is silently wrong."""

import argparse
import collections
import contextlib
import sys
import warnings

import torch.fx.config

from tools.programs.judging import GUARDED, shrunk, verdicts
from tools.programs.program import drawn
from tools.sweep.__main__ import Worker, warm_up
from tools.sweep.sizes import STOPS
from tools.sweep.verdicts import MATCH, REFUSED, UNSUITED, WRONG, Verdict

BATCH = 20
_WORDS = {
    MATCH: "match",
    GUARDED: "stopped by a guard",
    STOPS: "fail to run",
    REFUSED: "refused",
    UNSUITED: "with no result in eager",
    WRONG: "WRONG",
}


def _judged(seeds: list[int], stock: bool) -> dict[int, Verdict]:
    return dict(zip(seeds, verdicts([drawn(seed) for seed in seeds], stock), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.programs", description=__doc__)
    parser.add_argument("seeds", nargs="+", help="seeds, or ranges of them such as 0:1000")
    parser.add_argument("--stock", action="store_true", help="leave faithful_ops out")
    parser.add_argument("--shrink", default="", metavar="Wrs", help="shrink the wrong (W), refused (r) or failing (s)")
    options = parser.parse_args()
    ranges = ([int(end) for end in text.split(":")] for text in options.seeds)
    seeds = [seed for ends in ranges for seed in (range(*ends) if ends[1:] else ends)]
    warnings.simplefilter("ignore")
    torch.fx.config.do_not_emit_stack_traces = True  # They take time, and nothing here reads them.
    warm_up(_judged, 0)
    counts: collections.Counter[str] = collections.Counter()
    with contextlib.closing(Worker(_judged)) as worker:
        for start in range(0, len(seeds), BATCH):
            for seed, verdict in worker.run(seeds[start : start + BATCH], options.stock).items():
                counts[verdict.kind] += 1
                if verdict.kind in (WRONG, REFUSED, STOPS):
                    program = drawn(seed)
                    if verdict.kind in options.shrink:
                        program, verdict = shrunk(program, verdict, options.stock)
                    print(f"{_WORDS[verdict.kind]} {verdict.why}\n  {program}", flush=True)
            if counts.total() % (5 * BATCH) == 0 or counts.total() == len(seeds):
                summary = ", ".join(f"{counts[kind]} {word}" for kind, word in _WORDS.items())
                print(f"{counts.total()} programs: {summary}", flush=True)
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
