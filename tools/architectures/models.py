"""Each architecture as a small model, with inputs of three sizes. The first is the example."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 48}
_TEXT = _SMALL | {"vocab_size": 128, "num_key_value_heads": 2, "pad_token_id": 0}
_LENGTHS = (2, 10), (3, 19), (1, 7)


@dataclass
class Built:
    model: nn.Module
    call: Callable[..., Any]
    """Takes the model and one set of inputs."""
    inputs: list[tuple[Tensor, ...]]


def _transformer(kind: str, name: str, settings: dict[str, Any]) -> nn.Module:
    import transformers

    return getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **settings)).eval()


def _tokens(batch: int, length: int) -> Tensor:
    return torch.randint(5, 100, (batch, length))


def _text(name: str, **settings: Any) -> Built:
    model = _transformer("AutoModel", name, _TEXT | {"use_cache": False} | settings)
    inputs = [(_tokens(n, m), (torch.arange(m) < m - torch.arange(n)[:, None]).long()) for n, m in _LENGTHS]
    return Built(model, lambda model, tokens, mask: model(tokens, attention_mask=mask)[0], inputs)


def _text_to_text(name: str, **settings: Any) -> Built:
    model = _transformer("AutoModel", name, _TEXT | {"use_cache": False} | settings)
    inputs = [(_tokens(n, m), _tokens(n, m - 4)) for n, m in _LENGTHS]
    return Built(model, lambda model, source, target: model(source, decoder_input_ids=target)[0], inputs)


def _step(name: str, **settings: Any) -> Built:
    """New tokens over a cache. The last call starts from an empty one."""
    from transformers import DynamicCache

    def call(model: nn.Module, tokens: Tensor, *past: Tensor) -> Any:
        cache = DynamicCache()
        if past:
            cache.update(*past, 0)
        logits = model(tokens, past_key_values=cache, use_cache=True).logits
        return logits, cache.layers[0].keys, cache.layers[0].values

    model, inputs = _transformer("AutoModelForCausalLM", name, _TEXT | settings), []
    for (batch, length), new, kept in zip(_LENGTHS, (3, 1, 4), (None, None, 0), strict=True):
        past = call(model, _tokens(batch, length))[1:]
        inputs.append((_tokens(batch, new), *(x[:, :, :kept].contiguous() for x in past)))
    return Built(model, call, inputs)


def _images(*sizes: tuple[int, ...]) -> list[tuple[Tensor, ...]]:
    return [(torch.rand(size),) for size in sizes or ((2, 3, 64, 96), (3, 3, 96, 128), (1, 3, 100, 75))]


def _vision(name: str, **settings: Any) -> Built:
    return Built(_transformer("AutoModel", name, settings), lambda model, x: model(x)[0], _images())


def _speech(name: str) -> Built:
    model = _transformer("AutoModel", name, _SMALL | {"conv_dim": [16] * 7})
    return Built(model, lambda model, x: model(x)[0], [(torch.randn(n, 400 * m),) for n, m in _LENGTHS])


def _detector(name: str, **settings: Any) -> Built:
    from torchvision import models

    model = models.get_model(name, weights_backbone=None, num_classes=3, min_size=96, max_size=128, **settings)
    inputs = _images((3, 96, 128), (3, 120, 100), (3, 64, 75))
    # Fresh batch norms would let every score saturate.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    model.backbone.train()(torch.randn(4, 3, 96, 128))
    return Built(model.eval(), lambda model, x: tree_leaves(model([x])), inputs)


def _own_layers() -> Built:
    def call(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return model(x, y, tgt_mask=nn.Transformer.generate_square_subsequent_mask(y.shape[1]))

    inputs = [(torch.randn(n, m, 16), torch.randn(n, m - 4, 16)) for n, m in _LENGTHS]
    return Built(nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval(), call, inputs)


def _unet() -> Built:
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    model = UNet2DModel(block_out_channels=[8, 16], layers_per_block=1, norm_num_groups=4, **blocks).eval()
    inputs = [(x, torch.rand(len(x)) * 50) for (x,) in _images((2, 3, 8, 12), (3, 3, 16, 10), (1, 3, 6, 6))]
    return Built(model, lambda model, x, time: model(x, time).sample, inputs)


def _graphs(name: str, **settings: Any) -> Built:
    import torch_geometric.nn

    model = getattr(torch_geometric.nn, name)(4, 8, 2, **settings).eval()
    inputs = [(torch.randn(n, 4), torch.randint(n, (2, m))) for n, m in ((6, 14), (11, 40), (3, 1))]
    return Built(model, lambda model, x, edges: model(x, edges), inputs)


_make = functools.partial
_SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
ARCHITECTURES: dict[str, Callable[[], Built]] = {
    "`nn.Transformer`, causal": _own_layers,
    "BERT": _make(_text, "bert"),
    "DeBERTa v2": _make(_text, "deberta-v2", relative_attention=True),
    "CANINE": _make(_text, "canine", num_hash_buckets=128),
    "Llama": _make(_text, "llama"),
    "Mixtral": _make(_text, "mixtral", num_local_experts=4),
    "Mamba": _make(_text, "mamba"),
    "T5": _make(_text_to_text, "t5", d_kv=16, d_ff=48, num_decoder_layers=1),
    "BART": _make(_text_to_text, "bart", **_SEQ2SEQ),
    "GPT-2, one step": _make(_step, "gpt2"),
    "Llama, one step": _make(_step, "llama"),
    "MPT, one step": _make(_step, "mpt"),
    "wav2vec 2.0": _make(_speech, "wav2vec2"),
    "ConvNeXt": _make(_vision, "convnext", hidden_sizes=[8] * 4, depths=[1] * 4),
    "Diffusion UNet": _unet,
    "GCN": _make(_graphs, "GCN"),
    "GAT": _make(_graphs, "GAT", heads=2),
    "Faster R-CNN": _make(
        _detector, "fasterrcnn_mobilenet_v3_large_320_fpn", rpn_post_nms_top_n_test=20, box_detections_per_img=5
    ),
}
