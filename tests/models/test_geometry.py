"""The ellipse coder, the ellipse distances and losses, and ellipse geometry."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.geometry import ellipse, polar
from models.networks import coder
from models.networks.losses import (
    compute_ellipse_loss,
    compute_gaussian_angle,
    compute_kl_divergence,
)

angles = st.floats(-math.pi / 2, math.pi / 2, exclude_min=True)


@st.composite
def draw_ellipse(draw):
    a = draw(st.floats(10, 60))
    x, y = draw(st.floats(-40, 40)), draw(st.floats(-40, 40))
    return np.array([[x, y, a, a * draw(st.floats(0.4, 1)), draw(angles)]])


def compute_distance(first, second):
    return compute_gaussian_angle(torch.tensor(first), torch.tensor(second)).item()


def is_same_ellipse(first, second):
    """Compares centres and second moments, because a circle has no angle."""
    shapes = [ellipse.to_axes(e)[0] @ ellipse.to_axes(e)[0].T for e in (first, second)]
    return np.allclose(first[:, :2], second[:, :2], atol=1e-6) and np.allclose(*shapes, atol=1e-4)


@given(draw_ellipse(), st.floats(-50, 50), st.floats(-50, 50), st.floats(1, 300), st.floats(1, 300))
def test_the_coder_round_trips_from_any_proposal(shape, x, y, width, height):
    box = torch.tensor([[x, y, x + width, y + height]], dtype=torch.float64)
    assert is_same_ellipse(
        coder.decode_ellipses(coder.encode_ellipses(torch.tensor(shape), box), box).numpy(), shape
    )


def test_encoded_visibility_of_full_and_partial_proposals():
    pin = torch.tensor([[0.0, 0, 30, 20, 0]] * 2)
    boxes = torch.tensor([[-30.0, -20, 30, 20], [0, -20, 30, 20]])
    visibility = 2 * coder.encode_ellipses(pin, boxes)[:, 5].exp() - 1
    assert visibility.tolist() == pytest.approx([1, 50 / math.hypot(60, 40)])
    assert coder.extend_boxes(boxes)[1].tolist() == [-10, -25, 40, 25]


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=6, max_size=6))
def test_any_offsets_decode_to_a_finite_ellipse(offsets):
    decoded = coder.decode_ellipses(torch.tensor([offsets]), torch.tensor([[0.0, 0, 40, 30]]))
    assert decoded.isfinite().all()
    assert (decoded[0, 2:4] > 0).all()


@given(draw_ellipse(), draw_ellipse())
def test_the_distance_is_zero_only_to_itself_and_symmetric(first, second):
    assert compute_distance(first, first) < 1e-6
    assert compute_distance(first, first + np.array([0.5, 0, 0, 0, 0])) > 1e-3
    assert compute_distance(first, second) == pytest.approx(
        compute_distance(second, first), abs=1e-7
    )


@given(draw_ellipse(), draw_ellipse(), draw_ellipse())
def test_distance_satisfies_triangle_inequality(first, second, third):
    assert (
        compute_distance(first, second)
        <= compute_distance(first, third) + compute_distance(third, second) + 1e-6
    )


@given(draw_ellipse(), draw_ellipse(), angles, st.floats(0.1, 10), st.floats(-500, 500))
def test_the_distance_is_unchanged_by_a_similarity(first, second, angle, scale, shift):
    matrix = scale * np.array(
        [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    )
    transformed = [
        ellipse.apply_affine(e, matrix, np.array([shift, -shift])) for e in (first, second)
    ]
    assert compute_distance(*transformed) == pytest.approx(
        compute_distance(first, second), abs=1e-5
    )


@given(draw_ellipse(), draw_ellipse())
def test_the_distances_equal_their_matrix_forms(first, second):
    p, q = (np.linalg.inv(ellipse.to_axes(e)[0] @ ellipse.to_axes(e)[0].T) for e in (first, second))
    d = (first - second)[0, :2]
    det = np.linalg.det
    cosine = (
        4
        * np.sqrt(det(p) * det(q))
        / det(p + q)
        * np.exp(-d @ p @ np.linalg.inv(p + q) @ q @ d / 2)
    )
    assert math.cos(compute_distance(first, second)) == pytest.approx(cosine, abs=1e-9)
    divergence = (np.trace(q @ np.linalg.inv(p)) + d @ q @ d - 2 + np.log(det(p) / det(q))) / 2
    assert compute_kl_divergence(torch.tensor(first), torch.tensor(second)).item() == pytest.approx(
        divergence, abs=1e-9
    )


@pytest.mark.parametrize("kind", ["combined", "gaussian", "kld", "smooth-l1"])
def test_a_loss_has_a_bounded_gradient_at_the_truth_wraps_the_angle_and_trains_visibility(kind):
    box = torch.tensor([[0.0, 0, 40, 60]])
    truth = torch.tensor([[20.0, 30, 30, 20, math.radians(89)]])
    offsets = coder.encode_ellipses(truth, box).requires_grad_()
    compute_ellipse_loss(kind, offsets, box, truth).backward()
    assert offsets.grad.abs().max() < 10
    rotated = coder.encode_ellipses(truth * torch.tensor([1, 1, 1, 1, -1]), box)
    assert compute_ellipse_loss(kind, rotated, box, truth) < 0.05
    same_shape = offsets.detach() + torch.tensor(
        [0, 0, math.log(0.5), math.log(0.5), 0, math.log(0.75)]
    )
    assert compute_ellipse_loss(kind, same_shape, box, truth) > 0.2


@given(draw_ellipse(), st.integers(5, 30))
def test_a_fit_recovers_the_ellipse_from_its_rim(shape, point_count):
    assert is_same_ellipse(
        ellipse.fit_points(ellipse.sample_rims(shape, point_count)[0])[None], shape
    )


def test_points_on_a_line_fit_no_ellipse():
    assert ellipse.fit_points(np.arange(12.0).reshape(6, 2)) is None


@given(draw_ellipse(), draw_ellipse())
def test_corrections_round_trip(estimate, truth):
    assert is_same_ellipse(
        polar.apply_corrections(estimate, polar.encode_corrections(estimate, truth)), truth
    )


def test_iou_and_visibility_are_area_ratios():
    circles = np.array(
        [[-0.5, 50, 20, 20, 0], [-0.5, 50, 10, 10, 0], [-0.5, -0.5, 10, 10, 0], [50, 50, 9, 9, 0]]
    )
    assert ellipse.compute_iou(circles[:1], circles)[0] == pytest.approx([1, 0.25, 0, 0], abs=1e-3)
    assert ellipse.compute_visibility(circles, (100, 100)) == pytest.approx(
        [0.5, 0.5, 0.25, 1], abs=1e-3
    )
