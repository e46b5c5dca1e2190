import numpy as np
from PIL import Image

from service.training.line_charts import LineChart, save_charts


def test_curves_of_any_length_are_drawn_on_a_logarithmic_axis(tmp_path):
    curves = {"step": ([1, 1], [0.3, 0.7]), "empty": ([], []), "zero": ([0], [0.5])}
    chart = LineChart("x", "y", (0.1, 10), curves, is_logarithmic=True)
    save_charts([chart, chart], tmp_path / "charts.png")
    image = np.asarray(Image.open(tmp_path / "charts.png"))
    assert image.shape == (450, 1000, 3)
    first_curve_pixels = np.argwhere((image[:, 500:] == (0x1F, 0x77, 0xB4)).all(2))
    assert np.abs(first_curve_pixels.mean(0) - (220, 265)).max() < 2  # the center of the axes
