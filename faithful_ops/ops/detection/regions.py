"""Resizing between a detection's map and its box. torchvision does some of that in a loop over the detections."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.control_flow import iterate, refuse_where_loops_go_wrong
from faithful_ops.onnx.graph import FLOAT, INT64, const, op, typed
from faithful_ops.onnx.sizes import reshape, scalar, size
from faithful_ops.ops.entries import missing_kernel
from faithful_ops.registry import own_op


def align_scaled_regions(x: Tensor, regions: Tensor, scale: float, *options: Any) -> Tensor:
    """`roi_align` in float64. As an attribute of RoiAlign, the scale would be a float32."""
    return torch.ops.torchvision.roi_align(x, torch.cat([regions[:, :1], regions[:, 1:] * scale], 1), 1.0, *options)


def _pasting(first: Tensor, last: Tensor, before: int, length: Any) -> Tensor:
    """[box, place, item]: the weights by which `before` items are stretched from the place `first` to `last`."""
    places = torch.arange(length, device=first.device) - first.unsqueeze(1)
    counts = (last - first + 1).unsqueeze(1)
    sources = (before / counts.clamp(min=1).float() * (places + 0.5) - 0.5).clamp(0, before - 1)
    weights = (1 - (sources.unsqueeze(2) - torch.arange(before, device=first.device)).abs()).clamp(min=0)
    return weights * ((places >= 0) & (places < counts)).unsqueeze(2)


def paste_masks(masks: Tensor, boxes: Tensor, img_shape: Sequence[Any], padding: int = 1) -> Tensor:
    """Each mask gets a border of zeros, and its box grows to match. Bilinear resizing is then two matrix products."""
    padded = F.pad(masks, [padding] * 4)[:, 0]
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5
    halves = halves * (padded.shape[-1] / masks.shape[-1])
    first, last = (centres - halves).long(), (centres + halves).long()
    rows, columns = (
        _pasting(first[:, 1 - axis], last[:, 1 - axis], padded.shape[1 + axis], img_shape[axis]) for axis in (0, 1)
    )
    return (rows @ padded.float() @ columns.transpose(1, 2)).to(masks.dtype).unsqueeze(1)


def keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """Where each map peaks once it has its box's size, as (x, y, 1) in the image, and the peak's score."""
    extents = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
    sizes = extents.ceil().long()
    scores, places = torch.ops.faithful_ops.resized_peaks(maps.float(), sizes.flip(1))
    cells = torch.stack([places % sizes[:, :1], places // sizes[:, :1]], 2)
    points = (cells.float() + 0.5) * (extents / sizes).unsqueeze(1) + rois[:, None, :2]
    return F.pad(points.float(), (0, 1), value=1), scores


def _peaks_in_eager(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    scores, places = _traced_peaks(maps, sizes)
    for i, own in enumerate(sizes.tolist()):
        scores[i], places[i] = F.interpolate(maps[i : i + 1], own, mode="bicubic")[0].flatten(1).max(1)
    return scores, places


@own_op("resized_peaks(Tensor maps, Tensor sizes) -> (Tensor, Tensor)", eager=_peaks_in_eager)
def _traced_peaks(maps: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    return maps.new_empty(maps.shape[:2]), sizes.new_empty(maps.shape[:2])


@missing_kernel(
    "faithful_ops::resized_peaks", fixes="a detector loops over its detections", bound="that of a bicubic resize"
)
def resized_peaks(maps: ir.Value, sizes: ir.Value) -> tuple[ir.Value, ir.Value]:
    """resized_peaks(Tensor maps, Tensor sizes) -> (Tensor, Tensor)"""
    refuse_where_loops_go_wrong()
    points = op.Shape(maps, start=1, end=2)

    def peak(turn: ir.Value, unused: ir.Value) -> tuple[ir.Value | None, ...]:
        own = op.Unsqueeze(op.Gather(maps, turn), [0])
        shape = op.Concat(const([1]), points, op.Gather(sizes, turn), axis=0)
        flat = op.Flatten(op.Resize(own, None, None, shape, mode="cubic"), axis=2)
        return (
            None,
            unused,
            typed(op.ReduceMax(flat, [1], keepdims=0), FLOAT),
            typed(op.ArgMax(flat, axis=1, keepdims=0), INT64),
        )

    # torch's tracer writes no Loop without a state. With no pass, a Loop does not know its results' shape.
    _, scores, places = iterate("peaks", scalar(size(maps, 0)), peak, (points, INT64))
    return reshape(scores, op.Shape(maps, end=2)), reshape(places, op.Shape(maps, end=2))
