"""Measure the elementwise functions, and write the tables of docs/math.md and docs/special-functions.md."""

import argparse
import contextlib
import logging
import warnings
from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

from tools.quick_exports import make_exports_quick
from tools.sweep.results import DOCS
from tools.ulp.functions import FUNCTIONS, MENDED
from tools.ulp.measure import Errors, measure
from tools.ulp.special import SPECIAL_FUNCTIONS

MARK = "<!-- The rest is written by `python -m tools.ulp`. -->"
POINTS = {torch.float32: 100_000, torch.float64: 4_000}
SPECIAL_POINTS = 320
PLOTTED = ("log1p", "expm1", "logsigmoid", "erfc", "erfcx", "sinc", "logaddexp", "xlog1py")
TOP = 2.0**27

Found = dict[tuple[str, torch.dtype, bool], Errors]


def _measure_all() -> Found:
    found = {}
    for dtype, count in POINTS.items():
        for stock in (True, False):
            for name in MENDED[torch.float64] if stock else FUNCTIONS:
                # A function that does not export or load gets no entry.
                with contextlib.suppress(Exception):
                    (found[name, dtype, stock],) = measure([name], dtype, count, stock)
    return found


def _worst(errors: torch.Tensor) -> str:
    worst = errors.max().item()
    return "inf" if worst == torch.inf else f"{worst:.1f}" if worst < 100 else f"{worst:.0e}"


def _tables(found: Found) -> Iterator[str]:
    yield "## Measured errors\n"
    yield "The largest error in ULP. `inf` is a NaN or an infinity in place of a number, or the reverse.\n"
    yield "| function | float32 stock | faithful | eager | float64 stock | faithful | eager |\n" + "| --- " * 7 + "|"
    for name in MENDED[torch.float64]:
        cells = []
        for dtype in POINTS:
            stock, ours = found.get((name, dtype, True)), found[name, dtype, False]
            row = ["refused" if stock is None else _worst(stock.file), _worst(ours.file), _worst(ours.eager)]
            cells += row if name in MENDED[dtype] else [row[0], "as stock", row[2]]
        yield f"| `{name}` | {' | '.join(cells)} |"
    yield "\nThese are the other functions that pass 4 ULP somewhere. The last column is the largest error as a share"
    yield "of the result or of 1, whichever is larger.\n"
    yield "| function | dtype | ULP | eager's ULP | error |\n" + "| --- " * 5 + "|"
    for (name, dtype, stock), errors in found.items():
        if not stock and name not in MENDED[dtype] and ((errors.file > 4) & (errors.file > errors.eager)).any():
            cells = [str(dtype)[6:], _worst(errors.file), _worst(errors.eager), f"{errors.absolute.max():.0e}"]
            yield f"| `{name}` | {' | '.join(cells)} |"
    refused = [f"`{name}` in {str(t)[6:]}" for t in POINTS for name in FUNCTIONS if (name, t, False) not in found]
    yield f"\nOf the {len(FUNCTIONS)} functions measured, these do not load: {', '.join(refused) or 'none'}."


def _plot(found: Found) -> Figure:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    for axes, name in zip(figure.subplots(2, 4, sharey=True).flat, PLOTTED, strict=True):
        for label, colour, stock in (("stock", "#d95f02", True), ("faithful", "#1b6ca8", False)):
            errors = found[name, torch.float32, stock]
            x = errors.operands[-1]
            shown = (x.abs() < 1e4) & (x.abs() > 1e-12)
            axes.plot(x[shown], errors.file[shown].clamp(0.25, TOP), ",", color=colour)
            axes.plot([], [], "s", color=colour, label=label)
        axes.axhline(4, color="grey", linewidth=0.8, linestyle="--", label="4 ULP")
        axes.set_xscale("symlog", linthresh=1e-12)
        axes.set(title=name, yscale="log", ylim=(0.2, 2 * TOP), xticks=[-1e4, -1e-4, 0, 1e-4, 1e4])
    figure.supxlabel("last operand, float32")
    figure.supylabel("error in ULP (the top edge is inf or NaN)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False)
    return figure


def _special_table() -> Iterator[str]:
    yield "## Measured errors\n"
    yield "The largest error in ULP. `inf` is a NaN or an infinity in place of a number, or the reverse.\n"
    yield "| function | float32 file | eager | float64 bound | file | eager |\n" + "| --- " * 6 + "|"
    narrow, wide = (measure([*SPECIAL_FUNCTIONS], dtype, SPECIAL_POINTS) for dtype in POINTS)
    for (name, function), a, b in zip(SPECIAL_FUNCTIONS.items(), narrow, wide, strict=True):
        cells = _worst(a.file), _worst(a.eager), f"{function.bound:g}", _worst(b.file), _worst(b.eager)
        yield f"| `{name}` | {' | '.join(cells)} |"


def _write(name: str, lines: Iterator[str]) -> None:
    prose = (DOCS / name).read_text(encoding="utf-8").partition(MARK)[0]
    (DOCS / name).write_text("\n".join([f"{prose}{MARK}\n", *lines, ""]), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.ulp", description=__doc__)
    parser.add_argument("--only", choices=["math", "special"], help="write one of the two pages")
    only = parser.parse_args().only
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    make_exports_quick()
    if only != "math":
        _write("special-functions.md", _special_table())
    if only != "special":
        found = _measure_all()
        _write("math.md", _tables(found))
        _plot(found).savefig(DOCS / "ulp.png", dpi=90)


if __name__ == "__main__":
    main()
