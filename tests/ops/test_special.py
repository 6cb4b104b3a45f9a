"""The special functions against mpmath, over their whole domain, and the checks that eager makes on values."""

import pytest
import torch
import torch.nn.functional as F

from faithful_ops.ops.special import coefficients
from tests.harness import export, runners
from tools.coefficients import temme_series
from tools.ulp.measure import measure
from tools.ulp.special import SPECIAL_FUNCTIONS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_within_their_bounds(dtype):
    bounds = {name: function.bound if dtype == torch.float64 else 1 for name, function in SPECIAL_FUNCTIONS.items()}
    worst = {name: errors.file.max() for name, errors in zip(bounds, measure([*bounds], dtype, 64), strict=True)}
    assert not {name: error for name, error in worst.items() if error > bounds[name]}


def test_the_stored_series_are_those_that_the_script_derives():
    assert [list(series) for series in coefficients.TEMME] == list(temme_series())


def test_a_value_that_eager_rejects_fails_the_run():
    counts, variances = torch.tensor([1, 2]), torch.ones(2)
    run = runners(export(lambda i, v: (i.bincount(), F.gaussian_nll_loss(v, v, v)), (counts, variances)))[0]
    with pytest.raises(Exception, match="bincount: the input must not be negative"):
        run([-counts, variances])
    with pytest.raises(Exception, match="gaussian_nll_loss: var must not be negative"):
        run([counts, -variances])
