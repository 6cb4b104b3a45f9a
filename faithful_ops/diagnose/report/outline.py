"""What a report says, in a form that the terminal and the page both draw."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from faithful_ops.diagnose.report.records import CheckRecord, Finding, Output, Record, Run, Step, VerifyRecord

_MOST_PLACES, _MOST_STEPS = 4, 8


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    bad: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    """A name that starts with ">" is that of a column of numbers."""
    rows: Sequence[Row]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _short(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")


def headline(report: Record) -> str:
    if isinstance(report, CheckRecord):
        found = _counted(len(report.problems), "problem") if report.problems else "nothing blocks the export"
        return f"check {report.model} for {_short(report.provider)}: {found}"
    assert isinstance(report, VerifyRecord)
    if report.error:
        return f"verify {report.model}: the export fails"
    if report.weights:
        return f"verify {report.model}: the file's weights differ from the model's"
    if report.frozen:
        return f"verify {report.model}: the file freezes the model's state"
    if report.verdict == "cannot tell":
        return f"verify {report.model}: cannot tell whether the file is right"
    failed, runs = sum(not run.ok and not run.is_open for run in report.runs), _counted(len(report.runs), "run")
    verdict = f"matches PyTorch in {runs}" if report.ok else f"departs from PyTorch in {failed} of {runs}"
    stops = len({run.input for run in report.stopped})
    rest = f", and stops at {_counted(stops, 'other size')}" if stops else ""
    return f"verify {report.model}: the file {verdict}{rest}"


def _named(role: str, step: Step) -> list[str]:
    return [f"{role}: {step.op}{f' at {step.place}' * bool(str(step.place))}", f"It {step.problem}."]


def lead(report: Record, whole: bool) -> list[str]:
    """The lines to read first: the cause, its place, and what to do."""
    if not isinstance(report, VerifyRecord):
        return []
    lines = [report.error] if report.error else []
    if report.weights:
        lines.append(f"They differ in {_listed(report.weights, None if whole else _MOST_STEPS, ', ')}.")
    elif report.frozen:
        names = _listed(report.frozen, None if whole else _MOST_STEPS, ", ")
        lines.append(f"The model writes {names}, and a later call reads that. The file starts anew in every run.")
    elif report.fault:
        lines += _named("First op at fault", report.fault)
    elif report.verdict == "cannot tell":
        lines.append("PyTorch's own rounding noise is so large that zeros or shuffled values would pass too.")
        lines += _named("The op that amplifies it", report.amplifier) if report.amplifier else []
    return lines + [f"What to do: {report.advice}"] * bool(report.advice)


def _listed(items: Sequence[object], most: int | None, separator: str = "\n") -> str:
    shown = [str(item) for item in items[:most]]
    rest = len(items) - len(shown)
    return separator.join([*shown, f"and {rest} more"] if rest else shown)


def _explained(finding: Finding) -> str:
    text = finding.message
    message = text if text.startswith("torch") else text[0].upper() + text[1:]
    return f"{message.rstrip('.')}.\n{finding.advice}"


def _findings(findings: Sequence[Finding], texts: Sequence[str], most: int | None, bad: bool = False) -> list[Row]:
    """Findings with one explanation stand together, and it is given once."""
    pairs = sorted(zip(findings, texts, strict=True), key=lambda pair: texts.index(pair[1]))
    told = ["As above." if i and text == pairs[i - 1][1] else text for i, (_, text) in enumerate(pairs)]
    return [
        Row((f.op or f.kind, str(f.count), _listed(f.places, most), text), bad)
        for (f, _), text in zip(pairs, told, strict=True)
    ]


def _check_tables(report: CheckRecord, most: int | None) -> Iterator[Table]:
    rows = _findings(report.problems, list(map(_explained, report.problems)), most, bad=True)
    yield Table("Problems", ("what", ">count", "where", "why, and what to do"), rows)
    for title, conditions in (
        ("Guards: the file stops at an input that breaks one", report.guards),
        ("Branches: the file has both sides of each", report.branches),
    ):
        rows = [Row((f.op or "data", f.message, _listed(f.places, most))) for f in conditions]
        yield Table(title, ("on", "condition", "where"), rows)
    rows = _findings(report.replacements, [f.message for f in report.replacements], most and 2)
    yield Table("Replaced by faithful_ops", ("op", ">count", "where", "what can go wrong without it"), rows)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if 10 <= value < 1e5 else f"{value:.2g}"


def _output_row(run: Run, output: Output) -> Row:
    e, figures = output.errors, ["-"] * 5
    if e is not None:
        figures = [*map(_figure, (e.max_abs, e.max_rel, e.max_ulp)), f"{100 * e.differing:.3g}%"]
        figures.append(f"{e.nan_mismatches}/{e.inf_mismatches}")
    where = f"{run.input}\n{_short(run.provider)}, opt {'on' if run.optimized else 'off'}"
    what = f"{output.name}\n{output.dtype}{list(output.shape)}"
    return Row((what, where, *figures, _figure(output.excess), output.problem or "ok"), not output.ok)


def _outputs(title: str, runs: Sequence[Run], whole: bool) -> Table:
    """Unless `whole`, each output has one row, from the run in which it was worst."""
    pairs = [(run, output) for run in runs for output in run.outputs]
    if not whole:
        ranked = sorted(
            pairs, key=lambda p: (p[1].ok, not p[1].decided, -(math.inf if p[1].excess is None else p[1].excess))
        )
        pairs = [next(p for p in ranked if p[1].name == name) for name in dict.fromkeys(o.name for _, o in pairs)]
    columns = ("output", "run" if whole else "worst run", ">max abs", ">max rel", ">max ULP", ">differ", ">NaN/inf")
    return Table(title, (*columns, ">x noise", ""), [_output_row(*pair) for pair in pairs])


def _errors(title: str, runs: Sequence[Run], bad: bool = True) -> Table:
    """One row for each reason. Reasons that differ only in their numbers are one."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if run.error:
            groups.setdefault(re.sub(r"\d+", "", run.error), []).append(run)
    rows = []
    for group in groups.values():
        labels = dict.fromkeys(f"{run.input}, {_short(run.provider)}" for run in group)
        rows.append(Row(("\n".join(labels), group[0].error or ""), bad))
    return Table(title, ("run", "why"), rows)


