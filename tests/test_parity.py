"""Every row of tests/cases, on both providers and on ONNX's own reference implementation."""

import collections
from types import SimpleNamespace

import pytest
import torch

import faithful_ops
from tests.cases import CASES
from tests.cli.lifted import check_lifted, noting_calls
from tests.harness import REFERENCE, check, export, exported, kernels_used
from tests.ops.reference_forms import check_reference_form, has_reference_form, noting_lowered
from tests.targets.table import CHECKS
from tests.versions import CANNOT_TRACE, WITHOUT_THEIR_OP

KERNELS = {entry.function.__name__ for entry in faithful_ops.kernels() if not entry.on_tensors}


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    """Module scope makes pytest run one case's tests together, so they share its export."""
    return request.param


@pytest.fixture(scope="module")
def noted(case):
    """Once the row has been exported, this holds the calls of its kernel, and its lowered program."""
    exported.cache_clear()
    target = case.options.get("target", "cpu")
    with noting_calls(case.kernel, target) as calls, noting_lowered(target) as lowered:
        yield SimpleNamespace(calls=calls, lowered=lowered)


@pytest.fixture(autouse=True)
def _known_failures(request):
    """Such a case must fail with the stock exporter too, or the fault is ours."""
    case = request.getfixturevalue("case") if "case" in request.fixturenames else None
    if case:
        request.getfixturevalue("noted")
    if case and case.name in CANNOT_TRACE and torch.__version__.startswith(CANNOT_TRACE[case.name][0]):
        with pytest.raises(torch.onnx.OnnxExporterError):
            export(case.fn, case.args, case.dynamic, stock=True)
        request.applymarker(
            pytest.mark.xfail(reason=CANNOT_TRACE[case.name][1], raises=torch.onnx.OnnxExporterError, strict=True)
        )


def test_parity(case, provider):
    check(case, provider)


@pytest.mark.parametrize("runtime", CHECKS)
def test_target(case, runtime):
    CHECKS[runtime](case)


def test_reference_implementation(case):
    check(case, REFERENCE)


def test_uses_its_kernel(case):
    assert (case.kernel in kernels_used(exported(case)) | {None}) != (case.name in WITHOUT_THEIR_OP)


def test_what_lift_prints(case, noted):
    """The kernel lifts to a valid graph. If it has a reference form, that holds the row."""
    exported(case)
    assert bool(noted.calls) == (case.kernel in KERNELS and case.name not in WITHOUT_THEIR_OP)
    for kernel, call in noted.calls.items():
        check_lifted(kernel, *call)
    if has_reference_form(case):
        check_reference_form(case, noted.lowered[0])


def test_every_kernel_has_a_case():
    assert not {kernel.function.__name__ for kernel in faithful_ops.kernels()} - {case.kernel for case in CASES}


def test_a_functions_name_stands_for_one_function():
    names = collections.Counter(function.__name__ for function in {k.function for k in faithful_ops.kernels()})
    assert not [name for name, count in names.items() if count > 1]


def test_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)
