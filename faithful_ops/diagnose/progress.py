"""Progress on a terminal, and silence everywhere else."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Show = Callable[..., None]
"""Takes what is being done, and optionally how many parts of how many are done."""


@contextlib.contextmanager
def progress() -> Iterator[Show]:
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(file=sys.stderr), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)

        def show(doing: str, done: int = 0, total: int | None = None) -> None:
            bar.tasks[0].total = total  # `update` cannot go back to an unknown total
            bar.update(task, description=doing, completed=done)

        yield show


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed trace prints its partial graph, and the exporter logs what the report will say."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
