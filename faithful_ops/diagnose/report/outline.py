"""What a report says, in a form that the terminal and the page both draw."""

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
    failed, runs = sum(not run.ok for run in report.runs), _counted(len(report.runs), "run")
    verdict = f"matches PyTorch in {runs}" if report.ok else f"departs from PyTorch in {failed} of {runs}"
    return f"verify {report.model}: the file {verdict}"


def lead(report: Record) -> list[str]:
    """The lines to read first."""
    if not isinstance(report, VerifyRecord):
        return []
    if fault := report.fault:
        return [f"First op at fault: {fault.op}{f' at {fault.place}' * bool(str(fault.place))}", f"It {fault.problem}."]
    return [report.error] if report.error else []


def _places(finding: Finding, most: int | None) -> str:
    shown = [str(place) for place in finding.places[:most]]
    rest = len(finding.places) - len(shown)
    return "\n".join([*shown, f"and {rest} more"] if rest else shown)


def _explained(finding: Finding) -> str:
    message = (
        finding.message if finding.message.startswith("torch") else finding.message[0].upper() + finding.message[1:]
    )
    return f"{message.rstrip('.')}.\n{finding.advice}"


def _check_tables(report: CheckRecord, most: int | None) -> Iterator[Table]:
    rows = [Row((f.op or f.kind, str(f.count), _places(f, most), _explained(f)), True) for f in report.problems]
    yield Table("Problems", ("what", ">count", "where", "why, and what to do"), rows)
    rows = [Row((f.op, str(f.count), _places(f, most and 2), f.message)) for f in report.replacements]
    yield Table("Replaced by faithful_ops", ("op", ">count", "where", "what can go wrong without it"), rows)


def _label(run: Run) -> str:
    return f"{run.input}, {_short(run.provider)}, optimisations {'on' if run.optimized else 'off'}"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if 10 <= value < 1e5 else f"{value:.2g}"


def _output_row(run: Run, output: Output) -> Row:
    e, figures = output.errors, ["-"] * 5
    if e is not None:
        figures = [*map(_figure, (e.max_abs, e.max_rel, e.max_ulp)), f"{100 * e.differing:.3g}%"]
        figures.append(f"{e.nan_mismatches}/{e.inf_mismatches}")
    where = f"{run.input}\n{_short(run.provider)}, opt {'on' if run.optimized else 'off'}"
    what = f"{output.name}\n{output.dtype}{list(output.shape)}"
    return Row((where, what, *figures, _figure(output.excess), "ok" if output.ok else "FAIL"), not output.ok)


def _run_tables(title: str, runs: Sequence[Run]) -> Iterator[Table]:
    columns = ("run", "output", ">max abs", ">max rel", ">max ULP", ">differ", ">NaN/inf", ">x noise", "")
    yield Table(f"{title} against eager", columns, [_output_row(run, o) for run in runs for o in run.outputs])
    rows = [Row((_label(run), run.error), True) for run in runs if run.error]
    rows += [Row((_label(run), f"{o.name}: {o.problem}"), True) for run in runs for o in run.outputs if o.problem]
    yield Table(f"{title}: failures", ("run", "why"), rows)


def _step_row(step: Step) -> Row:
    return Row((step.op, str(step.place), _figure(step.error), _figure(step.noise), step.problem or ""), True)


def _verify_tables(report: VerifyRecord, most: int | None) -> Iterator[Table]:
    yield from _run_tables("The file", report.runs)
    others = [step for step in report.steps if step.problem and step is not report.fault]
    shown = others[: most and _MOST_STEPS]
    title = "Other ops above the noise" + f" (the first {len(shown)} of {len(others)})" * (len(shown) < len(others))
    yield Table(title, ("op", "where", ">error", ">noise", "why"), [_step_row(step) for step in shown])
    yield from _run_tables("The stock exporter's file", report.stock)
    yield Table("Median time", ("", ">ms"), [Row((t.name, f"{t.milliseconds:.3f}")) for t in report.timings])


def tables(report: Record, whole: bool) -> list[Table]:
    """Unless `whole`, long lists are cut short."""
    most = None if whole else _MOST_PLACES
    assert isinstance(report, CheckRecord | VerifyRecord)
    every = _check_tables(report, most) if isinstance(report, CheckRecord) else _verify_tables(report, most)
    return [table for table in every if table.rows]
