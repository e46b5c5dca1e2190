"""Removes from each link's descriptor what all links show at that view position.

Plate edges, lettering and shadows are the same on every link, and change with the view position.
They would make any two links at one position match. The model keeps the descriptors of the last
links in each bin, and projects their principal components out of a new descriptor.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from service.geometry.types import Bools, Floats
from service.tracking.parameters import Appearance

_MIN_EIGENVALUE = 1e-4  # avoids a division by zero where there are fewer links than components


class _Sample(NamedTuple):
    frame_number: int
    descriptor: Floats


def _to_bins(view_positions: Floats) -> list[int]:
    return list(np.floor(view_positions * Appearance.BINS_PER_PITCH).astype(int).tolist())


class BackgroundModel:
    """In its methods, row `i` of the arrays is the link with the count `first_count + i`."""

    def __init__(self) -> None:
        self._bins = defaultdict[int, dict[int, _Sample]](dict)  # by bin and by count

    def add_links(
        self, descriptors: Floats, view_positions: Floats, first_count: int, frame_number: int
    ) -> None:
        for row, bin_index in enumerate(_to_bins(view_positions)):
            links = self._bins[bin_index]
            links[first_count + row] = _Sample(frame_number, descriptors[row])
            if len(links) > Appearance.BACKGROUND_WINDOW:
                del links[next(iter(links))]

    def shift_counts(self, shift: int) -> None:
        for bin_index, links in self._bins.items():
            self._bins[bin_index] = {count + shift: links[count] for count in links}

    def subtract_background(
        self, descriptors: Floats, view_positions: Floats, first_count: int, frame_number: int
    ) -> tuple[Floats, Bools]:
        """Returns the normalized residuals, and for each whether its background was known.

        Until enough other links have passed a position, a link's neighbours in the frame stand in
        for them. Such a residual must not be stored, since it still matches others from that
        position. `first_count` may assume that the chain has moved less than half a pitch.
        """
        shape = len(descriptors), Appearance.BACKGROUND_WINDOW, descriptors.shape[1]
        samples = np.zeros(shape, np.float32)
        has_background = np.zeros(len(descriptors), bool)
        for row, bin_index in enumerate(_to_bins(view_positions)):
            count = first_count + row
            links: dict[int, _Sample] = {}
            for step in 2, -2, 1, -1, 0:  # nearer bins override further ones
                links |= self._bins.get(bin_index + step, {})
            # A warm-up has added this very frame, under counts that differ on a fast chain.
            links = {
                other: sample
                for other, sample in links.items()
                if other != count and sample.frame_number != frame_number
            }
            # On a short loop, distant counts include this very link, so take the nearest.
            nearest = sorted([(abs(other - count), other) for other in links])
            others = [
                links[other].descriptor for _, other in nearest[: Appearance.BACKGROUND_WINDOW]
            ]
            has_enough = len(others) >= Appearance.BACKGROUND_COMPONENTS
            has_background[row] = has_enough or len({other % 2 for other in links}) == 2
            if not has_enough:
                others += [*descriptors[max(row - 2, 0) : row], *descriptors[row + 1 : row + 3]]
            if others:
                samples[row, : len(others)] = others
        # The Gram matrices are much smaller than the covariances, and give the same components.
        eigenvalues, weights = np.linalg.eigh(samples @ samples.transpose(0, 2, 1))
        weights = weights / np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))[:, None]
        components = weights[..., -Appearance.BACKGROUND_COMPONENTS :].transpose(0, 2, 1) @ samples
        residuals = descriptors - ((components @ descriptors[..., None]) * components).sum(1)
        squared_norms = (residuals**2).sum(1, keepdims=True) + Appearance.FAINT_RESIDUAL_NORM**2
        return residuals / np.sqrt(squared_norms), has_background
