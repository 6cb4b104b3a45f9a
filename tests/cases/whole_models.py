"""The kernels behind filters, detectors, sparse matrices and sizes used as numbers."""

import itertools

import torch
import torch.nn.functional as F
from torch import randn, tensor

from faithful_ops.ops.detection.regions import keypoints
from faithful_ops.ops.detection.suppression import suppress_by_class
from faithful_ops.ops.recurrent.filters import filtered
from tests.cases.sizes import resized


def row(name, kernel, fn, *calls, expect=None, tol=1e-6):
    case = resized(name, kernel, fn, *calls, tol=tol)
    case.name, case.expect = f"models/{name}", expect or case.expect
    return case


def filtered_in_turn(x, feedback):
    y = F.pad(x.double(), (2, 0))
    for n in range(2, y.shape[2]):
        y[..., n] -= feedback[:, 0] * y[..., n - 1] + feedback[:, 1] * y[..., n - 2]
    return y[..., 2:]


def boxes(count):
    """Their corners are whole, so that no overlap is within a rounding of the threshold."""
    corners = torch.randint(12, (count, 2)).float()
    return torch.cat([corners, corners + torch.randint(4, 12, (count, 2))], 1)


def detections(count):
    """Every fourth box has its corners swapped."""
    corners = boxes(count)
    corners[::4] = corners[::4].roll(2, 1)
    return [corners, torch.randint(5, (count,)).float(), torch.randint(3, (count,))]


def suppressed_in_turn(corners, scores, classes):
    def overlap(a, b):
        shared = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(min=0).prod()
        return shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)

    kept = []
    for i in scores.argsort(descending=True, stable=True).tolist():
        if not any(classes[i] == classes[j] and overlap(corners[i], corners[j]) > 0.301 for j in kept):
            kept.append(i)
    return tensor(kept, dtype=torch.int64)


def keypoints_in_turn(maps, corners):
    points, scores = torch.ones(*maps.shape[:2], 3), torch.zeros(maps.shape[:2])
    for i, k in itertools.product(*map(range, maps.shape[:2])):
        width, height = (corners[i, 2:] - corners[i, :2]).long().tolist()
        own = F.interpolate(maps[i, k][None, None].double(), (height, width), mode="bicubic")
        y, x = divmod(own.argmax().item(), width)
        points[i, k, :2], scores[i, k] = corners[i, :2] + tensor([x, y]) + 0.5, own.max()
    return points, scores


def written_under_masks(x, rows, columns, places):
    a, b, c = (x.clone() for _ in range(3))
    a[:, columns] = 2.0
    b[..., columns] = -x[..., columns]
    c[rows, places[rows]] = x[rows, 0] + 1
    return a, b, c


def masks(rows, columns):
    return [(rows, columns), torch.arange(rows) % 3 != 1, torch.arange(columns) % 2 == 0, torch.arange(rows) % columns]


def built_sparse(places, values, x):
    matrix = torch.sparse_coo_tensor(places, values, (x.shape[0], x.shape[0]), check_invariants=False)
    return torch.sparse.mm(matrix, x), matrix.to_dense()


def edges(nodes, count):
    return [torch.randint(nodes, (2, count)), (count,), (nodes, 3)]


def recurrence(decay, x):
    state, last, states = torch.zeros_like(x[:, 0]), x[:, 0], []
    for t in range(x.shape[1]):
        state, last = decay[:, t] * state + last, x[:, t]
        states.append(state)
    return torch.stack(states, 1), last


FEEDBACK = tensor([[-1.6, 0.8], [0.3, -0.1]])
IMAGES = [(1, 2, 12, 12)], [(1, 2, 13, 17)], [(1, 2, 5, 4)]

CASES = [
    row(
        "filter",
        "carried_states",
        filtered,
        *([randn(2, 2, length).double(), FEEDBACK.double()] for length in (40, 700, 1)),
        expect=filtered_in_turn,
        tol=1e-13,
    ),
    row(
        "suppression",
        "nms_by_class",
        lambda *args: suppress_by_class(*args, 0.301),
        *map(detections, (12, 40, 1, 0)),
        expect=suppressed_in_turn,
        tol=0,
    ),
    row(
        "keypoints",
        "resized_peaks",
        keypoints,
        *([(n, 2, 6, 6), boxes(n)] for n in (2, 3, 1)),
        expect=keypoints_in_turn,
    ),
    row("loop", None, recurrence, *([size, size] for size in ((2, 5, 3), (3, 9, 3), (1, 1, 3)))),
    row("masks", "index_put_with_a_mask", written_under_masks, masks(4, 3), masks(7, 5), tol=0),
    row("sparse", "to_dense", built_sparse, edges(5, 9), edges(8, 30)),
    row("round", "python_round", lambda x: x[:, :, : round(x.shape[2] * 0.5)], *IMAGES, tol=0),
    row(
        "scale",
        "resize_by",
        lambda x: F.interpolate(x, scale_factor=16 / x.shape[2], mode="bilinear"),
        *IMAGES,
        tol=2e-6,
    ),
]
