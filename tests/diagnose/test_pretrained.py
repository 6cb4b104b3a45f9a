"""verify on published models. These download their weights."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import faithful_ops
from tests.diagnose.models import line_of

pytestmark = pytest.mark.models

AUTO = torch.export.Dim.AUTO


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet():
    """ResNet-18 with timm's weights. timm itself needs torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "act": nn.ReLU()}
    layers["pool"] = nn.MaxPool2d(3, 2, 1)
    for i, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{i}"] = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
    layers |= {"mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential(OrderedDict(layers)).eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    shapes, more = ({0: AUTO},), [torch.randn(1, 3, 224, 224)]
    return {"model": model, "args": (torch.randn(2, 3, 224, 224),), "dynamic_shapes": shapes, "more_inputs": more}


def _text_model(kind, name, **config):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def batch(*texts):
        return dict(tokenizer(list(texts), padding=True, return_tensors="pt"))

    example = batch("The file computes what the model computed.", "Does it?")
    return {
        "model": getattr(transformers, kind).from_pretrained(name, **config).eval(),
        "kwargs": example,
        "dynamic_shapes": {key: {0: AUTO, 1: AUTO} for key in example},
        "more_inputs": [batch("One", "A second, rather longer sentence, which the others are padded to.", "Three")],
    }


def minilm():
    return _text_model("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", use_cache=False)


def distilgpt2():
    return _text_model("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False)


@pytest.mark.parametrize("only", [None, []], ids=["faithful", "stock"])
@pytest.mark.parametrize("build", [resnet, minilm, distilgpt2])
def test_no_false_alarm(build, only):
    report = faithful_ops.verify(**build(), only=only)
    report.raise_on_failure()
    assert {"example", "more_inputs[0]"} < {run.input for run in report.runs}


class Transcriber(nn.Module):
    """whisper-tiny, from samples to logits."""

    def __init__(self):
        import transformers

        super().__init__()
        name = "openai/whisper-tiny"
        self.whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name)
        self.filters = torch.tensor(transformers.WhisperFeatureExtractor.from_pretrained(name).mel_filters).float().T
        self.window = torch.hann_window(400)
        self.eval()

    def forward(self, samples, tokens):
        spectrum = torch.stft(samples, 400, 160, window=self.window, return_complex=True)  # whisper's stft
        mel = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        mel = (torch.maximum(mel, mel.max() - 8) + 4) / 4
        return self.whisper(input_features=mel, decoder_input_ids=tokens, use_cache=False).logits


def whisper():
    time = torch.arange(480_000) / 16_000
    chirp = torch.sin(600 * time * (1 + time / 30)) * torch.sin(time) + 1e-3 * torch.randn(480_000)
    return {"model": Transcriber(), "args": (chirp[None], torch.tensor([[50258, 50259, 50359, 50363]]))}


def test_the_fault_in_whisper_is_located():
    report = faithful_ops.verify(**whisper(), only=[])
    assert not report.ok
    assert report.fault.place.source.endswith(line_of("whisper's stft"))


def test_whisper_passes_with_the_overrides():
    faithful_ops.verify(**whisper()).raise_on_failure()
