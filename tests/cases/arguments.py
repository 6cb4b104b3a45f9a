import itertools
import math

import torch
import torch.ao.quantization.fx._decomposed  # It defines the quantized_decomposed ops.
import torch.nn.functional as F
from torch import randn, tensor

from tests.harness import ANY, Case, U, accurate, exact

aten = torch.ops.aten
INF, NAN = math.inf, math.nan
IMAGE, VOLUME = randn(1, 2, 14, 10), randn(1, 2, 5, 6, 7)
ANY_IMAGE = {"dynamic": ({2: ANY, 3: ANY},), "more": [(randn(1, 2, 26, 52),), (randn(1, 2, 3, 5),)]}
# A position up to 52 is rounded a few times, and neighbouring items differ by about their own size.
RESAMPLED = 52 * 4 * U[torch.float32]
# A few dozen roundings, in sums of up to that many terms.
FLOAT32, FLOAT64 = 32 * U[torch.float32], 32 * U[torch.float64]
CHANNELS = randn(4, 3, 5), randn(3), randn(3), randn(3), torch.rand(3)
INDEX, SCORES, LABELS = tensor([[0, 0, 2], [0, 3, 2]]), randn(4, 5, 3), torch.randint(5, (4, 3))
MASK = tensor([True, False, True])


def doubles(*tensors):
    return tuple(t.double() for t in tensors)


def resampled(name, kernel, fn, x=IMAGE, **rest):
    return Case(f"interpolate/{name}", kernel, fn, (x,), RESAMPLED, **rest)


def antialiased(mode):
    options = [
        {"size": (5, 7), "align_corners": True},
        {"size": (1, 31), "align_corners": True},
        {"scale_factor": (0.37, 1.7)},
    ]
    return lambda x: [F.interpolate(x, mode=mode, antialias=True, **option) for option in options]


def pools(x):
    options = itertools.product([(3, 2, 1), ((2, 5), (3, 4), (1, 0)), (3, None, 0)], (False, True))
    return [F.avg_pool2d(x, *window, ceil_mode, False, 3) for window, ceil_mode in options]


def scatters(*reductions):
    return lambda x, i, s: [x.scatter_reduce(0, i, s, r, include_self=own) for r in reductions for own in (True, False)]


def cross_entropies(x, y, w):
    return [
        F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=0.2, **ignore)
        for target, ignore in ((y, {"ignore_index": 2}), (x.softmax(0), {}))
        for weight, reduction in ((None, "mean"), (w, "mean"), (w, "none"), (None, "sum"))
    ] + [F.cross_entropy(x[0, :, 0], y[0, 0], w, label_smoothing=0.5), F.cross_entropy(x[..., 0], x[..., 1])]


def copies(x, row):
    y = x.clone()
    y[1:] = row
    return y, x.clone().copy_(row), x.clone().copy_(row[0].long()), torch.linalg.matrix_power(x.expand(2, 3, 3), 0)


def quantized(x):
    return torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.01, 3, -100, 63, torch.int8)


