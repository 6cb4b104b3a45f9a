"""A pytest plugin for torchlib's op tests, which writes each test's count of samples by outcome to a JSON file."""

import collections
import json
import os
from pathlib import Path
from typing import Any

COUNTS_FILE = "SAMPLE_COUNTS"
"""The variable that names the file."""
_samples: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
_tests: dict[str, str] = {}
_errors: dict[str, str] = {}


def pytest_runtest_logreport(report: Any) -> None:
    name = report.nodeid.rpartition("::")[2]
    outcome = "expected to fail" if report.skipped and hasattr(report, "wasxfail") else report.outcome
    if report.failed:
        _errors.setdefault(name, " ".join(str(getattr(report.longrepr, "reprcrash", report.longrepr)).split())[:300])
    # Each sample is a subtest, and only the report of a subtest has a context.
    if hasattr(report, "context"):
        _samples[name][outcome] += 1
    elif report.when == "call" or not report.passed:
        _tests[name] = outcome


def pytest_sessionfinish() -> None:
    found = {
        name: {"outcome": outcome, "samples": _samples[name], "error": _errors.get(name)}
        for name, outcome in _tests.items()
    }
    Path(os.environ[COUNTS_FILE]).write_text(json.dumps(found), encoding="utf-8")
