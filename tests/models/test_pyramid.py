import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from models.geometry.pyramid import Pyramid

POSITIONS = st.tuples(st.integers(0, 7), st.floats(-0.5, 1.5), st.floats(-0.5, 1.5))


@given(st.integers(1, 700), st.integers(1, 700), st.lists(POSITIONS, min_size=1, max_size=4))
def test_lazy_pyramid_matches_fully_built_pyramid(width, height, positions):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(height, width), dtype=np.uint8)
    eager = Pyramid(image)
    lazy = Pyramid(image)
    eager[7]
    for level, x, y in positions:
        centre = np.array([x * width, y * height]) / 2**level
        points = (centre + rng.uniform(-3, 3, (1, 8, 8, 2))).astype(np.float32)
        levels = np.array([level])
        assert np.array_equal(
            lazy.sample_points(levels, points), eager.sample_points(levels, points)
        )
    assert np.array_equal(lazy[2], eager[2])
