"""A report as one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from html import escape
from importlib import resources

from faithful_ops.diagnose.report import outline
from faithful_ops.diagnose.report.records import Record, Step, VerifyRecord

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 320, 64, 20, 16, 44


def _table(table: outline.Table) -> str:
    kinds = [' class="number"' * name.startswith(">") for name in table.columns]
    names = (escape(name.lstrip(">")) for name in table.columns)
    head = "".join(f"<th{kind}>{name}</th>" for kind, name in zip(kinds, names, strict=True))
    body = "".join(
        ('<tr class="bad">' if row.bad else "<tr>")
        + "".join(f"<td{kind}>{_cell(cell)}</td>" for kind, cell in zip(kinds, row.cells, strict=True))
        + "</tr>"
        for row in table.rows
    )
    return f'<h2>{escape(table.title)}</h2><div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def _cell(text: str) -> str:
    lines = [escape(line) for line in text.split("\n")]
    if len(lines) <= 4:
        return "<br>".join(lines)
    rest = f"<details><summary>{len(lines) - 3} more</summary>{'<br>'.join(lines[3:])}</details>"
    return "<br>".join(lines[:3]) + rest


def _plot(steps: Sequence[Step], fault: Step | None) -> str:
    """A logarithmic axis, with one line below it for 0 and one above it for what has no finite error."""
    sizes = [size for step in steps for size in (step.error, step.noise) if 0 < size < math.inf] or [1e-7]
    high = math.ceil(math.log10(max(sizes)))
    low = max(min(math.floor(math.log10(min(sizes))), high - 2), high - 10)
    stride = math.ceil((high - low) / 10)
    bottom, top = low - stride, high + stride * any(step.error == math.inf for step in steps)

    def x(index: int) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * (index + 0.5) / len(steps)

    def y(size: float) -> float:
        level = bottom if size == 0 else min(max(math.log10(size), low), top)
        return _TOP + (_HEIGHT - _TOP - _BOTTOM) * (top - level) / (top - bottom)

    ticks = {0.0: "0", **{10.0**power: f"1e{power}" for power in range(high, low - 1, -stride)}}
    ticks |= {math.inf: "NaN, inf"} if top > high else {}
    marks = [
        f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(size):.1f}" y2="{y(size):.1f}"/>'
        f'<text x="{_LEFT - 8}" y="{y(size) + 4:.1f}" text-anchor="end">{label}</text>'
        for size, label in ticks.items()
    ]
    for i in range(0, len(steps), math.ceil(len(steps) / 12)):
        marks.append(f'<text x="{x(i):.1f}" y="{_HEIGHT - 24}" text-anchor="middle">{i + 1}</text>')
    marks.append(
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">ops, in the order that they run</text>'
    )
    radius = 4 if len(steps) < 100 else 2.5
    marks += [
        f'<circle class="noise" cx="{x(i):.1f}" cy="{y(s.noise):.1f}" r="{radius + 2}"/>' for i, s in enumerate(steps)
    ]
    for i, step in enumerate(steps):
        tip = escape(f"{step.op} {step.place}\nerror {step.error:.2g}, noise {step.noise:.2g}")
        kind, size = ("bad", 5) if step.problem else ("fine", radius)
        at = f'cx="{x(i):.1f}" cy="{y(step.error):.1f}"'
        marks.append(f'<circle class="{kind}" {at} r="{size}"><title>{tip}</title></circle>')
        if step is fault:
            anchor, shift = ("start", 10) if i < len(steps) / 2 else ("end", -10)
            at = f'x="{x(i) + shift:.1f}" y="{y(step.error) + 4:.1f}" text-anchor="{anchor}"'
            marks.append(f'<text class="bad" {at}>{escape(f"{step.op} {step.place.line}")}</text>')
    return (
        "<h2>Error along the graph</h2><p>Each op ran alone on eager's own inputs. A dot is the file's largest error "
        "against eager, and a ring is eager's against float64, both as a share of the op's largest value.</p>"
        f'<div class="wide"><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="The error of each op">'
        f"{''.join(marks)}</svg></div>"
    )


def fragment(report: Record) -> str:
    """The styles reach this element only, so that a notebook keeps its own."""
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    parts = [f'<h1 class="{"fine" if report.ok else "bad"}">{escape(outline.headline(report))}</h1>']
    if lead := outline.lead(report, whole=True):
        parts.append(f'<p class="lead">{"<br>".join(map(escape, lead))}</p>')
    parts += [f'<p class="note">{escape(note)}</p>' for note in report.notes]
    if isinstance(report, VerifyRecord) and report.steps:
        parts.append(_plot(report.steps, report.fault))
    parts += map(_table, outline.tables(report, whole=True))
    return f'<div class="faithful-ops"><style>{style}</style>{"".join(parts)}</div>'


def render(report: Record) -> str:
    """In ASCII, so that the page is right in whatever encoding it is written."""
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{escape(outline.headline(report))}</title></head><body>{fragment(report)}</body></html>\n"
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()
