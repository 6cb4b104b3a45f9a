"""Checking an export: the only code that imports onnxruntime. The types of the reports are public."""

from faithful_ops.diagnose.reports import CheckReport, Errors, Finding, Output, Place, Run, Step, Timing, VerifyReport

__all__ = ["CheckReport", "Errors", "Finding", "Output", "Place", "Run", "Step", "Timing", "VerifyReport"]