CASES = [
    accurate(
        "pool/divisor",
        "aten_avg_pool2d",
        lambda x: (*pools(x), F.avg_pool2d(x[0], [2], divisor_override=-1)),
        IMAGE,
        **ANY_IMAGE,
    ),
    accurate(
        "pool/divisor-3d", "aten_avg_pool3d", lambda x: F.avg_pool3d(x, (2, 3, 4), 2, (0, 1, 2), True, True, 5), VOLUME
    ),
    accurate(
        "pool/overhang",
        "aten_avg_pool1d",
        lambda x: [
            pool(y, *window, ceil_mode=True)
            for pool, y in ((F.avg_pool1d, x[0]), (F.avg_pool2d, x))
            for window in ((3, 2, 1), (3, 2, 0), (3, 3, 1), (2, 3, 0))
        ],
        IMAGE,
        **ANY_IMAGE,
    ),
    resampled("antialias-linear", "aten__upsample_bilinear2d_aa", antialiased("bilinear"), **ANY_IMAGE),
    resampled("antialias-cubic", "aten__upsample_bicubic2d_aa", antialiased("bicubic")),
    resampled(
        "scales-linear",
        None,
        lambda x: (
            F.interpolate(x[0], scale_factor=0.75, mode="linear"),
            aten.upsample_bilinear2d(x, [9, 9], False, 0.7, 0.95),
        ),
    ),
    resampled("scales-cubic", None, lambda x: aten.upsample_bicubic2d(x, [9, 19], False, 0.7, 1.95)),
    resampled(
        "factor-linear",
        "aten_upsample_linear_vec",
        lambda x: [F.interpolate(x, scale_factor=(1.05, 0.7), mode="bilinear", align_corners=a) for a in (False, True)],
        **ANY_IMAGE,
    ),
    resampled(
        "factor-3d",
        "aten_upsample_linear_vec",
        lambda x: F.interpolate(x, scale_factor=(1.1, 0.6, 2), mode="trilinear"),
        VOLUME,
    ),
    resampled(
        "factor-cubic", "aten_upsample_bicubic2d_vec", lambda x: F.interpolate(x, scale_factor=1.05, mode="bicubic")
    ),
    exact(
        "interpolate/nearest",
        "aten_upsample_nearest_vec",
        lambda x: (F.interpolate(x, (4, 16)), F.interpolate(x, scale_factor=0.7)),
        IMAGE,
        **ANY_IMAGE,
    ),
    exact(
        "interpolate/nearest-sizes",
        "aten_upsample_nearest",
        lambda x: aten.upsample_nearest2d(x, [46, 10]),
        IMAGE.half(),
    ),
    accurate(
        "batch_norm/training",
        "aten__native_batch_norm_legit_functional",
        lambda x, w, b, m, v: aten._native_batch_norm_legit_functional(x, w, b, m, v, True, 0.3, 1e-3),
        *CHANNELS,
        tol=FLOAT32,
    ),
    accurate(
        "batch_norm/functional",
        None,
        lambda x, w, b, m, v: F.batch_norm(x, m.clone(), v.clone(), w, None, True),
        *CHANNELS,
        tol=FLOAT32,
    ),
    accurate(
        "batch_norm/native",
        "aten__native_batch_norm_legit_functional",
        lambda x, w, b, m, v: aten._native_batch_norm_legit(x, w, b, m, v, False, 0.1, 0.1),
        *CHANNELS,
        tol=FLOAT32,
    ),
    accurate(
        "batch_norm/float64",
        "aten__native_batch_norm_legit_no_training",
        lambda x, w, b, m, v: F.batch_norm(x, m, v, w, b, eps=0.1),
        *doubles(*CHANNELS),
        tol=FLOAT64,
    ),
    accurate(
        "batch_norm/no-stats",
        "aten__native_batch_norm_no_stats",
        lambda x: F.batch_norm(x, None, None, training=True, eps=0.1),
        VOLUME.double(),
        tol=FLOAT64,
    ),
    accurate(
        "layer_norm/float64",
        "aten_layer_norm",
        lambda x, w: F.layer_norm(x, (7,), w, w, 0.1),
        *doubles(VOLUME, randn(7)),
        tol=FLOAT64,
    ),
    accurate(
        "layer_norm/native",
        "aten_native_layer_norm",
        lambda x: torch.native_layer_norm(x, (6, 7), None, None, 0.1),
        VOLUME.double(),
        tol=FLOAT64,
    ),
    accurate("scatter/mean", "aten_scatter_reduce", scatters("mean"), randn(4, 3), INDEX, randn(3, 4)),
    exact(
        "scatter/mean-integers",
        "aten_scatter_reduce",
        scatters("mean"),
        -torch.arange(12).view(4, 3),
        INDEX,
        tensor([[-1, 2, 5], [-2, 4, -8]]),
    ),
    exact(
        "scatter/extremes",
        "aten_scatter_reduce",
        scatters("amax", "amin"),
        WITH_NAN := tensor([[1, NAN, 2]] * 4),
        INDEX,
        tensor([[-INF, 1, NAN], [-INF, INF, 3]]),
    ),
    exact(
        "histc", "aten_histc", lambda x: (x.histc(10, 0, 1), x.histc(7), (x * 0).histc(3)), torch.arange(-3, 25) / 20
    ),
    accurate(
        "reduce/nothing",
        "aten_mean",
        lambda x: (x[:0].mean(), x[:0].mean(0), x[:0].mean(1), x[x > 9].mean(), x[x > 0].mean()),
        SCORES,
    ),
    Case(
        "reduce/dtype",
        "aten_softmax",
        lambda x: (
            x.softmax(1, torch.float64),
            x.mean(1, dtype=torch.float64),
            x.sum(1, dtype=torch.float64),
            x.long().mean(0, dtype=torch.float64),
            x.sum(dtype=torch.int64),
            x.cumsum(0, dtype=torch.int32),
            x.int().prod(1),
            (x > 0).cumsum(1),
            x.byte().sum(1),
        ),
        (SCORES.abs() * 3,),
        FLOAT64,
    ),
    Case(
        "reduce/log_softmax",
        "aten_log_softmax",
        lambda x, y: (x.log_softmax(1, torch.float64), y.log_softmax(1)),
        (SCORES, WITH_NAN.double()),
        FLOAT64,
    ),
    accurate(
        "reduce/var",
        "prims_var",
        lambda x: (x[:0].var(0), x.var(0, correction=5), x.std(1, correction=2.5), x[0, 0, 0].var()),
        SCORES,
    ),
    exact(
        "reduce/any",
        "aten_any",
        lambda m: (m[:0].any(), m[:0].any(0, True), m[m & ~m].any(), m.any(()), m.byte().any()),
        MASK,
    ),
    exact("reduce/all", "aten_all", lambda m: (m[:0].all(), m.all(()), m[0].all(0), m.byte().all(0)), MASK),
    accurate(
        "reduce/norm",
        "aten_linalg_vector_norm",
        lambda x, y: (
            *(torch.linalg.vector_norm(x, p, keepdim=True) for p in (0, 1, 2, 0.3, -INF)),
            torch.linalg.vector_norm(y, INF, 1),
        ),
        *doubles(SCORES, WITH_NAN),
        tol=FLOAT64,
    ),
    exact("index/copy", "aten_copy", copies, randn(3, 3), randn(3)),
    exact("index/view_copy", "aten_view_copy", lambda x: torch.view_copy(x, (0, 0)), randn(2, 0)),
    exact(
        "index/runs",
        "aten_unique_consecutive",
        lambda i: (*i.unique_consecutive(True, True), i[0].int().unique_consecutive(), (i / 2).unique_consecutive()),
        tensor([[2**31 - 1, 3, 3], [3, -1, 7]]),
    ),
    exact(
        "index/unique",
        "aten__unique2",
        lambda x: (*x.unique(True, True, True), x.unique()),
        tensor([1, NAN, 3, -INF, INF, NAN, 3, 0, 7, 1]),
        dynamic=({0: ANY},),
        more=[(randn(500).round() + 0.5,)],
    ),
    exact(
        "index/stable-sort",
        "aten_sort_stable",
        lambda x: (
            *x.sort(stable=True),
            x.argsort(dim=2, descending=True, stable=True),
            *(x > 0).sort(stable=True),
            *x[0, 0, 0, 0].sort(stable=True),
        ),
        IMAGE.round() + 0.5,
    ),
    exact("index/squeeze", "aten_squeeze_dim", lambda x: (x.squeeze(1) * 2, x.squeeze(0)), IMAGE),
    exact(
        "interpolate/bytes",
        "aten_upsample_linear_vec",
        lambda x: [
            F.interpolate(x, mode="bilinear", size=(5, 17)),
            F.interpolate(x, mode="bilinear", size=(5, 4), antialias=True),
            F.interpolate(x, mode="bicubic", scale_factor=(1.7, 1.01), align_corners=True),
            F.interpolate(x, mode="bicubic", size=(4, 23), antialias=True),
        ],
        torch.randint(256, IMAGE.shape, dtype=torch.uint8),
        dynamic=({2: ANY, 3: ANY},),
        more=[(torch.randint(256, (1, 2, 41, 7), dtype=torch.uint8),)],
    ),
    exact(
        "reduce/any-dynamic", "aten_any", lambda m: (m.any(), m.all(0)), MASK, dynamic=({0: ANY},), more=[(MASK[:0],)]
    ),
    accurate("reduce/mse", "aten_mse_loss", lambda x: [F.mse_loss(y, 2 * y) for y in (x[:0], x[x > 0])], SCORES),
    exact(
        "interpolate/nearest-kept-length",
        "aten_upsample_nearest_vec",
        lambda x: [
            F.interpolate(y, scale_factor=s) for y in (x, x[0], x[None], x.repeat(1, 1, 10, 1)) for s in (1.05, 2.05)
        ],
        IMAGE,
    ),
    *(
        exact(
            f"index/atleast_{n}d",
            f"aten_atleast_{n}d_sequence",
            getattr(torch, f"atleast_{n}d"),
            *(randn([2] * rank).bfloat16() for rank in range(4)),
        )
        for n in (1, 2, 3)
    ),
    exact("index/nonzero", "aten_nonzero", lambda m: (m[0].nonzero(), m[1].nonzero()), MASK),
    exact(
        "index/diagonal",
        "aten_diagonal",
        lambda x: [x.log().mul(0).add(x).diagonal(k, -1, 2) for k in (0, 2, -3, 30)] + [(x > 0).diagonal(0, 2, 3)],
        IMAGE,
        **ANY_IMAGE,
    ),
    exact(
        "index/repeat",
        "aten_repeat_interleave_self_int",
        lambda x: (x.repeat_interleave(len(x), 0), x.repeat_interleave(len(x))),
        randn(3, 2),
        dynamic=({0: ANY},),
        more=[(randn(4, 2),)],
    ),
    exact(
        "index/masks",
        "aten_index",
        lambda x, m, i: (x[i, :, m], x[:, i[:, None], m], x[(m[:, None] & m)[:, :1].expand(3, 5), i[:1]]),
        SCORES[:3],
        MASK,
        tensor([2, 0]),
    ),
    exact(
        "index/as_strided",
        "aten_as_strided",
        lambda x: (x.mT.as_strided((2, 3), (4, 1)), x[1:].as_strided((3,), (2,), 17)),
        SCORES,
    ),
    accurate("options/elu", "aten_elu", lambda x: aten.elu(x, 0.7, 1.3, 2.5), SCORES),
    accurate(
        "options/cross_entropy", "aten_cross_entropy_loss", cross_entropies, SCORES, LABELS, torch.rand(5), tol=FLOAT32
    ),
    accurate(
        "options/addmv",
        "aten_addmv",
        lambda a: ((a[0] / 0).addmv(a, a[0], beta=0), a[0].addmv(a, a[1], beta=0.1, alpha=0.7)),
        randn(3, 3).double(),
        tol=FLOAT64,
    ),
    accurate("options/addbmm", "aten_addbmm", lambda a: (a[0] / 0).addbmm(a, a, beta=0, alpha=0.7), randn(2, 3, 3)),
    exact(
        "options/multinomial",
        "aten_multinomial",
        lambda p: p.multinomial(3).sort().values,
        tensor([[9, 0, 1e-3, 0, 1]] * 50),
    ),
    exact("options/quantize", "quantized_decomposed_quantize_per_tensor", quantized, SCORES),
    exact("options/dropout", "aten_native_dropout", lambda x: F.dropout(x, 1.0) + 1, SCORES.half()),
    exact("options/item", "aten__local_scalar_dense", lambda x: x * x[0].item(), randn(3).double()),
]
