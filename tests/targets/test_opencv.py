"""`target="opencv"`, beyond the table of cases."""

import pytest
import torch
from torch import randn

from tests.harness import ANY, export, op_types
from tests.targets import opencv


@pytest.fixture
def on_opencv():
    return lambda fn, *args: opencv.runner(export(fn, args, target="opencv"))(args)[0]


def chain(a, b):
    a, b = a.bfloat16(), b.bfloat16()
    return ((a * b + a) * b - a).float()


def test_every_tie_and_its_neighbours_round_as_in_eager(on_opencv):
    def rounded(x):
        return x.bfloat16().float()

    bits = (torch.arange(2**16) << 16)[:, None] + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = bits.to(torch.int32).view(torch.float32)
    x = x[(x.abs() >= torch.finfo().tiny) | (x == 0)]  # OpenCV takes a subnormal for zero.
    assert torch.equal(on_opencv(rounded, x), rounded(x))


def test_bfloat16_arithmetic(on_opencv):
    args = randn(2, 4096)
    assert torch.equal(on_opencv(chain, *args), chain(*args))


@pytest.mark.parametrize("rows", [1, 3, 16, 256])
def test_many_updates_to_few_rows(on_opencv, rows):
    def accumulate(x, index, updates):
        return x.index_add(0, index, updates)

    args = torch.zeros(rows, 128), torch.randint(rows, (20_000,)), torch.randint(9, (20_000, 128)).float()
    assert torch.equal(on_opencv(accumulate, *args), accumulate(*args))


@pytest.mark.parametrize("lengths", [[30] * 4000, [3] * 4001, [300] * 26, [200] + [3] * 3000, [300], [5, 300]], ids=len)
@pytest.mark.parametrize("weighted", [False, True])
def test_long_or_many_bags(on_opencv, lengths, weighted):
    def bags(table, indices, offsets, weights=None):
        return torch.nn.functional.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)

    args = (
        torch.randint(9, (100, 64)).float(),
        torch.randint(100, (sum(lengths),)),
        torch.tensor([0, *lengths[:-1]]).cumsum(0),
    )
    args += (torch.randint(9, args[1].shape).float(),) * weighted
    assert torch.equal(on_opencv(bags, *args), bags(*args))


def test_a_scatter_that_could_lose_updates_is_refused():
    args = torch.zeros(4), torch.randint(4, (9,)), torch.ones(9)
    with pytest.raises(ValueError, match="can lose updates in a reducing scatter"):
        export(lambda x, i, u: x.scatter_add(0, i, u), args, (None, {0: ANY}, {0: ANY}), target="opencv")


def test_the_default_file_does_no_work_on_ties():
    assert op_types(export(chain, tuple(randn(2, 8)))) == {"Add", "Cast", "Mul", "Sub"}
