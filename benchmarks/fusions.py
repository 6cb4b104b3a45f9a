"""Count the fusions that three optimisers find in the stock file and in ours. It needs transformers and diffusers."""

import argparse
import collections
import itertools
import logging
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnxruntime.transformers.optimizer import optimize_by_fusion
from onnxscript.rewriter.ort_fusions import optimize_for_ort

from tests import harness
from tools.quick_exports import make_exports_quick

WIDTH, HEADS = 64, 4
_SMALL = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": HEADS}
_FUSED = ("Attention", "Bias", "Fused", "Gelu", "Gemm", "Norm", "Rotary")
_FREE = torch.export.Dim.AUTO
Made = tuple[torch.nn.Module, dict[str, torch.Tensor], tuple[Any, ...]]


class _ByKeyword(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, args, strict=True)))[0]


def _transformer(kind: str, **sizes: int) -> Any:
    import transformers

    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1)
    config = transformers.AutoConfig.for_model(kind, vocab_size=512, use_cache=False, **tokens, **sizes)
    return transformers.AutoModel.from_config(config)


def _text_model(kind: str) -> Made:
    inputs = {"input_ids": torch.randint(99, (2, 12)), "attention_mask": torch.ones(2, 12, dtype=torch.int64)}
    return _transformer(kind, **_SMALL), inputs, ({0: _FREE, 1: _FREE},) * 2


def _whisper() -> Made:
    each = {"layers": 2, "attention_heads": HEADS, "ffn_dim": 96}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()}
    model = _transformer("whisper", d_model=WIDTH, max_source_positions=20, **sizes)
    inputs = {"input_features": torch.randn(2, 80, 40), "decoder_input_ids": torch.randint(99, (2, 7))}
    return model, inputs, ({0: _FREE}, {0: _FREE, 1: _FREE})


def _unet() -> Made:
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(WIDTH, WIDTH),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=HEADS,
    )
    shapes = {"sample": (2, 4, 16, 16), "timestep": (2,), "encoder_hidden_states": (2, 7, WIDTH)}
    return model, {name: torch.randn(shape) for name, shape in shapes.items()}, ({0: _FREE},) * 3


# With each, the name under which onnxruntime.transformers knows its patterns.
MODELS: dict[str, tuple[Callable[[], Made], str]] = {
    "bert": (lambda: _text_model("bert"), "bert"),
    "llama": (lambda: _text_model("llama"), "gpt2"),
    "whisper": (_whisper, "bart"),
    "unet": (_unet, "unet"),
}


def _by_session(file: onnx.ModelProto, _: str) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath, options.log_severity_level = f"{folder}/model.onnx", 4
        onnxruntime.InferenceSession(file.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


TOOLS: dict[str, Callable[[onnx.ModelProto, str], onnx.ModelProto]] = {
    "optimize_for_ort": lambda file, _: ir.to_proto(optimize_for_ort(ir.from_proto(file))[0]),
    "onnxruntime.transformers": lambda file, kind: optimize_by_fusion(file, kind, HEADS, WIDTH).model,
    "session": _by_session,
}


def exported(name: str, dtype: torch.dtype, opset: int) -> list[onnx.ModelProto]:
    """The stock file and ours, which is for CUDA if it is in float16."""
    torch.manual_seed(0)
    model, inputs, free = MODELS[name][0]()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)  # or the weights of norms would be folded away
    net = _ByKeyword(model, list(inputs)).eval().to(dtype)
    args = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs.values())
    target = "cuda" if dtype == torch.float16 else "cpu"
    return [harness.export(net, args, free, stock, opset=opset, target=target) for stock in (True, False)]


def ops_after(tool: str, file: onnx.ModelProto, name: str) -> collections.Counter[str]:
    result = TOOLS[tool](onnx.load_from_string(file.SerializeToString()), MODELS[name][1])
    return collections.Counter(node.op_type for node in harness.nodes(result.graph) if node.op_type != "Constant")


def fused(ops: collections.Counter[str]) -> dict[str, int]:
    return {op: count for op, count in sorted(ops.items()) if any(word in op for word in _FUSED)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fusions", description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="the default is all")
    names = parser.parse_args().model or MODELS
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    make_exports_quick()
    print(
        "| model | type | opset | tool | stock nodes | our nodes | only in stock | only in ours |\n" + "|---" * 8 + "|"
    )
    for name, dtype, opset in itertools.product(names, (torch.float32, torch.float16), (18, 23)):
        files = exported(name, dtype, opset)
        for tool in TOOLS:
            ours = ops_after(tool, files[1], name)
            try:
                stock = ops_after(tool, files[0], name)
            except Exception as error:
                print(f"| {name} | {dtype} | {opset} | {tool} | {type(error).__name__} | {ours.total()} |")
                continue
            cells = name, dtype, opset, tool, stock.total(), ours.total(), fused(stock - ours), fused(ours - stock)
            print(f"| {' | '.join(str(cell or '') for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
