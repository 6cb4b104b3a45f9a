import functools

import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fft, randn

from faithful_ops.diagnose.runtime import Runner
from faithful_ops.onnx.constants import share_constants
from faithful_ops.onnx.control_flow import subgraph
from faithful_ops.onnx.graph import onnx_type
from faithful_ops.onnx.sizes import cut
from faithful_ops.ops.fft.columns import complex_columns, inverse_real_columns, real_columns
from faithful_ops.ops.fft.plan import LARGEST_LENGTH, MOST_STAGES, block_size, piece_for
from faithful_ops.ops.fft.stages import Spectrum
from tests.cases.fft import CPU_ONLY, NORMS, crandn, three_ways
from tests.harness import ANY, accurate, assert_matches, check, export, nodes, usual_nodes

ONE_AXIS = (fft.fft, fft.ifft, fft.rfft, fft.irfft, fft.hfft, fft.ihfft)
MANY_AXES = (fft.fftn, fft.ifftn, fft.rfftn, fft.irfftn, fft.hfftn, fft.ihfftn)
TAKE_REAL = (fft.rfft, fft.ihfft, fft.rfftn, fft.ihfftn)
BOUND = {torch.float32: 1e-6, torch.float64: 1e-13}


@settings(max_examples=30)
@given(
    transform=st.sampled_from(ONE_AXIS),
    length=st.integers(1, 20) | st.integers(1, 3000),
    n=st.none() | st.integers(1, 3000),
    dim=st.integers(-3, 2),
    norm=st.sampled_from(NORMS),
    dtype=st.sampled_from(list(BOUND)),
)
def test_one_axis(provider, transform, length, n, dim, norm, dtype):
    shape = [2, 3, 1]
    shape[dim] = length + 1
    x = randn(shape, dtype=dtype if transform in TAKE_REAL else dtype.to_complex())
    check(accurate("", None, lambda x: transform(x, n, dim, norm), x, tol=BOUND[dtype], forbid=CPU_ONLY), provider)


@settings(max_examples=12)
@given(
    transform=st.sampled_from(MANY_AXES),
    dims=st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True),
    sizes=st.lists(st.integers(1, 14), min_size=3, max_size=3),
    norm=st.sampled_from(NORMS),
)
def test_many_axes(provider, transform, dims, sizes, norm):
    x = randn(5, 8, 3, 6) if transform in TAKE_REAL else crandn(5, 8, 3, 6)
    check(accurate("", None, lambda x: transform(x, sizes[: len(dims)], dims, norm), x, forbid=CPU_ONLY), provider)


@pytest.mark.parametrize("n", [127 * 127, 2 * 3**10, 131_071, 2**20])
def test_long_static_lengths(n):
    assert_accurate(Runner(export(three_ways, (randn(1, n),))), n)


@functools.cache
def any_length():
    return Runner(export(three_ways, (randn(1, 100),), ({1: ANY},)))


@pytest.mark.parametrize("n", [1, 2, 3, 16_001, 2**16, 131_071])
def test_dynamic_lengths(n):
    assert_accurate(any_length(), n)


def assert_accurate(run, n):
    x = randn(1, n)
    want = [t.to(torch.complex64 if t.is_complex() else torch.float32) for t in three_ways(x.double())]
    assert_matches(run([x]), want, 1e-6)


def constant_bytes(model):
    attributes = (a.t for node in nodes(model.graph) for a in node.attribute)
    return sum(tensor.ByteSize() for tensor in (*model.graph.initializer, *attributes))


@pytest.mark.parametrize("dtype", BOUND)
@pytest.mark.parametrize("n", [2048, 8192, 16_000, 16_381, 16_384])
def test_constants_are_small_and_shared(n, dtype):
    x = randn(2, n, dtype=dtype)
    once = constant_bytes(export(three_ways, (x,)))
    assert once < 2_000_000
    if dtype == torch.float32:
        assert constant_bytes(export(lambda x: (three_ways(x), three_ways(x[:1] * 2)), (x,))) < once + 2000


def test_a_length_past_the_limit_is_refused():
    with pytest.raises(
        torch.onnx.OnnxExporterError, match=rf"_fft_r2c at .*py:\d+: .* limit of {LARGEST_LENGTH}; make"
    ):
        export(lambda x: fft.rfft(x, LARGEST_LENGTH + 1), (randn(4),))


def round_trip(n, hop):
    def fn(x):
        window = torch.hann_window(n, dtype=x.dtype)
        return torch.istft(torch.stft(x, n, hop, window=window, return_complex=True), n, hop, window=window)

    return fn


def test_the_graph_does_not_grow_with_n_fft():
    """A longer transform may have more stages. Each takes two nodes, and a third to turn it round for the inverse."""
    small, large = (len(list(usual_nodes(export(round_trip(n, 64), (randn(2, 2100),)).graph))) for n in (256, 4096))
    assert large <= small + 5 * MOST_STAGES < 100


