"""What `check` and `verify` return: a record of facts that can show itself as text, JSON or a page."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

from faithful_ops.diagnose.report import page, terminal
from faithful_ops.diagnose.report.records import CheckRecord, Record, VerifyRecord


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, repr=False)
class Report(Record):
    def raise_on_failure(self) -> None:
        """Raise an AssertionError that holds the report, unless it is `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> str:
        return json.dumps(_finite(dataclasses.asdict(self)), indent=2)

    def to_html(self) -> str:
        """One page that needs no other file."""
        return page.render(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def __rich__(self) -> Any:
        return terminal.renderable(self)

    def __repr__(self) -> str:
        return terminal.text(self)


@dataclass(frozen=True, repr=False)
class CheckReport(CheckRecord, Report):
    """What `check` returns."""


@dataclass(frozen=True, repr=False)
class VerifyReport(VerifyRecord, Report):
    """What `verify` returns."""
