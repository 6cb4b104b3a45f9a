"""`nms` and `batched_nms`. Past a thousand boxes, torchvision loops in Python over the classes in the data."""

import math

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from faithful_ops.onnx.graph import FLOAT, INT64, const, dtype_of, op, opmath, typed
from faithful_ops.onnx.sizes import arange
from faithful_ops.ops.entries import missing_kernel
from faithful_ops.ops.sorting.kernels import stable_order
from faithful_ops.ops.sorting.unique import aten__unique2
from faithful_ops.registry import own_op, traced_as

_MOST_SHIFTED = 4000, 100_000
"""Up to this many coordinates, on the CPU and elsewhere, torchvision moves each class's boxes apart instead."""


def suppress_by_class(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    count = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64, device=boxes.device)
    are_few = 4 * count <= _MOST_SHIFTED[boxes.device.type != "cpu"]
    largest = F.pad(boxes.flatten(), (0, 1), value=-torch.inf).max()
    shifted = boxes + torch.where(are_few, idxs.to(boxes.dtype) * (largest + 1), 0).unsqueeze(1)
    return torch.ops.faithful_ops.nms_by_class(shifted, scores, idxs.long() * ~are_few, iou_threshold)


@traced_as("torchvision.nms", family="missing")
def suppress(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision traces it as keeping two boxes or more. Its translation turns a box with swapped corners around."""
    return torch.ops.faithful_ops.nms_by_class(boxes, scores, None, iou_threshold)


def _in_eager(boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    if classes is None:
        return torch.ops.torchvision.nms(boxes, scores, threshold)
    groups = [(classes == label).nonzero()[:, 0] for label in classes.unique()]
    kept = [own[torch.ops.torchvision.nms(boxes[own], scores[own], threshold)] for own in groups]
    places = torch.cat([classes.new_empty(0), *kept]).sort().values
    return places[scores[places].argsort(descending=True, stable=True)]


@own_op("nms_by_class(Tensor boxes, Tensor scores, Tensor? classes, float threshold) -> Tensor", eager=_in_eager)
def _traced(boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@missing_kernel("faithful_ops::nms_by_class", fixes="`batched_nms` loops over the classes in the data", bound="exact")
def nms_by_class(boxes: ir.Value, scores: ir.Value, classes: ir.Value | None, threshold: float) -> ir.Value:
    """nms_by_class(Tensor boxes, Tensor scores, Tensor? classes, float threshold) -> Tensor"""
    # Each box scores by its rank in its own class's row, and 0 in the others. So ties go as in eager's stable sort.
    # TopK takes no empty input, so one more box comes last, and is left out at the end.
    count = op.Shape(scores)
    with_last = op.Add(count, const(1))
    wide = op.Concat(op.Cast(scores, to=opmath(dtype_of(scores))), const([-math.inf], opmath(dtype_of(scores))), axis=0)
    order = stable_order(wide, opmath(dtype_of(scores)), 0, with_last, descending=True)
    corners = op.Gather(op.Concat(op.Cast(boxes, to=FLOAT), const([[0, 0, 0, 0]], FLOAT), axis=0), order)
    # In eager a box with no area, or with swapped corners, overlaps nothing. Runtimes differ, so it takes no part.
    wider, taller = (op.Greater(*(op.Gather(corners, const(k + n), axis=1) for n in (2, 0))) for k in (0, 1))
    takes_part = op.Cast(op.Or(op.And(wider, taller), op.Equal(order, count)), to=FLOAT)
    table = op.Unsqueeze(op.Mul(op.Cast(op.Sub(with_last, arange(with_last)), to=FLOAT), takes_part), [0, 1])
    if classes is not None:
        labels = op.Gather(op.Concat(classes, const([0]), axis=0), order)
        rows = op.Unsqueeze(aten__unique2(typed(labels, INT64))[0], [1])
        table = op.Mul(op.Cast(op.Equal(rows, labels), to=FLOAT), table)
    limits = with_last, const([threshold], FLOAT), const([0.5], FLOAT)
    found = op.Gather(op.NonMaxSuppression(op.Unsqueeze(corners, [0]), table, *limits), const(2), axis=1)
    is_kept = op.ScatterElements(op.Sub(const(1, FLOAT), takes_part), found, op.Gather(takes_part, found))
    return op.Gather(order, op.Slice(op.Reshape(op.NonZero(is_kept), [-1]), [0], [-1]))
