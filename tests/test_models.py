"""Pretrained models, downloaded by name."""

import copy

import pytest
import torch

from faithful_ops.diagnose.runtime import Runner
from tests.harness import export, relative_error

pytestmark = pytest.mark.models

TEXT_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2")


def text_model(name, dtype):
    from benchmarks.half_models import HiddenStates, tokens_for

    return HiddenStates(name).to(dtype).requires_grad_(False), tokens_for(name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_half_models_are_about_as_close_to_float64_as_eager(name, dtype, provider):
    model, tokens = text_model(name, dtype)
    truth = copy.deepcopy(model).double()(tokens)
    (got,) = Runner(export(model, (tokens,)), provider)([tokens])
    assert got.dtype == dtype
    assert relative_error(got, truth) <= 1.5 * relative_error(model(tokens), truth)


@pytest.mark.parametrize("name", [*TEXT_MODELS, "microsoft/resnet-50"])
def test_float32_models_are_as_close_and_as_small_as_stock(name, provider):
    if name in TEXT_MODELS:
        model, x = text_model(name, torch.float32)
    else:
        import transformers

        resnet, x = transformers.AutoModel.from_pretrained(name).eval(), torch.randn(1, 3, 96, 96)
        model = torch.nn.Sequential(resnet.embedder, *resnet.encoder.stages)
    ours, stock = (export(model, (x,), stock=stock) for stock in (False, True))
    errors = [relative_error(Runner(file, provider)([x])[0], model(x).detach()) for file in (ours, stock)]
    # Equal up to the order of float32 sums.
    assert errors[0] <= 1.5 * errors[1]
    if name in TEXT_MODELS:
        assert len(ours.graph.node) <= 1.02 * len(stock.graph.node)
        assert ours.ByteSize() <= 1.02 * stock.ByteSize()
