"""Third-party models that compute on complex tensors, small and with random weights."""

import copy
import importlib

import onnx
import pytest
import torch
import torch.nn.functional as F

import faithful_ops
from tests.harness import ANY, as_outputs, relative_error, runners

pytestmark = pytest.mark.models


class Through(torch.nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x):
        return self.call(self.module, x)


def in_float64(model, x):
    def widened(t):
        return t.to(torch.complex128) if t.is_complex() else t.double() if t.is_floating_point() else t

    return copy.deepcopy(model)._apply(widened)(widened(x))


def assert_exports(model, x, provider, dynamic=None, more=()):
    """Within 1e-5 of eager, or within eager's own distance from float64 where that is larger."""
    assert all(parameter.requires_grad for parameter in model.parameters())
    program = faithful_ops.export(model.eval(), (x,), dynamic_shapes=dynamic and (dynamic,), verbose=False)
    onnx.checker.check_model(program.model_proto, full_check=True)
    for run in runners(program.model_proto, provider):
        for example in (x, *more):
            (got,), (want,) = run([example]), as_outputs(model(example))
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            error = relative_error(got, want)
            assert error <= 1e-5 or error <= relative_error(want, as_outputs(in_float64(model, example))[0])


@pytest.mark.parametrize(
    ("shape", "options"),
    [((16,), {}), ((12, 16), {}), ((12, 16), {"factorization": "tucker", "rank": 0.5}), ((8, 8, 10), {})],
    ids=["1d", "2d", "2d-tucker", "3d"],
)
def test_fourier_neural_operator(shape, options, provider):
    from neuralop.models import FNO

    model = FNO(n_modes=(4,) * len(shape), in_channels=2, out_channels=1, hidden_channels=8, n_layers=2, **options)
    assert_exports(model, torch.randn(2, 2, *shape), provider)


@pytest.mark.parametrize("padding", ["same", "center"])
def test_vocos(padding, provider):
    from vocos import Vocos
    from vocos.feature_extractors import MelSpectrogramFeatures
    from vocos.heads import ISTFTHead
    from vocos.models import VocosBackbone

    model = Vocos(
        MelSpectrogramFeatures(n_fft=256, hop_length=64, n_mels=16, padding=padding),
        VocosBackbone(input_channels=16, dim=16, intermediate_dim=32, num_layers=2),
        ISTFTHead(dim=16, n_fft=256, hop_length=64, padding=padding),
    )
    assert_exports(model, torch.randn(2, 2048), provider)


def test_htdemucs(monkeypatch, provider):
    htdemucs = importlib.import_module("demucs.htdemucs")
    # The model's own helper asserts on the padded values, which no export can trace.
    for module in (htdemucs, importlib.import_module("demucs.hdemucs")):
        monkeypatch.setattr(module, "pad1d", lambda x, paddings, mode="constant", value=0.0: F.pad(x, paddings, mode))
    model = htdemucs.HTDemucs(
        ["drums", "rest"], channels=8, depth=2, nfft=512, t_layers=2, t_heads=2, samplerate=4096, segment=1
    )
    assert_exports(model, torch.randn(1, 2, 4096), provider)


@pytest.mark.parametrize("rank", [1, 2])
def test_fft_convolution(rank, provider):
    import fft_conv_pytorch

    model = getattr(fft_conv_pytorch, f"FFTConv{rank}d")(4, 6, 5, padding=2, groups=2)
    assert_exports(model, torch.randn(2, 4, *[21] * rank), provider)


def test_inverse_spectrogram(provider):
    from torchaudio.transforms import InverseSpectrogram

    z, longer = (torch.randn(2, 201, frames, dtype=torch.complex64) for frames in (12, 31))
    assert_exports(InverseSpectrogram(n_fft=400), z, provider, {2: ANY}, [longer])


@pytest.mark.parametrize(("steps", "n_fft"), [(4, 512), (-3, 400)])
def test_pitch_shift(steps, n_fft, provider):
    from torchaudio.functional import pitch_shift

    model = Through(None, lambda _, x: pitch_shift(x, 800, steps, n_fft=n_fft))
    assert_exports(model, torch.randn(2, 4000), provider)


_SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
_LANGUAGE_MODELS = {
    "Llama4Text": {"head_dim": 16, "intermediate_size_mlp": 48, "num_local_experts": 2},
    "DeepseekV2": {
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    },
}


@pytest.mark.parametrize("name", _LANGUAGE_MODELS)
def test_complex_rotary_embedding(name, provider):
    import transformers

    config = getattr(transformers, f"{name}Config")(**_SMALL, **_LANGUAGE_MODELS[name])
    model = Through(getattr(transformers, f"{name}Model")(config), lambda m, ids: m(ids, use_cache=False)[0])
    assert_exports(model, torch.randint(64, (2, 7)), provider, {1: ANY}, [torch.randint(64, (2, 12))])
