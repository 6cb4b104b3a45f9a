"""Geometry code as its authors wrote it."""

import pytest
import torch

from faithful_ops.diagnose.runtime import Runner
from tests.harness import as_outputs, computed_in, export, relative_error

pytestmark = pytest.mark.models


def assert_as_accurate_as_eager(fn, make, provider):
    """Exported for a batch of 2, and run on others. A solve's own error is its condition number times a rounding."""
    torch.manual_seed(0)
    example = make(2)
    run = Runner(export(fn, example, tuple({0: torch.export.Dim.AUTO} for _ in example)), provider)
    for args in (example, make(7)):
        eager, exact = as_outputs(fn(*args)), as_outputs(computed_in(torch.float64, fn)(*args))
        for got, theirs, right in zip(run(list(args)), eager, exact, strict=True):
            assert relative_error(got, right) <= max(4 * relative_error(theirs, right), 1e-6)


def corners(count):
    square = torch.tensor([[0.0, 0], [31, 0], [31, 23], [0, 23]])
    return square + 2 * torch.randn(count, 4, 2)


def test_kornia_warps_by_four_corners(provider):
    from kornia.geometry import get_perspective_transform, warp_perspective

    def warp(images, source, goal):
        homography = get_perspective_transform(source, goal)
        return homography, warp_perspective(images, homography, (16, 20))

    assert_as_accurate_as_eager(warp, lambda n: (torch.rand(n, 3, 24, 32), corners(n), corners(n)), provider)


@pytest.mark.parametrize("solver", ["lu", "svd"])
def test_kornia_fits_a_homography(solver, provider):
    from kornia.geometry import find_homography_dlt, transform_points

    def matches(count):
        points = 30 * torch.rand(count, 12, 2)
        homography = torch.eye(3) + torch.randn(count, 3, 3) * torch.tensor([[0.1], [0.1], [0.002]])
        return points, transform_points(homography, points) + 0.05 * torch.randn_like(points)

    assert_as_accurate_as_eager(lambda a, b: find_homography_dlt(a, b, solver=solver), matches, provider)


def kabsch(source, goal):
    """The rotation and shift that bring one cloud of points nearest to another."""
    source_centre, goal_centre = source.mean(-2, keepdim=True), goal.mean(-2, keepdim=True)
    u, _, vh = torch.linalg.svd((goal - goal_centre).mT @ (source - source_centre))
    signs = torch.ones_like(u[..., 0])
    signs[..., 2] = torch.det(u @ vh).sign()
    rotation = u @ torch.diag_embed(signs) @ vh
    return rotation, goal_centre - source_centre @ rotation.mT


def test_kabsch_alignment(provider):
    def clouds(count):
        source = torch.randn(count, 20, 3) * torch.tensor([3, 2, 1])
        source[0, :, 2] = 0  # A flat cloud has a singular value of zero.
        # Half of these are reflections, which the determinant's sign must undo.
        return source, source @ torch.linalg.qr(torch.randn(count, 3, 3)).Q * torch.randn(count, 1, 1).sign() + 5

    assert_as_accurate_as_eager(kabsch, clouds, provider)
