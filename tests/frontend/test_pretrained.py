"""Published weights, run as their users run them. These download the models."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from faithful_ops.diagnose.runtime import Runner
from tests.frontend.runs import AUTO
from tests.harness import assert_matches, export

pytestmark = pytest.mark.models

STEPS = 10


class Step(torch.nn.Module):
    """New tokens over a cache of keys and values, which is None for the first step. `source` is an encoder's result."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, source, past):
        from transformers import DynamicCache, EncoderDecoderCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        if source:
            both = EncoderDecoderCache(cache, DynamicCache())
            result = self.model(decoder_input_ids=tokens, encoder_outputs=source, past_key_values=both, use_cache=True)
        else:
            result = self.model(tokens, past_key_values=cache, use_cache=True)
        return result.logits[:, -1], [(layer.keys, layer.values) for layer in cache.layers]


class Encoding(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, x):
        return self.encoder(x).last_hidden_state


def generated_by_files(model, start, given=None, free=None):
    """One file takes the first tokens over an empty cache, and then each new one. The example has other sizes."""
    step, source = Step(model), ()
    if given is not None:
        source = tuple(Runner(export(Encoding(model), (given,), (free,)))([given]))
    with torch.no_grad():
        twice = tuple(x.repeat(2, 1, 1) for x in source)
        past = step(torch.full((2, 5), 11), twice, [])[1]
    sizes = {0: AUTO, 1: AUTO}, ({0: AUTO, **({1: AUTO} if free else {})},) * len(source)
    model = export(step, (torch.full((2, 3), 12), twice, past), (*sizes, [({0: AUTO, 2: AUTO},) * 2] * len(past)))
    run, tokens, new = Runner(model), start, start
    past = [x[:1, :, :0] for x in tree_leaves(past)]
    for _ in range(STEPS):
        logits, *past = run([new, *source, *past])
        tokens = torch.cat([tokens, new := logits.argmax(-1, keepdim=True)], 1)
    return tokens


def generated(model, **inputs):
    """Plain greedy search, without the penalties and bans that a model's own settings add."""
    import transformers

    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=STEPS, do_sample=False, pad_token_id=0, decoder_start_token_id=0
    )
    return transformers.GenerationMixin.generate(model, **inputs)


def text_model(kind, name, text):
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return getattr(transformers, kind).from_pretrained(name).eval(), tokens


def test_distilgpt2_generates_the_same_tokens():
    model, prompt = text_model("AutoModelForCausalLM", "distilbert/distilgpt2", "The river runs past the old mill and")
    assert generated_by_files(model, prompt).tolist() == generated(model, input_ids=prompt).tolist()


def test_t5_generates_the_same_tokens():
    text = "translate English to German: The river runs past the old mill and into the sea."
    model, prompt = text_model("AutoModelForSeq2SeqLM", "google-t5/t5-small", text)
    tokens = generated_by_files(model, torch.tensor([[0]]), prompt, {1: AUTO})
    assert tokens.tolist() == generated(model, input_ids=prompt).tolist()


def test_whisper_generates_the_same_tokens():
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    times = torch.arange(32_000) / 16_000
    sound = (2 * torch.pi * 220 * times * (1 + times)).sin() / 4
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    start = torch.tensor([[model.config.decoder_start_token_id]])
    want = generated(model, input_features=features, decoder_input_ids=start)
    assert generated_by_files(model, start, features).tolist() == want.tolist()


def test_detr_gives_its_boxes_at_two_sizes():
    import transformers

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()

        def forward(self, image):
            result = self.model(image)
            return result.logits, result.pred_boxes

    model, images = Detector(), [torch.randn(1, 3, 224, 256), torch.randn(1, 3, 301, 199)]
    run = Runner(export(model, images[:1], ({2: AUTO, 3: AUTO},)))
    for image in images:
        with torch.no_grad():
            assert_matches(run([image]), model(image), 1e-4)  # a thousand float32 roundings over 62 layers
