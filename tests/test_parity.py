"""Every row of tests/cases, on both providers and on ONNX's own reference implementation."""

import pytest

import faithful_ops
from tests.cases import CASES
from tests.harness import REFERENCE, check, exported, metadata


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    """Module scope makes pytest run one case's tests together, so they share its export."""
    return request.param


def test_parity(case, provider):
    check(case, provider)


def test_reference_implementation(case):
    check(case, REFERENCE)


def test_uses_its_kernel(case):
    used = metadata(exported(case))["faithful_ops.overridden"].split(",")
    functions = {kernel.function.__name__ for kernel in faithful_ops.kernels() if kernel.op in used}
    assert case.kernel in functions | {None}


def test_every_kernel_has_a_case():
    assert not {kernel.function.__name__ for kernel in faithful_ops.kernels()} - {case.kernel for case in CASES}


def test_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)
