"""Quantised tables and layers. A row that rounds has inputs on which no value lies near a tie, or only exact ties."""

import torch
import torch.ao.quantization.fx._decomposed  # It defines the quantized_decomposed ops.
from torch import nn, randn, tensor

from tests.harness import Case, exact

decomposed = torch.ops.quantized_decomposed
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


CASES = [
    exact("quantized/fake", "rounded_to_grid", fake_quantized, TIES),
    exact("quantized/per-tensor", "quantized_decomposed_dequantize_per_tensor", per_tensor, TIES),
    exact("quantized/per-channel", "quantized_decomposed_quantize_per_channel", per_channel, TIES),
    Case("quantized/per-token", "quantized_formula", per_token, (randn(4, 6),), 1e-7),
    Case("quantized/weights-only", "quantized_decomposed_dequantize_per_channel", of_weights, (randn(3, 8),), 1e-6),
    exact("quantized/groups", "widened_integers", lambda x: per_channel(x)[2], TIES),
]
