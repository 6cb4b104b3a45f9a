"""A report for the terminal."""

import io
import re

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from faithful_ops.diagnose.report import outline
from faithful_ops.diagnose.report.records import Record

WIDTH = 140
"""Where there is no terminal to ask."""


def plain(text: str, style: str = "") -> Text:
    """Names from the model are neither markup nor terminal commands."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text), style)


def drawn(table: outline.Table) -> Table:
    result = Table(box=box.SIMPLE_HEAD, title=plain(table.title, "bold"), title_justify="left", show_edge=False)
    result.pad_edge, result.collapse_padding, result.min_width = False, True, len(table.title)
    for name in table.columns:
        result.add_column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in table.rows:
        result.add_row(*(plain(cell, "red" * (row.bad and i == 0)) for i, cell in enumerate(row.cells)))
    return result


def renderable(report: Record) -> RenderableType:
    parts: list[RenderableType] = [plain(outline.headline(report), "bold green" if report.ok else "bold red")]
    parts += map(plain, outline.lead(report, whole=False))
    for table in outline.tables(report, whole=False):
        parts += ["", drawn(table)]
    if report.notes:
        parts += ["", *(plain(f"Note: {note}") for note in report.notes)]
    return Group(*parts)


def text(report: Record) -> str:
    console = Console(file=(buffer := io.StringIO()), width=WIDTH, force_terminal=False, force_jupyter=False)
    console.print(renderable(report))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
