"""The generated part of docs/coverage.md."""

from collections.abc import Iterable
from pathlib import Path

from tools.sweep import results, sizes
from tools.sweep.verdicts import MATCH, NOT_RUN, REFUSED, WRONG

MARK = "<!-- The rest is written by `python -m tools.sweep --report`. -->"
_TOTALS = ["dtype", "exporter", "samples run", "match", "share", "in full", "refused", "silently wrong", "lost"]


def _outcome(letters: str) -> str | None:
    """An entry is as bad as its worst sample."""
    return next((kind for kind in (WRONG, REFUSED, MATCH) if kind in letters), None)


def _run(letters: str) -> int:
    return sum(map(letters.count, (MATCH, REFUSED, WRONG)))


def _table(head: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    return [f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)]


def _cell(letters: str) -> str:
    kind = _outcome(letters)
    if kind in (None, MATCH):
        return "ok" if kind else "-"
    share = "" if letters.count(kind) == _run(letters) else f" {letters.count(kind)}/{_run(letters)}"
    return f"**wrong{share}**" if kind == WRONG else f"refused{share}"


def lost(stock: dict[str, str], faithful: dict[str, str]) -> list[str]:
    """The entries with a sample that matches only without faithful_ops."""
    return [
        name
        for name, letters in faithful.items()
        if any(a == MATCH and b in (REFUSED, WRONG) for a, b in zip(stock.get(name, ""), letters, strict=False))
    ]


def generated(folder: Path) -> str:
    runs = {
        dtype: (results.load(folder, dtype, "stock"), results.load(folder, dtype, "faithful"))
        for dtype in results.DTYPES
    }
    totals = []
    for dtype, pair in runs.items():
        for exporter, found in zip(("stock", "faithful"), pair, strict=True):
            outcomes, letters = [_outcome(x) for x in found.values()], "".join(found.values())
            counts = [f"{outcomes.count(kind)} ({letters.count(kind)})" for kind in (MATCH, REFUSED, WRONG)]
            run = f"{_run(letters)} of {_run(letters) + letters.count(NOT_RUN)}"
            share = f"{outcomes.count(MATCH) / max(len(outcomes), 1):.1%}"
            in_full = sum(kind == MATCH and NOT_RUN not in x for kind, x in zip(outcomes, found.values(), strict=True))
            counts[1:1] = [share, str(in_full)]
            totals.append([dtype, exporter, run, *counts, len(lost(*pair)) if exporter == "faithful" else ""])
    rows, never = [], []
    for name in sorted({name for pair in runs.values() for found in pair for name in found}):
        pairs = [[_cell(found.get(name, "")) for found in pair] for pair in runs.values()]
        cells = {cell for pair in pairs for cell in pair} - {"-"}
        if cells == {"refused"}:
            never.append(f"`{name}`")
        elif cells - {"ok"}:
            rows.append([f"`{name}`", *(a if a == b else f"{a} → {b}" for a, b in pairs)])
    lines = [
        "## Totals",
        "",
        "The counts are of entries, with samples in brackets. An entry counts under the worst sample that was run.",
        'The column "in full" counts the matching entries of which every sample was run.',
        "",
        *_table(_TOTALS, totals),
        "",
        *sizes.section(),
        "",
        "## Entries",
        "",
        "A cell reads stock → faithful, or gives one outcome for both. A fraction is a share of the samples run.",
        "A dash is a dtype that the entry does not take, or that was not run. Entries that always match are left out.",
        "",
        *_table(["entry", *runs], rows),
        "",
        "## Always refused",
        "",
        f"{', '.join(never)}.",
    ]
    return "\n".join(lines) + "\n"


def write_page(folder: Path) -> None:
    page = results.DOCS / "coverage.md"
    prose = page.read_text(encoding="utf-8").partition(MARK)[0]
    page.write_text(f"{prose}{MARK}\n\n{generated(folder)}", encoding="utf-8")
