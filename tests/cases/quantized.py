"""Quantised tables and layers. A row that rounds has inputs on which no value lies near a tie, or only exact ties."""

import warnings

import torch
import torch.ao.quantization as quantization
import torch.ao.quantization.fx._decomposed  # It defines the quantized_decomposed ops.
from torch import nn, randn, tensor

from tests.harness import ANY, Case, exact

packed, decomposed = torch.ops.quantized, torch.ops.quantized_decomposed
BYTES, NIBBLES = quantization.float_qparams_weight_only_qconfig, quantization.float_qparams_weight_only_qconfig_4bit


def dynamic(layer, qconfig=None, dtype=torch.qint8):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.ao is deprecated.
        spec = qconfig and {type(layer): qconfig}
        return quantization.quantize_dynamic(nn.Sequential(layer).eval(), spec, dtype)[0]


def requests(lengths, rows=50):
    ends = tensor([0, *lengths]).cumsum(0)
    return torch.randint(rows, (sum(lengths),)), ends[:-1], randn(sum(lengths))


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(dynamic(nn.EmbeddingBag(rows, 8, mode="sum"), NIBBLES) for rows in (50, 60))
        self.register_buffer("pruned", packed.embedding_bag_4bit_prepack(randn(20, 8)))
        self.register_buffer("mapping", torch.randint(-1, 20, (50,), dtype=torch.int32))

    def forward(self, i, o, w):
        pruned = packed.embedding_bag_4bit_rowwise_offsets(self.pruned, i, o, False, 0, True, None, self.mapping)
        return self.bags[0](i, o), self.bags[1](i, o, w), pruned


def of_given_table(table, i, o):
    return packed.embedding_bag_byte_rowwise_offsets(table, i, o, include_last_offset=True)


TIES = torch.arange(-300, 300).view(-1, 6) / 8
SCALES, ZERO_POINTS = tensor([0.25, 0.5, 1, 0.25, 2, 0.5]), tensor([0, 3, -1, 7, 2, -8], dtype=torch.int32)
WEIGHTS = torch.randint(-127, 128, (6, 8), dtype=torch.int8)


def fake_quantized(x):
    """A program that was traced without us has ATen's own ops."""
    return [
        result
        for ops, limits in ((torch, (0, 127)), (torch.ops.aten, (-1000, 1000)))
        for result in (
            ops.fake_quantize_per_tensor_affine(x, 0.25, 3, *limits),
            ops.fake_quantize_per_channel_affine(x, SCALES, ZERO_POINTS, 1, -8, limits[1]),
        )
    ]


def per_tensor(x):
    grid = 0.25, 3, -100, 63, torch.int8
    chosen = [decomposed.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8)[1]]
    chosen += [decomposed.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8)[1]]
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid), *chosen


def per_channel(x):
    grid = SCALES, ZERO_POINTS, 1, -100, 100, torch.int8
    rounded = decomposed.dequantize_per_channel(decomposed.quantize_per_channel(x, *grid), *grid)
    groups = SCALES.repeat(2).view(6, 2), torch.ones(6, 2), -8, 7, torch.int8, 4
    grouped = decomposed.quantize_per_channel_group(x[:8].T, *groups)
    weights = decomposed.dequantize_per_channel_group(WEIGHTS, *groups, torch.float32)
    return rounded, decomposed.convert_element_type.no_fuse(grouped, torch.float32), weights + x[0, 0]


def per_token(x):
    symmetric = decomposed.choose_qparams_per_token(x, torch.int8)[0].float()
    grid = *decomposed.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8
    rounded = decomposed.dequantize_per_token(decomposed.quantize_per_token(x, *grid), *grid, torch.float32)
    return rounded, symmetric, *grid[:2]


def of_weights(x):
    return nn.functional.linear(x, decomposed.dequantize_per_channel(WEIGHTS, SCALES, None, 0, -127, 127, torch.int8))


class Static(nn.Module):
    """All scales are powers of 2 and the biases lie on the grid, so every runtime computes the same sums."""

    def __init__(self):
        super().__init__()
        layers = torch.ao.nn.quantized
        self.quantize, self.functional = layers.Quantize(1 / 16, 61, torch.quint8), layers.QFunctional()
        self.convolution, self.linear = (
            torch.ao.nn.intrinsic.quantized.ConvReLU2d(2, 3, 3, padding=1),
            layers.Linear(20, 4),
        )
        for layer, shape, scale in ((self.convolution, (3, 2, 3, 3), 0.1237), (self.linear, (4, 20), 0.2113)):
            weight = torch.quantize_per_tensor(randn(shape) / 4, 1 / 64, 0, torch.qint8)
            layer.set_weight_bias(weight, randn(shape[0]).round())
            layer.scale, layer.zero_point = scale, 60
        self.functional.scale, self.functional.zero_point = 1 / 8, 50

    def forward(self, x):
        x = self.quantize(x)
        joined = self.functional.cat([self.convolution(x), x.relu()], 1)
        return self.linear(nn.functional.max_pool2d(joined, 2).flatten(1)).dequantize()


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    STATIC = Static().eval()

CASES = [
    Case(
        "quantized/tables",
        "packed_bags",
        Tables(),
        requests([3, 0, 5, 1]),
        1e-6,
        dynamic=({0: ANY},) * 3,
        more=[requests([20]), requests([2, 0, 300] + [4] * 70)],
    ),
    Case(
        "quantized/given-table",
        "packed_bags",
        of_given_table,
        (packed.embedding_bag_byte_prepack(randn(50, 6)), torch.randint(50, (9,)), tensor([0, 4, 4, 9])),
        1e-6,
    ),
    Case("quantized/look-up", "packed_rows", dynamic(nn.Embedding(50, 8), BYTES), (torch.randint(50, (3, 4)),), 1e-6),
    exact("quantized/fake", "rounded_to_grid", fake_quantized, TIES),
    exact("quantized/per-tensor", "quantized_decomposed_dequantize_per_tensor", per_tensor, TIES),
    exact("quantized/per-channel", "quantized_decomposed_quantize_per_channel", per_channel, TIES),
    Case("quantized/per-token", "quantized_formula", per_token, (randn(4, 6),), 1e-7),
    Case("quantized/weights-only", "quantized_decomposed_dequantize_per_channel", of_weights, (randn(3, 8),), 1e-6),
    exact("quantized/static", "widened_integers", STATIC, randn(2, 2, 4, 4)),
    Case("quantized/dynamic-linear", "dynamic_linear", dynamic(nn.Linear(6, 8)), (randn(5, 6),), 1e-6),
    Case("quantized/dynamic-lstm", "dynamic_sweep", dynamic(nn.LSTM(4, 6)), (randn(3, 2, 4),), 1e-6),
]
