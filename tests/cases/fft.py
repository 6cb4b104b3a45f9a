from itertools import cycle

import torch
from torch import fft, randn

from tests.harness import ANY, Case, U, accurate, exact

aten = torch.ops.aten
CPU_ONLY = ("DFT", "STFT", "Col2Im")
R2C, C2R, C2C = "aten__fft_r2c", "aten__fft_c2r", "aten__fft_c2c"
WINDOWS = (torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window, torch.kaiser_window)
# All five treat `periodic` in one place, so the Kaiser window, whose graph is by far the largest, comes once.
SYMBOLIC_WINDOWS = [(make, periodic) for make in WINDOWS for periodic in (True, False)][:-1]
NORMS = ("backward", "ortho", "forward")


def crandn(*shape, dtype=torch.complex64):
    return randn(shape, dtype=dtype)


def static(name, kernel, fn, *args, **rest):
    return accurate(f"fft/{name}", kernel, fn, *args, forbid=CPU_ONLY, **rest)


def dynamic(name, kernel, fn, *args, **rest):
    return accurate(f"fft/{name}", kernel, fn, *args, **rest)


def half_transform(transform, *arguments):
    """Eager's CPU has no half transform, but tracing has: a CUDA model gives this graph."""
    return lambda x: torch.view_as_real(transform(x, *arguments))


def round_trip(x, **options):
    window = torch.hann_window(40, dtype=x.dtype)
    return torch.istft(torch.stft(x, 40, 10, window=window, return_complex=True), 40, 10, window=window, **options)


def stft(name, n, *args, kernel="aten_stft", **options):
    rest = {key: options.pop(key) for key in ("dynamic", "more", "tol") if key in options}
    options.setdefault("return_complex", True)
    return static(f"stft-{name}", kernel, lambda x, w=None: torch.stft(x, n, window=w, **options), *args, **rest)


def istft(name, n, *args, **options):
    rest = {key: options.pop(key) for key in ("dynamic", "more", "tol") if key in options}
    return static(
        f"istft-{name}", "aten_istft", lambda z, w=None: torch.istft(z, n, window=w, **options), *args, **rest
    )


def taper(n):
    return torch.rand(n) + 0.5