def test_a_window_that_leaves_gaps_fails_the_run():
    fn = round_trip(16, 16)
    with pytest.raises(RuntimeError, match="window overlap add"):
        fn(randn(64))
    # This check is on constants, and ONNX Runtime 1.23 does not name a node that fails while it loads.
    message = "out of data bounds" if onnxruntime.__version__ < "1.24" else "must not add up to zero"
    with pytest.raises(Exception, match=message):
        Runner(export(fn, (randn(64),)))([randn(64)])


def test_a_signal_shorter_than_n_fft_fails_the_run():
    model = export(lambda x: torch.stft(x, 16, center=False, return_complex=True), (randn(64),), ({0: ANY},))
    with pytest.raises(Exception, match="at least n_fft long"):
        Runner(model)([randn(15)])


def test_an_empty_batch_gives_an_empty_result(provider):
    model = export(lambda x: fft.irfft(fft.rfft(x)), (randn(2, 400),), ({0: ANY},))
    assert Runner(model, provider)([randn(0, 400)])[0].shape == (0, 400)


def _plan_model(n, dtype):
    """A length's three transforms of columns, built with no export, since that is most of a test's time."""
    element = onnx_type(dtype)

    def transforms(x, re, im):
        half = Spectrum.apart((cut(re, 0, 0, n // 2 + 1), cut(im, 0, 0, n // 2 + 1)), n // 2 + 1)
        whole = complex_columns(Spectrum.apart((re, im), n), n, 1.0, True, element)
        return [
            real_columns(x, n, 1.0, element).stacked(),
            inverse_real_columns(half, n, 1 / n, element),
            whole.stacked(),
        ]

    graph = subgraph("plan", transforms, *(ir.val(name, element) for name in ("x", "re", "im")))
    graph.opset_imports[""] = 18
    model = ir.Model(graph, ir_version=9)
    share_constants(model)
    return ir.to_proto(model)


# Primes that are padded and not, in one convolution and in several steps; their multiples; the largest plans.
@pytest.mark.parametrize("dtype", BOUND)
@pytest.mark.parametrize("n", [131, 262, 1009, 1013, 5000, 6144, 8191, 12_289, 12_642, 16_363, 16_382, 131 * 137])
def test_each_kind_of_plan_is_accurate_and_small(n, dtype):
    # The offset makes the DC bin most of the norm.
    x, re, im = randn(n, 2, dtype=dtype) + 3, *randn(2, n, 2, dtype=dtype)
    z, model = torch.complex(re.double(), im.double()), _plan_model(n, dtype)
    spectra = [torch.view_as_real(t).mT.flatten(0, 1) for t in (fft.rfft(x.double(), dim=0), fft.fft(z, dim=0))]
    want = [t.to(dtype) for t in (spectra[0], fft.irfft(z, n, 0), spectra[1])]
    assert_matches(Runner(model, threads=1)([x, re, im]), want, BOUND[dtype])
    assert constant_bytes(model) < 2_000_000 or n > 16_384


def test_the_work_of_a_block_does_not_depend_on_its_neighbours():
    """The last block of a signal is filled from the next signal, whose NaNs must not show."""
    fn, x = round_trip(1024, 256), randn(2, 40_000)
    run = Runner(export(fn, (x,)), threads=1)
    x[1] = torch.nan
    assert_matches([run([x])[0][:1]], fn(x[:1].double()).float(), 1e-6)


@pytest.mark.parametrize("n", [256, 768, 2048])
@pytest.mark.parametrize("dtype", BOUND)
def test_rows_that_are_transposed_in_pieces(n, dtype):
    def transforms(x, pairs):
        z = torch.view_as_complex(pairs)
        return fft.rfft(x), fft.rfft(x, 2 * n).abs(), fft.fft(z), fft.ifft(z * z)

    def inputs(rows):
        return randn(rows, n, dtype=dtype), randn(rows, n, 2, dtype=dtype)

    block = block_size(n)
    assert piece_for(n, block) < n
    more = [inputs(1), inputs(3 * block), inputs(2 * block + 1)]
    check(accurate("", None, transforms, *inputs(3), tol=BOUND[dtype], dynamic=({0: ANY},) * 2, more=more))


@pytest.mark.parametrize(("n", "hop"), [(512, 160), (1024, 512), (1024, 16), (512, 1024), (512, 100)])
def test_frames_that_are_transposed_in_pieces(n, hop):
    def spectra(x, window):
        kinds = (x, None), (x, window.real), (x, window), (torch.complex(x, x.flip(0)), window)
        return [torch.stft(y, n, hop, window=w, center=False, return_complex=True) for y, w in kinds]

    check(accurate("", None, spectra, randn(2, n + hop * (2 * block_size(n) + 5)), crandn(n)))
