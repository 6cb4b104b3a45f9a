"""Our elementwise functions, over their whole domain, and the ordinary graphs that must stay as they are."""

import pytest
import torch
import torch.nn.functional as F

from faithful_ops.onnx.context import RefusedError
from tests.cases import attention
from tests.cases.missing import without_minus_inf
from tests.harness import ANY, accurate, check, differing, exact, export, metadata, op_types, runners
from tools.ulp.functions import EXACT, FUNCTIONS, OURS
from tools.ulp.measure import measure

POINTS = {torch.float32: 32_000, torch.float64: 800}
both_types = pytest.mark.parametrize("dtype", POINTS, ids=str)


@both_types
def test_within_their_bounds(dtype, provider):
    found = dict(zip(OURS[dtype], measure(OURS[dtype], dtype, POINTS[dtype], provider=provider), strict=True))
    assert not {name: errors.file.max() for name, errors in found.items() if errors.file.max() > FUNCTIONS[name].bound}
    odd = {"log1p", "expm1", "sinh", "erf", "atan", "asin", "asinh", "atanh"}
    assert not [name for name in odd & found.keys() if found[name].lost_signs.any()]


@both_types
def test_exact_functions_give_eagers_bits(dtype, provider):
    found = measure(EXACT[dtype], dtype, POINTS[dtype], provider=provider)
    assert not [name for name, e in zip(EXACT[dtype], found, strict=True) if differing(e.got, e.right).any()]


def test_the_measure_sees_a_lost_answer():
    (errors,) = measure(["log1p"], torch.float32, 800, stock=True)
    assert errors.file.max() > 2**20 > 2 > errors.eager.max()


def test_the_points_of_logaddexp_show_why_its_bound_is_not_a_share_of_the_result(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "logaddexp", FUNCTIONS["logaddexp"]._replace(term=torch.maximum))
    (errors,) = measure(["logaddexp"], torch.float64, 800)
    a, b = errors.operands
    assert (errors.right.abs() < 1e-12 * torch.maximum(a, b).abs()).sum() > 50, "too few points cancel"
    assert errors.file.max() > 4, "no point shows the rounding of the distance between the operands"


def test_ordinary_calls_keep_their_stock_translation():
    def ordinary(x, w, labels):
        x = F.batch_norm(F.avg_pool2d(x, 2), w, w.abs(), w, w)
        x = F.interpolate(F.interpolate(x, scale_factor=2), scale_factor=0.5, mode="bilinear")
        x = F.interpolate(x, (4, 4), mode="bicubic", antialias=True)
        x = F.layer_norm(F.gelu(F.elu(F.hardswish(F.leaky_relu(x)))), (4,))
        scores = x.sigmoid().erf().atan().mean(2).norm(dim=2).softmax(1).log_softmax(1)
        return F.cross_entropy(scores, labels), labels.argmax(), (scores > 0).any(1), scores[labels]

    args = torch.randn(2, 3, 16, 16), torch.randn(3), torch.tensor([0, 1])
    model = export(ordinary, args, ({0: ANY, 2: ANY, 3: ANY}, None, {0: ANY}), only=["math", "arguments"])
    assert metadata(model)["faithful_ops.overridden"] == ""
    assert {"AveragePool", "BatchNormalization", "Resize", "Sigmoid", "LayerNormalization"} <= op_types(model)


def test_max_pool_gives_the_index_of_the_last_nan():
    check(exact("", None, lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), without_minus_inf(2, 2, 7, 8)))


def test_what_onnx_cannot_say_is_refused():
    with pytest.raises(Exception) as caught:
        export(lambda x: x[:, :2].as_strided((2,), (4,)), (torch.randn(3, 4),))
    error = caught.value
    while error.__cause__:
        error = error.__cause__
    with pytest.raises(RefusedError, match=r"as_strided.*view with gaps.*contiguous"):
        raise error


def test_multinomial_draws_as_eager_does():
    weights, draws = torch.tensor([0.6, 0.3, 0.1]), 20_000
    rows = weights.expand(draws, 3)
    (pairs,) = runners(export(lambda p: p.multinomial(2), (rows,)))[0]([rows])
    shares = torch.bincount(3 * pairs[:, 0] + pairs[:, 1], minlength=9).view(3, 3) / draws
    chances = (weights[:, None] * weights / (1 - weights[:, None])).fill_diagonal_(0)
    # Six standard deviations of a share.
    assert ((shares - chances).abs() <= 6 * (chances / draws).sqrt()).all()


def _attend_to_one_key(x):
    key = x[:1].view(1, 1, 1, 1)
    return F.scaled_dot_product_attention(x.view(1, 1, -1, 1), key, key, dropout_p=0.75)


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize("drop", [lambda x: F.dropout(x, 0.75), _attend_to_one_key], ids=["dropout", "attention"])
def test_dropout_in_training_drops_its_share(drop, opset):
    x = torch.ones(20_000)
    for run in runners(export(lambda x: drop(x) + 1, (x,), opset=opset)):
        (y,) = run([x])
        assert y.unique().tolist() == [1, 5]
        # Six standard deviations of the share.
        assert abs((y == 1).float().mean() - 0.75) < 6 * (0.75 * 0.25 / len(x)) ** 0.5


@pytest.mark.parametrize("mask", [attention.SEEN, attention.BIAS], ids=["boolean", "float"])
def test_a_query_that_sees_no_key_gives_zero_at_opset_23(mask):
    def attend(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    case = accurate("", None, attend, attention.QUERY, mask)
    check(case, model=export(attend, case.args, opset=23))
