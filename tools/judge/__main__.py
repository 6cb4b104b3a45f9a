"""Print the figures of docs/check-and-verify.md. Each false alarm, and each fault not located, goes to stderr."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence

import torch

from tools.judge.faults import FAULTS
from tools.judge.models import MODELS
from tools.judge.trials import Subject, Trial
from tools.quick_exports import make_exports_quick


def _row(label: str, trials: Sequence[Trial]) -> str:
    large = [trial for trial in trials if trial.moved > 10]
    counts = len(trials), sum(t.caught for t in trials), len(large), sum(t.caught for t in large)
    return f"| {label} | {' | '.join(map(str, counts))} | {sum(t.located for t in large)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.judge", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of: {', '.join(MODELS)}")
    parser.add_argument("--each", type=int, default=3, help="how many faults of each kind to plant in each model")
    parser.add_argument("--fault", action="append", choices=FAULTS, help="only this kind; may be repeated")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    make_exports_quick()
    trials, reports = [], []
    for name in given.models or MODELS:
        subject = Subject(name)
        reports += subject.untouched()
        trials += subject.trials(given.fault or list(FAULTS), given.each)
    alarms = [report for report in reports if not report.ok]
    for each in (*alarms, *(trial for trial in trials if not trial.located)):
        print(each, file=sys.stderr)
    print("| fault | planted | caught | over 10 times the noise | of those, caught | of those, located |")
    print("|---" * 6 + "|")
    for fault in FAULTS:
        print(_row(fault, [trial for trial in trials if trial.fault == fault]))
    print(_row("all", trials))
    runs = [run for report in reports for run in report.runs]
    worst = max(output.excess or 0 for run in runs for output in run.outputs)
    print(f"\nFalse alarms: {len(alarms)} in {len(reports)} files, {len(runs)} runs. The worst excess is {worst:.2g}.")


if __name__ == "__main__":
    main()
