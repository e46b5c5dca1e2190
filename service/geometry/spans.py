"""Apportions a spacing that spans hidden pins among its links."""

import numpy as np

from service.geometry.types import Floats, Ints


def estimate_longest_link(
    span_length: Floats | float, link_count: Ints | int, typical_length: float
) -> Floats:
    """Returns the length of one link of a span, if all its other links have `typical_length`.

    Assigning the whole excess to one link keeps a worn joint from being averaged away. The lengths
    share any one unit: millimetres, or percent over the nominal pitch.
    """
    return np.asarray(span_length - (link_count - 1) * typical_length)
