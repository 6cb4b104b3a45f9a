"""Calls that reach the functions of the catalogue, and the tensors that they are made on."""

from collections.abc import Callable

import torch
from torch import Tensor, rand, randint, randn

WIDTH = 512


def _positive_definite(rows: int) -> Tensor:
    a = randn(rows, 8, 8)
    return a @ a.mT / 8 + torch.eye(8)


_KINDS: dict[str, Callable[[int], Tensor]] = {
    "x y": lambda rows: randn(rows, WIDTH),
    "p q": lambda rows: rand(rows, WIDTH) * 0.98 + 0.01,
    "d": lambda rows: rand(rows, WIDTH).double() * 0.98 + 0.01,
    "h": lambda rows: randn(rows, WIDTH).half(),
    "i j": lambda rows: randint(1, 50, (rows, WIDTH)),
    "u": lambda rows: randint(256, (rows, WIDTH), dtype=torch.uint8),
    "m": lambda rows: rand(rows, WIDTH) < 0.5,
    "z w": lambda rows: randn(rows, WIDTH, dtype=torch.complex64),
    "label": lambda rows: randint(WIDTH, (rows,)),
    "row": lambda rows: randint(rows, (rows,)),
    "signal": lambda rows: randn(rows * WIDTH),
    "image": lambda rows: randn(rows, 2, 16, 16),
    "volume": lambda rows: randn(rows, 1, 8, 8, 8),
    "a": _positive_definite,
    "b": lambda rows: randn(rows, 8, 8),
    "c": lambda rows: _positive_definite(rows) + 0.1j * randn(rows, 8, 8),
}
INPUTS = {name: make for names, make in _KINDS.items() for name in names.split()}
"""A call's inputs are those of these names that it mentions. The first axis of each is dynamic."""
_SEEDED = torch.Generator().manual_seed(0)  # A file that is kept must hold the weights of the next run.
_SHAPES = {"vector": (WIDTH,), "matrix": (WIDTH, WIDTH), "filters": (2, 2, 3, 3)}
WEIGHTS = {name: randn(shape, generator=_SEEDED) for name, shape in _SHAPES.items()}
WEIGHTS["pair"] = rand(2, generator=_SEEDED)