def nan_in_ignored_parts(n):
    z = torch.view_as_real(crandn(2, n // 2 + 1))
    z[:, 0, 1] = z[:, -1, 1] = torch.nan
    return torch.view_as_complex(z)


# One length for each form: direct, staged, four-step, a prime, a prime that needs padding, and multiples of primes.
LENGTHS = (1, 2, 37, 399, 400, 16000, 44100, 257, 263, 526, 4097)


def three_ways(x):
    n = x.shape[-1]
    z = torch.view_as_complex(torch.stack([x, x.flip(-1)], 1).mT.clone(memory_format=torch.contiguous_format))
    return fft.rfft(x), fft.irfft(z[..., : n // 2 + 1], n), fft.ifft(z)


def power(z):
    return torch.view_as_real(z).square().sum(-1)


def filtered(x, gain):
    """The spectrum goes out in parts and comes back in parts, and the padding is never made."""
    return [fft.irfft(fft.rfft(x, n) * fft.rfft(gain, n), n) for n in (100, 301, 331, 400)]


def spectrograms(x):
    spectra = (
        torch.stft(x, n, hop, window=torch.hann_window(n, dtype=x.dtype), return_complex=True)
        for n, hop in ((1024, 96), (1024, 100), (1000, 77))
    )
    return power(next(spectra)), next(spectra)[..., :-1].abs() ** 2, next(spectra)


def masked(z, mask):
    window = torch.hamming_window(1024, dtype=mask.dtype)
    return torch.istft(z * mask, 1024, 300, window=window), torch.istft(z, 1024, 64, window=window, length=2000)


def causal_convolution(u, k):
    n = 2 * u.shape[-1]
    return fft.irfft(fft.rfft(u, n) * fft.rfft(k, n), n)[..., : u.shape[-1]]


CASES = [
    dynamic(
        "convolution-any-length",
        C2R,
        causal_convolution,
        randn(2, 20),
        randn(20),
        dynamic=({1: ANY}, {0: ANY}),
        more=[(randn(2, 33), randn(33))],
    ),
    static(
        "fixed-n-any-input",
        R2C,
        lambda x: (fft.rfft(x, 32), fft.irfft(torch.complex(x, x), 40)),
        randn(2, 20),
        dynamic=({1: ANY},),
        more=[(randn(2, 9),), (randn(2, 50),), (randn(2, 32),)],
    ),
    static(
        "longer",
        C2R,
        lambda z: (fft.irfft(z, 64), fft.fft(z, 48, 0), fft.hfft(z, 21)),
        crandn(3, 9),
        options={"only": ["fft"]},
    ),
    *(static(f"length-{n}", kernel, three_ways, randn(3, n)) for n, kernel in zip(LENGTHS, cycle((R2C, C2R, C2C)))),
    static(
        "float64",
        C2R,
        lambda x: (fft.fft(x), fft.irfft(fft.rfft(x) * x[..., :505], 1009)),
        randn(2, 1009, dtype=torch.float64),
        tol=1e-13,
    ),
    static(
        "norms", C2R, lambda x: [fft.irfft(fft.rfft(x, norm=a), norm=b) for a in NORMS for b in NORMS], randn(2, 300)
    ),
    static(
        "three-axes",
        C2R,
        lambda x: (z := fft.rfftn(x), fft.irfftn(z, x.shape), fft.ifftn(z, norm="ortho")),
        randn(6, 10, 15),
    ),
    static(
        "inner-axis", C2R, lambda x: (z := fft.rfft(x, dim=1), fft.irfft(z, dim=1), fft.fft(x, dim=0)), randn(5, 12, 3)
    ),
    static(
        "hermitian", C2R, lambda z: (fft.hfft(z), fft.ihfft(z.real), fft.hfft2(z), fft.ihfftn(z.imag)), crandn(4, 51)
    ),
    static("shorter", C2R, lambda z: (fft.irfft(z, 7), fft.fft(z, 5), fft.rfft(z.real, 6)), crandn(3, 20)),
    static("padded-and-in-parts", C2R, filtered, randn(3, 50), randn(50)),
    static(
        "one-frame",
        C2R,
        lambda x: [fft.irfft((z := fft.rfft(x, n)) * z.abs().sigmoid(), n) for n in (263, 320)],
        randn(1, 320),
    ),
    static(
        "blocks",
        C2R,
        lambda x: (z := fft.rfft(x), fft.irfft(z * 2), fft.rfft(x[:131], 1009).abs(), fft.ifft(z[:131, :512].flip(0))),
        randn(192, 1024),
    ),
    static(
        "blocks-any-batch",
        C2R,
        lambda x: (z := fft.rfft(x), fft.irfft(z * x[..., :501]), power(fft.rfft(x.unflatten(1, (200, 5)), dim=1))),
        randn(2, 1000),
        dynamic=({0: ANY},),
        more=[(randn(1, 1000),), (randn(129, 1000),)],
    ),
    static("integers", R2C, lambda x, i: fft.rfft(i.to(x.dtype)), randn(1), torch.arange(12)),
    static(
        "dynamic-batch",
        C2R,
        lambda x: fft.irfft2(fft.rfft2(x)) + x,
        randn(2, 3, 12, 200),
        dynamic=({0: ANY, 1: ANY},),
        more=[(randn(1, 5, 12, 200),)],
    ),
    *(
        Case(
            f"fft/ignored-imaginary-parts-{n}",
            C2R,
            fft.irfft,
            (nan_in_ignored_parts(n),),
            1e-6,
            lambda z: fft.irfft(torch.complex(z.real, z.imag.nan_to_num())),
        )
        for n in (16, 400, 526)
    ),
    Case(
        "fft/float16",
        R2C,
        half_transform(aten._fft_r2c, [1], 0, True),
        (randn(2, 400).half(),),
        U[torch.float16],
        lambda x: torch.view_as_real(fft.rfft(x.double())).half(),
    ),
    dynamic(
        "any-length",
        R2C,
        lambda x: (fft.rfft(x), fft.fft(x, norm="ortho")),
        randn(2, 100),
        dynamic=({1: ANY},),
        more=[(randn(2, 1),), (randn(2, 1001),)],
    ),
    dynamic(
        "irfft-any-length",
        C2R,
        lambda x: [fft.irfft(fft.rfft(x), x.shape[-1], norm=norm).relu() + x.sin() for norm in NORMS],
        randn(3, 64),
        dynamic=({1: ANY},),
        more=[(randn(3, 100),), (randn(3, 37),)],
    ),
    dynamic("irfft-any-bins", C2R, fft.irfft, crandn(9), dynamic=({0: ANY},), more=[(crandn(4),)]),
    dynamic(
        "any-image",
        C2C,
        lambda x: fft.irfft2(fft.ifft2(fft.rfft2(x)), x.shape[-2:]),
        randn(2, 16, 24),
        dynamic=({1: ANY, 2: ANY},),
        more=[(randn(2, 15, 21),)],
    ),
    exact(
        "fft/shift-any-size",
        "aten_roll",
        lambda x, z: (fft.fftshift(x), fft.ifftshift(z)),
        randn(4, 8),
        crandn(3, 6),
        dynamic=({0: ANY, 1: ANY}, {1: ANY}),
        more=[(randn(3, 7), crandn(3, 5))],
    ),
    exact("fft/roll-far", "aten_roll", lambda x: (x.roll(11, 1), x.roll(-7), x.roll((1, -9), (0, -1))), randn(3, 4)),
    *(
        exact(
            f"fft/{make.__name__}",
            f"aten_{make.__name__}",
            lambda x, make=make: [x * make(64), x * make(64, False), x * make(64, dtype=torch.float64), make(1) + x],
            randn(64),
        )
        for make in WINDOWS
    ),
    exact(
        "fft/window-coefficients",
        None,
        lambda x: (x * torch.hamming_window(64, True, 0.6, 0.3), x * torch.kaiser_window(64, False, 5.0)),
        randn(64),
    ),
    accurate(
        "fft/windows-any-length",
        None,
        lambda x: [x * make(x.shape[0], periodic, dtype=x.dtype) for make, periodic in SYMBOLIC_WINDOWS],
        randn(64),
        dynamic=({0: ANY},),
        more=[(randn(7),), (randn(1),)],
    ),
    exact("fft/fftfreq", "aten_fft_fftfreq", lambda x: x * fft.fftfreq(9, 0.3), randn(9)),
    exact("fft/rfftfreq", "aten_fft_rfftfreq", lambda x: x * fft.rfftfreq(16, d=0.3, dtype=torch.float64), randn(9)),
    accurate(
        "fft/frequencies-any-length",
        None,
        lambda x: (x * fft.fftfreq(x.shape[0], 0.3, dtype=x.dtype), fft.rfftfreq(x.shape[0], dtype=x.dtype)),
        randn(8),
        dynamic=({0: ANY},),
        more=[(randn(7),)],
    ),
    stft(
        "speech",
        400,
        randn(2, 4000),
        torch.hann_window(400),
        hop_length=160,
        dynamic=({0: ANY, 1: ANY}, None),
        more=[(randn(1, 777), torch.hann_window(400))],
    ),
    static(
        "stft-pad-modes",
        "aten_stft",
        lambda x: [torch.stft(x, 16, pad_mode=m, return_complex=True) for m in ("constant", "replicate")],
        randn(50),
    ),
    stft("pad-circular", 16, randn(50), pad_mode="circular"),
    stft("short-window", 21, randn(2, 90), taper(12), win_length=12, hop_length=25, normalized=True, onesided=False),
    stft("no-window", 16, randn(2, 90), win_length=9, center=False, return_complex=False),
    stft("aligned", 16, randn(2, 90), taper(9), win_length=9, center=False, align_to_window=True),
    stft("complex-signal", 16, crandn(2, 90), taper(16), center=False),
    stft("complex-window", 16, randn(2, 90), crandn(16), center=False),
    stft("complex-both", 16, crandn(90), crandn(16), center=False),
    stft("float64", 30, randn(2, 90).double(), taper(30).double(), tol=1e-13),
    static(
        "stft-blocks",
        "aten_stft",
        spectrograms,
        randn(2, 2000),
        dynamic=({0: ANY, 1: ANY},),
        more=[(randn(2, 13_000),), (randn(1, 19_100),)],
    ),
    static(
        "istft-blocks",
        "aten_istft",
        masked,
        crandn(2, 513, 40),
        randn(513, 1),
        dynamic=({0: ANY, 2: ANY}, None),
        more=[(crandn(2, 513, 130), randn(513, 1)), (crandn(1, 513, 2), randn(513, 1))],
    ),
    istft("plain", 512, crandn(2, 257, 20), torch.hann_window(512), hop_length=128),
    istft("uneven-hop", 21, crandn(11, 9), taper(15), hop_length=4, win_length=15, normalized=True),
    istft("two-sided", 16, crandn(2, 16, 9), center=False, length=30),
    istft("longer", 16, crandn(2, 9, 5), taper(16), length=40),
    istft("complex", 16, crandn(2, 16, 9), taper(16) * (1 + 0.3j), return_complex=True),
    istft(
        "any-shape",
        16,
        crandn(2, 9, 5),
        torch.hann_window(16),
        dynamic=({0: ANY, 2: ANY}, None),
        more=[(crandn(1, 9, 31), torch.hann_window(16))],
    ),
    static(
        "round-trip-any-length", "aten_istft", round_trip, randn(2, 400), dynamic=({1: ANY},), more=[(randn(2, 735),)]
    ),
    static(
        "round-trip-symbolic-length",
        "aten_istft",
        lambda x: round_trip(x, length=x.shape[-1]) + x,
        randn(2, 400),
        dynamic=({1: ANY},),
        more=[(randn(2, 735),)],
    ),
]