def _step_row(step: Step) -> Row:
    return Row((step.op, str(step.place), _figure(step.error), _figure(step.noise), step.problem or ""), True)


def _verify_tables(report: VerifyRecord, most: int | None) -> Iterator[Table]:
    whole = most is None
    yield _outputs("The file against eager", report.runs, whole)
    if whole or not (report.fault and (report.fault.problem or "").startswith("does not run")):
        yield _errors("The file does not run", report.runs)
    yield _errors("The file stops at these other sizes, which eager takes", report.stopped, bad=False)
    others = [step for step in report.steps if step.problem and step is not report.fault]
    shown = others[: most and _MOST_STEPS]
    title = "Other ops above the noise" + f" (the first {len(shown)} of {len(others)})" * (len(shown) < len(others))
    yield Table(title, ("op", "where", ">error", ">noise", "why"), [_step_row(step) for step in shown])
    for title, runs in (
        ("With the default settings", report.default_settings),
        ("The stock exporter's file", report.stock),
    ):
        yield _outputs(f"{title}, against eager", runs, whole)
        yield _errors(f"{title}: runs that stop", runs)
    yield Table("Median time", ("", ">ms"), [Row((t.name, f"{t.milliseconds:.3f}")) for t in report.timings])


def tables(report: Record, whole: bool) -> list[Table]:
    """Unless `whole`, long lists are cut short."""
    most = None if whole else _MOST_PLACES
    assert isinstance(report, CheckRecord | VerifyRecord)
    every = _check_tables(report, most) if isinstance(report, CheckRecord) else _verify_tables(report, most)
    return [table for table in every if table.rows]