_EMBEDDING_BAG_AND_FFT = """
F.embedding_bag(i, matrix); F.embedding_bag(i, matrix, padding_idx=1); torch.embedding_renorm_(matrix * 1, label, 1, 2)
fft.fft(z); fft.irfft(z, WIDTH); fft.rfft(x); x.roll(3, 1); fft.fftfreq(len(signal)); fft.rfftfreq(len(signal))
torch.bartlett_window(len(signal)); torch.blackman_window(len(signal)); torch.hamming_window(len(signal))
torch.hann_window(len(signal)); torch.kaiser_window(len(signal))
signal.stft(256, 64, window=vector[:256], return_complex=True); z[:, :132].unflatten(1, (33, 4)).istft(64, 16)
"""
_COMPLEX = """
z.conj() * w; z.logcumsumexp(1); z.conj().imag; z.to(torch.complex128); z[row]; z.index_put((row,), w[0]); z.T; z.abs()
z.acos(); z.acosh(); z + w; torch.addmm(z[0, :8], z[:, :8], w[0, :64].view(8, 8)); z.addcmul(w, w); z.clone(); z.any(1)
z.angle(); x.angle(); z.as_strided_scatter(w[0, :4], (4,), (2,)); z.asin(); z.asinh(); z.atan(); x.atan2(y); z.atanh()
c @ c; torch.cat([z, w], 1); F.conv1d(z[:, None], w[:1, None, :3]); (z * 1).copy_(w); z.cos(); z.cosh(); z.cumprod(1)
z.cumsum(1); c.diagonal_scatter(c[:, 0], 0, 1, 2); z / w; torch.ones_like(z); z == w; z.exp(); z.exp2(); z.expm1()
c + torch.eye(8, dtype=c.dtype); z.gather(1, i); z.index_add(0, row, w); z.isclose(w); z.isfinite(); z.lerp(w, 0.3)
linalg.cross(c[..., :3], c[..., 3:6]); z.norm(dim=1); F.linear(z, w[:2]); z + torch.linspace(0, 1j, WIDTH); z.log()
z.log2(); z.log1p(); z.logaddexp(w); z.logsumexp(1); z.masked_select(m); z.mean(1); z * w; z.nan_to_num(); z.nonzero()
z.nonzero_static(size=9); F.pad(z, (1, 1)); torch.polar(p, x); z**w; z.prod(1); z.put(label, w[:, 0])
torch.rand_like(z); z.reciprocal(); z.rsqrt(); z.scatter(1, i, w); z.sgn(); z.sigmoid(); F.silu(z); z.sin(); z.sinc()
z.sinh(); z.sqrt(); z[:, None].squeeze(1); z.var(1); z.sum(1); z.take(i); z.tan(); z.tanh()
z.flatten().vdot(w.flatten()); z.view(torch.float32); linalg.lu_solve(*linalg.lu_factor(c), c, left=False)
"""
_ARITHMETIC = """
x + y; x - y; x * y; x / y; 1 - x; h * 0.1; h.add(h, alpha=0.3); x.addcdiv(y, p); x.addcmul(y, p); x.lerp(y, 0.3)
x.lerp(y, p); torch.addmm(vector, x, matrix); b.baddbmm(a, a); x.clamp(-1, 1); x.clamp(y, p); x // 0.7; x // p; i // j
x % 0.7; x % p; i % j; x.fmod(p); i.fmod(j); x.div(p, rounding_mode="trunc"); x**2; p**y; i**2; i ** (j % 4)
torch.arange(0.5, len(signal), dtype=torch.float64); torch.where(m, d, 0.1); d.half()
F.linear(h.view(-1, 2, 256), h[:2, :256], h[0, :2]); x * (0.1 - len(x)); x * -(len(x) / 3); x * len(x) ** 2.0
x[: len(x) // 2]
x * (len(x) / 3 > 1.5); x * torch.sym_sqrt(len(x)); x * math.ceil(len(x) / 3); x * math.floor(len(x) / 3)
x * math.trunc(len(x) / 3); x * torch.sym_max(len(x) / 3, 1.5); torch.atleast_1d(h, h); torch.atleast_2d(h, h)
torch.atleast_3d(h, h)
"""
_MATH = """
d.acos(); (d + 1).acosh(); d.asin(); d.asinh(); d.atan(); d.atanh(); d.erf(); d.deg2rad(); d.rad2deg(); d.tan()
x.amax(1); x.amin(1); i.amax(1); x.argmax(1); x.argmin(1); x.max(1); x.min(1); x.cumsum(1); x.logcumsumexp(1)
x.logsumexp(1); a.logdet(); F.celu(x, 5.0); F.gelu(d); F.hardsigmoid(d); F.hardswish(d); F.leaky_relu(d); F.selu(d)
F.prelu(d, d[0, :1]); F.mish(x); F.softplus(x); F.logsigmoid(x); x.copysign(y); x.cosh(); x.sinh(); x.erfc(); x.expm1()
x.frac(); x.heaviside(y); x.hypot(y); d.isinf(); d.isneginf(); d.isposinf(); p.log10(); p.log1p(); p.log2(); p.logit()
x.logaddexp(y); x.logaddexp2(y); x.round(decimals=-1); x.sign(); x.signbit(); x.sinc(); special.erfcx(x); x.trunc()
x.xlogy(p); F.unfold(image, 3); F.max_pool2d(image, 2); F.max_pool2d(image, 2, return_indices=True)
F.group_norm(signal.view(1, 4, -1), 2); F.instance_norm(signal.view(1, 4, -1)); F.layer_norm(signal, signal.shape)
torch.native_group_norm(signal.view(1, 4, -1), None, None, 1, 4, len(signal) // 4, 2, 1e-5)[0]
"""
_ARGUMENTS = """
F.layer_norm(x, (WIDTH,)); F.instance_norm(image); F.group_norm(image, 1); x.index_add(0, row, y)
x.scatter_reduce(0, row[:, None].expand(-1, WIDTH), y, "amax")
u << 2; u >> 2; F.adaptive_avg_pool2d(x[None], 3); F.adaptive_max_pool2d(x[None], 3); d * d[0, 0].item()
F.batch_norm(d, None, None, training=True); F.batch_norm(image, pair * 1, pair * 1, training=True)
F.batch_norm(image.double(), pair.double(), pair.double()); x.unique(); x.unique(dim=0); i.unique_consecutive()
F.interpolate(image, (8, 8), mode="bicubic", align_corners=True, antialias=True)
F.interpolate(image, (8, 8), mode="bilinear", align_corners=True, antialias=True)
F.interpolate(image, scale_factor=2, mode="bicubic"); F.interpolate(x[None, None], scale_factor=1.3, mode="bilinear")
F.interpolate(x[None, None], (77, 300)); aten.upsample_nearest2d(x[None, None], [77, 300]); b[0].addbmm(a, b, beta=0)
x[:, 0].addmv(x, vector, beta=0); m.all(0); m.any(0); x.T.as_strided((2, 9), (9, 1))
F.avg_pool1d(image[:, 0], 3, 2, ceil_mode=True); F.avg_pool2d(image, 2, divisor_override=3)
F.avg_pool3d(volume, 2, divisor_override=3); u.view(-1, 8, 64) @ u.view(-1, 64, 8); torch.broadcast_tensors(x, y[:, :1])
i.clamp(-1.5, 20); torch.convolution(image.double(), filters.double(), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
(x * 2).copy_(vector); F.cosine_similarity(x, y); F.cross_entropy(x, label, label_smoothing=0.1); b.diagonal(0, 1, 2)
F.elu(d); x.histc(10, -1, 1); image[:, [0], vector[:16] > 0]; i.isclose(j); F.layer_norm(d, (WIDTH,))
torch.native_layer_norm(d, (WIDTH,), None, None, 1e-5); linalg.vector_norm(x, dim=0); linalg.vector_norm(x, math.inf, 1)
F.linear(signal, signal, pair[0]); torch.linspace(x[0, 0], 9.5, len(signal), dtype=torch.int64); d.log_softmax(1)
x.mean(0); F.mse_loss(x, y); p.multinomial(4); F.dropout(x, 0.5); x[0, 0].nonzero(); i.prod(1); i.sum(1); m.sum(1)
F.pad(image, (2, -1, 0, 0), "replicate"); x.repeat_interleave(row * 0 + 2, 0, output_size=2 * len(x))
x.repeat_interleave(2, 0); F.scaled_dot_product_attention(image, image, image, image); x.softmax(1, torch.float64)
x.scatter_reduce(1, i, y, "amax"); x.scatter_reduce(1, i, y, "mean"); x.scatter_reduce(1, i, p, "prod")
x.scatter_reduce(1, i[:, :256], y, "sum"); x.sort(1); x.sort(dim=1, stable=True); x.topk(8); x.topk(256); x.chunk(2)
x.squeeze(1); torch.stack([x, d]); torch.view_copy(x, (WIDTH, len(x))); x.var(0); x.std(1, keepdim=True)
torch.gru(b, b[None, :, 0, :4], [matrix[:12, :8], matrix[:12, :4]], False, 1, 0.0, False, False, True)[0]
"""
_LINALG = """
a.det(); aten._linalg_det(a)[0]; linalg.eigh(a); a.slogdet(); linalg.svd(b); a.cholesky(); a.cholesky_inverse()
b.cholesky_solve(a); linalg.cholesky(a); linalg.householder_product(b, a[:, 0]); linalg.lu(a); linalg.lu_factor(a)
linalg.lu_solve(*linalg.lu_factor(a), b); linalg.pinv(a); linalg.qr(b); linalg.solve_triangular(a, b, upper=True)
torch.lu_unpack(*linalg.lu_factor(a)); b.ormqr(a[:, 0], a); b.triangular_solve(a); b.geqrf(); linalg.lstsq(a, b)[0]
linalg.solve(a, b); a.inverse(); b.matrix_exp()
"""
_MISSING = """
i << j; torch.cdist(b, a); torch.histogramdd(x.view(-1, 2), [4, 4])[0]; F.pdist(x[:, :8])
F.avg_pool2d(image.double(), 2); i.flatten().bincount(); torch.bucketize(x, vector.sort()[0])
torch.cat([x[:, :0], y[:, :0]]); i.floor(); x.cummax(1); F.conv2d(image.double(), filters.double()); p.cumprod(1)
p.digamma(); torch.einsum("...i,...i", b, a[0]); p.erfinv(); x.fmax(y)
F.fractional_max_pool2d(image, 2, 8, _random_samples=p[:, :4].view(-1, 2, 2)); x.frexp(); x.gather(1, i[:, :0])
F.grid_sample(volume.double(), volume.double()[..., :3]); x.histogram(10); x.i0(); p.igamma(q)
x.index_reduce(0, row, y, "amax"); torch.isin(i, j[0]); u.isnan(); x.kthvalue(9); p.lgamma(); F.linear(i, j[:2])
F.max_pool1d(i[:, None], 2, return_indices=True); x.median(); x.median(1); i.mode(); x.nextafter(y)
F.pad(image, (1, 1, 1, 1), "circular"); p.polygamma(1); i.relu(); F.rrelu(x, training=True); x.scatter(1, i, 1.0)
torch.searchsorted(p.cumsum(1), y); special.airy_ai(x); special.bessel_j0(x)
torch.segment_reduce(signal, "sum", lengths=row * 0 + WIDTH); special.bessel_y0(p); special.chebyshev_polynomial_t(p, 5)
special.modified_bessel_k0(p); special.ndtri(p); special.spherical_bessel_j0(x); special.zeta(p + 1, q)
i.unique_consecutive(dim=0)
F.ctc_loss(x.view(-1, 16, 32).transpose(0, 1), i[:, :4] % 31 + 1, row * 0 + 16, row * 0 + 4)
torch.ops.prims.copy_strided(x, [WIDTH, 1]); x.squeeze(()); torch.histogramdd(x.view(-1, 2), [pair.sort()[0]] * 2)[0]
"""
_GRADIENTS_AND_QUANTIZED = """
aten.silu_backward(x, y); aten.mish_backward(x, y); x * round(len(x) / 3)
aten.avg_pool2d_backward(image[..., :8, :8], image, [2, 2], [2, 2], [0, 0], False, True, None)
aten._adaptive_avg_pool2d_backward(image[..., :3, :3], image)
aten.replication_pad2d_backward(image, image[..., 1:-1, 1:-1], [1, 1, 1, 1])
aten.convolution_backward(image, image, filters, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [1, 0, 0])[0]
torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -100, 100)
quantized.quantize_per_tensor(x, 0.1, 0, -100, 100, torch.int8)
quantized.dequantize_per_tensor(u, 0.1, 128, 0, 255, torch.uint8)
quantized.quantize_per_channel(image, pair, pair.long(), 1, -128, 127, torch.int8)
quantized.dequantize_per_channel(u.view(-1, 2, 256), pair, pair.long(), 1, 0, 255, torch.uint8)
"""
_ALL = _EMBEDDING_BAG_AND_FFT + _COMPLEX + _ARITHMETIC + _MATH + _ARGUMENTS + _LINALG + _MISSING
_ALL += _GRADIENTS_AND_QUANTIZED
CALLS = [call for line in _ALL.splitlines() for call in line.split("; ") if call]
