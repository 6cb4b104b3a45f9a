"""All of PyTorch's own samples for the bag and Fourier ops."""

import pytest
import torch

from tools.sweep import faults


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_embedding_bag(dtype):
    assert not faults(["nn.functional.embedding_bag"], dtype, limit=None, allow_refusal=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("pattern", ["fft.*", "*stft"])
def test_fourier(pattern, dtype):
    assert not faults([pattern], dtype, limit=None, allow_refusal=False)
