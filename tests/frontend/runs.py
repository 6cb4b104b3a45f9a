"""Running a file at other inputs than its example."""

import itertools
import re

import onnx_ir as ir
import pytest
import torch

from faithful_ops.onnx.guards import GUARDS, guards_of
from tests.harness import assert_matches, runners

AUTO = torch.export.Dim.AUTO


def assert_runs(model, fn, *calls, tol=1e-6):
    for run in runners(model):
        for args in calls:
            with torch.no_grad():
                assert_matches(run(list(args)), fn(*args), tol)


def assert_stops(model, args, message):
    for run in runners(model):
        with pytest.raises(Exception, match=re.escape(message)):
            run(list(args))


def conditions(model, key=GUARDS):
    return [guard.condition for guard in guards_of(ir.from_proto(model), key)]


def assert_right_or_stops(model, fn, *calls):
    for run, args in itertools.product(runners(model), calls):
        try:
            got = run(list(args))
        except Exception as error:
            assert "This file needs" in str(error)
        else:
            assert_matches(got, fn(*args), 1e-6)
