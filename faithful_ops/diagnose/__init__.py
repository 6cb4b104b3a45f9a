"""Checking an export: the only code that imports onnxruntime. The types of the reports are public."""

from faithful_ops.diagnose.report.records import Errors, Finding, Output, Place, Run, Step, Timing
from faithful_ops.diagnose.report.reports import CheckReport, VerifyReport

__all__ = ["CheckReport", "Errors", "Finding", "Output", "Place", "Run", "Step", "Timing", "VerifyReport"]
