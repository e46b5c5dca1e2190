"""Compares the pins of two runtimes."""

import pytest

from models.runtime.gpu_validation import MAX_ERROR_PX


def assert_same_pins(actual, expected):
    assert actual.patch_id.tolist() == expected.patch_id.tolist()
    assert actual.ellipses[:, :4] == pytest.approx(expected.ellipses[:, :4], abs=MAX_ERROR_PX)
    assert actual.sigma_px == pytest.approx(expected.sigma_px, abs=MAX_ERROR_PX)
    assert actual.score == pytest.approx(expected.score, abs=0.01)
