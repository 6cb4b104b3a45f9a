"""`target="webgpu"` and `target="openvino"`: no float64 of ours, and formulas for what they lack or get wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

import faithful_ops
from faithful_ops.diagnose.runtime import CPU, Runner
from tests.cases.arithmetic import HALVES, every_value
from tests.harness import ANY, Call, assert_matches, export, op_types
from tests.placement import data_nodes
from tests.targets import opencv
from tests.targets.table import assert_close_to_eager, float64_in, need

AUTO = torch.export.Dim.AUTO
SPECIAL = tensor([0, 0.5, -0.5, 1.5, 2.5, -7.3, 2.0**23 + 1, 3e38, math.inf, -math.inf, math.nan])


@pytest.fixture(params=["webgpu", "openvino"])
def target(request):
    return request.param


def wants_float64(x):
    half = x.half()
    return half.lerp(half * half, 0.3), x.log10(), x.erfc(), x * (1 / x.shape[0]), x.cumsum(0)


@pytest.mark.parametrize("optimize", [True, False])
def test_no_float64_of_our_own(target, optimize):
    x = torch.rand(50) + 0.1
    assert float64_in(export(wants_float64, (x,), ({0: ANY},), optimize=optimize))
    model = export(wants_float64, (x,), ({0: ANY},), optimize=optimize, target=target)
    assert not float64_in(model)
    assert_matches(Runner(model)([x]), wants_float64(x), 1e-4)


def cancelling(x):
    return ((x.double() + 1e9) - 1e9).float()


def test_the_models_own_float64_stays_with_a_warning():
    with pytest.warns(UserWarning, match='float64 tensors, which target="webgpu" lacks'):
        model = export(cancelling, (x := torch.arange(4.0),), target="webgpu")
    assert_matches(Runner(model)([x]), x)


@pytest.mark.parametrize("target", ["openvino", "opencv"])
def test_float64_that_would_lose_its_digits_is_refused(target):
    for fn, x in ((cancelling, randn(4)), (torch.sin, randn(4).double())):
        with pytest.raises(torch.onnx.OnnxExporterError, match="would do in float32"):
            export(fn, (x,), target=target)
    with pytest.warns(UserWarning, match="float64 tensors"):
        export(lambda x: x.double().sin().float(), (randn(4),), target=target)


@pytest.mark.parametrize("fn", [lambda x: x + 2**40, lambda x: x * tensor([2**40])], ids=["scalar", "tensor"])
def test_a_constant_past_32_bits_is_refused(fn):
    with pytest.raises(torch.onnx.OnnxExporterError, match="more than this target's 32 bits"):
        export(fn, (tensor([1]),), target="openvino")


@pytest.mark.parametrize(
    ("fn", "large"),
    [
        (lambda x: x % 7, 2**32 + 1),
        (lambda x: x * x, 2**16),
        (lambda x: x + x, 2**30),
        (lambda x: (x.float() * 4).long(), 2**30),
        (lambda x: x.sum(), 2**24 + 1),
        (lambda x: x.cumsum(0), 2**30),
        (lambda x: x.prod(), 2**16),
        (lambda x: x**3, 2**11),
    ],
)
def test_an_integer_past_32_bits_fails_the_run(fn, large):
    need("openvino")
    run = Runner(export(fn, (x := tensor([1200, -7]),), target="openvino"), "openvino", threads=1)
    assert_matches(run([x]), fn(x))
    with pytest.raises(RuntimeError, match=r"must stay under 2\^31"):
        run([tensor([large, large])])


@pytest.mark.parametrize("shape", [(6,), (6, 2)], ids=str)
@pytest.mark.parametrize("threads", [1, 2])
def test_a_guard_stops_the_run(shape, threads):
    def doubled(x):
        assert x.shape[0] > 4
        return x * 2

    need("openvino")
    model = export(doubled, (x := randn(shape),), ({0: AUTO},), target="openvino")
    run = Runner(model, "openvino", threads=threads)
    assert_matches(run([x]), x * 2)
    with pytest.raises(RuntimeError, match=r"This file needs|Reshape"):
        run([x[:3]])


@pytest.mark.parametrize("limit", [1, 4, 1000])
def test_a_branch_that_openvino_could_run_past_is_refused(limit):
    def branching(x):
        return x.sum() if x.shape[0] > limit else x

    with pytest.raises(torch.onnx.OnnxExporterError, match=r"test_portable.py:\d+: the model does something else"):
        export(branching, (x := randn(6),), ({0: AUTO},), target="openvino")
    assert_matches(Runner(export(branching, (x,), target="openvino"))([x]), branching(x))


@pytest.mark.parametrize("target", ["webgpu", "openvino", "opencv"])
def test_python_branches_run_on_each_target(target):
    def branching(x):
        y = torch.cat([x, x]) if x.shape[0] > 2 else x + 1
        return y.flip(0) if x.sum() > 0 else y * 3

    if target != "opencv":
        need(target)
    model = export(branching, (torch.rand(4, 3),), ({0: AUTO},), target=target)
    run = opencv.runner(model) if target == "opencv" else Runner(model, target)
    for x in (sign * torch.rand(n, 3) for n in (2, 5) for sign in (1, -1)):
        assert_matches(run([x]), branching(x))


@pytest.mark.parametrize("runtime", ["openvino", "opencv"])
@pytest.mark.parametrize("fn", [torch.linalg.eigvalsh, lambda x: torch.fft.rfft(x).real], ids=["many passes", "none"])
def test_a_default_file_with_loops_does_not_load_elsewhere(runtime, fn):
    model = export(fn, (x := torch.eye(6) + 1,))
    assert_matches(Runner(model)([x]), fn(x), 1e-5)
    if runtime == "openvino":
        need(runtime)
    with pytest.raises(Exception, match="OptionalHasElement"):
        (Runner(model, runtime) if runtime == "openvino" else opencv.runner(model))([x])


def test_optimising_later_gives_no_more_nodes(target):
    def fn(x):
        return x.clamp(0, 1).exp().bfloat16().float()

    with faithful_ops.register(target=target):
        program = torch.onnx.export(Call(fn), (SPECIAL,), dynamo=True, verbose=False, optimize=False)
    before = sum(node.op_type != "Constant" for node in program.model.graph)
    program.optimize()
    assert len(program.model.graph) <= before
    assert_matches(Runner(program.model_proto)([SPECIAL]), fn(SPECIAL), 1e-6)


def simple_ops(x):
    finite, whole = x.nan_to_num(0, 9, -9).clamp(-1e9, 1e9), (x > 0).int() * 5 - 2
    tests = x.isnan(), x.isinf(), x.isposinf(), (x > 1) | (x < 0), (x >= 1) ^ (x < 2), torch.cat([x > 0, x < 0])[3:]
    extremes = x.clamp(-1, 2), torch.maximum(x, x.flip(0)), (x[:, None] - math.inf).amax(1), x.bool()
    numbers = x.round(), x.sign(), finite % 0.3, finite // 0.3, finite.fmod(-7), F.log_softmax(finite.clamp(-9, 9), 0)
    return *tests, *extremes, *numbers, whole.abs(), -whole[::2], finite + 1e-46


def test_simple_ops_hold_and_stay_on_the_device(target):
    need(target)
    model = export(simple_ops, (SPECIAL,), target=target)
    run = Runner(model, target, config={"session.record_ep_graph_assignment_info": "1"})
    assert_close_to_eager(run([SPECIAL]), simple_ops(SPECIAL), 0)
    if target == "webgpu":
        data = {node.name for node in data_nodes(model.graph, {model.graph.input[0].name})}
        parts = (part for part in run.session.get_provider_graph_assignment_info() if part.ep_name == CPU)
        assert not [node.op_type for part in parts for node in part.get_nodes() if node.name in data]


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_by_arithmetic_is_a_cast(dtype):
    values = every_value(dtype).double()
    ties = ((values[1:] + values[:-1]) / 2).float()
    x = torch.cat([values.float(), ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), tensor([65520, 3.4e38])])
    model = export(lambda x: x.to(dtype).float(), (x,), target="openvino")
    assert "Cast" not in op_types(model)
    assert_close_to_eager(Runner(model)([x]), x.to(dtype).float(), 0)
    assert torch.equal(Runner(model)([x])[0].nan_to_num(), x.to(dtype).float().nan_to_num())


def test_integer_division_keeps_its_low_bits():
    def divisions(a, b):
        return a // b, a % b, a.fmod(b)

    need("openvino")
    a = torch.randint(-(2**31) + 512, 2**31 - 512, (4096,), dtype=torch.int32)
    b = (randn(4096) * 10 ** torch.linspace(0, 8, 4096)).int() | 1
    assert_matches(Runner(export(divisions, (a, b), target="openvino"), "openvino")([a, b]), divisions(a, b))


def test_stock_translations_hold_without_the_optimiser(target):
    def fn(x):
        return x.amax(1), torch.isclose(x, x + 1e-3), x.logit(0.1), F.glu(x), x.addcmul(x, x, value=2)

    x = torch.rand(3, 4)
    model = export(fn, (x,), optimize=False, only=["optimizer", "rounding"], target=target)
    assert_matches(Runner(model)([x]), fn(x), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_a_value_is_still_there_after_a_test_for_nan_or_infinity(target, dtype):
    need(target)
    x = SPECIAL[SPECIAL.abs() != 3e38].repeat(4).to(dtype)
    for test in (torch.isnan, torch.isinf, torch.isposinf, torch.isfinite):

        def fn(x, test=test):
            return torch.where(test(y := x + x), 3, y)

        model = export(fn, (x,), target=target)
        assert not op_types(model) & {"IsInf", "IsNaN"}
        assert_close_to_eager(Runner(model, target)([x]), fn(x), 0)


@pytest.mark.parametrize("shapes", [((3, 40), (3, 1)), ((3, 1), (40,)), ((3, 40), ())], ids=str)
@pytest.mark.parametrize("fn", [torch.atan2, torch.floor_divide, torch.nextafter], ids=lambda fn: fn.__name__)
def test_long_formulas_compile_with_a_broadcast_operand(fn, shapes):
    need("openvino")
    args = tuple(map(randn, shapes))
    model = export(fn, args, target="openvino")
    for provider in ("openvino", CPU):
        assert_close_to_eager(Runner(model, provider)(args), fn(*args), 0)


def test_a_norms_scale_is_still_computed_once_a_row():
    def norm(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    assert "Where" not in op_types(export(norm, (randn(3, 40),), target="openvino"))


def joined(x):
    both = torch.cat([x, 2 * x])
    return both.abs() + both, torch.stack([x[0], x[1]])[None][0].abs(), both


def far_from_zero(x):
    rows = torch.stack([x * 100, x - 300, x - math.inf, x / (x > 0)])
    return rows.logsumexp(1), rows.logsumexp(-1, keepdim=True), rows[:2].logsumexp((0, 1))


def antialiased(image):
    return [F.interpolate(image, (3, 7), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]


def broadcast_products(a, b):
    equations = "bij,bjk->bik", "...ij,...jk->...ik", "bij,bjk->"
    return *(torch.einsum(equation, a, b) for equation in equations), torch.einsum("bij,bij->b", a, a[..., :1])


SIGNED = tensor([1, -2, 3, -0.5, -1])


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (joined, (SIGNED,)),
        (joined, (SIGNED.int(),)),
        (lambda x: x.cumprod(0), (SIGNED,)),
        (lambda x: torch.cat([x, x]).half().float() + torch.cat([x, x]), (SIGNED,)),
        (far_from_zero, (SIGNED,)),
        (antialiased, (randn(1, 2, 10, 20),)),
        (lambda x: (torch.hstack([x, x]), torch.vstack([x, x]), torch.dstack([x, x])), (SIGNED,)),
        (lambda x, at: F.grid_sample(x, at, align_corners=True), (randn(1, 2, 3, 4, 5), randn(1, 2, 2, 2, 3))),
        (broadcast_products, (randn(4, 2, 3), randn(1, 3, 2))),
    ],
    ids=["abs", "integer-abs", "cumprod", "rounding", "logsumexp", "antialias", "stacks", "volume", "einsum"],
)
def test_what_the_runtimes_own_ops_get_wrong(target, fn, args):
    need(target)
    model = export(fn, args, target=target, opset=20)
    for provider in (target, CPU):
        assert_close_to_eager(Runner(model, provider)(args), fn(*args), 0)


def test_an_empty_constant_is_not_taken_for_a_number(target):
    def fn(x):
        return torch.maximum(x, torch.zeros(0)).exp()

    assert Runner(export(fn, (x := randn(0),), target=target))([x])[0].shape == (0,)


@pytest.mark.parametrize("dynamic", [None, ({2: ANY, 3: ANY},)], ids=["static", "dynamic"])
def test_no_window_starts_in_the_padding(dynamic):
    def pools(x):
        options = {"kernel_size": (3, 2), "stride": (3, 2), "padding": 1, "ceil_mode": True}
        means = (F.avg_pool2d(x, count_include_pad=counted, **options) for counted in (False, True))
        return F.max_pool2d(x, **options), *F.max_pool2d(x, return_indices=True, **options), *means

    need("openvino")
    model = export(pools, (randn(1, 2, 5, 7),), dynamic, target="openvino")
    for provider in ("openvino", CPU):
        for x in (randn(1, 2, 5, 7), *[randn(1, 2, 6, 8), randn(1, 2, 8, 9)] * bool(dynamic)):
            assert_close_to_eager(Runner(model, provider)([x]), pools(x), 0)
