"""The wear of the stretch that one photo shows, and of its joints."""

import numpy as np

from service.geometry.spacing import Spacings
from service.geometry.spans import estimate_longest_link
from service.geometry.types import Bools, Floats, Ints


def compute_even_stretch_weights(pitch_offsets: Ints) -> Floats:
    """Returns the weights (stretches, n - 1) that turn the spacings of n pins into a mean pitch.

    A stretch is a longest one with an even link count, so it has as many inner links as outer ones.
    An odd run has two, which differ by a joint at either end. There must be three pins.
    """
    indexes = np.arange(len(pitch_offsets))
    parities = pitch_offsets % 2
    ends = np.array([indexes[parities == parity][[0, -1]] for parity in np.unique(parities)])
    link_counts = np.diff(pitch_offsets[ends], axis=1)
    is_inside = (indexes[:-1] >= ends[:, :1]) & (indexes[:-1] < ends[:, 1:])
    return np.asarray(is_inside[link_counts[:, 0] == link_counts.max()] / link_counts.max())


def compute_spread_pct(mm: Floats, pitches: Ints, pitch_mm: float) -> float:
    """Returns by how much either stretch's elongation differs from their mean. It adds to `u`."""
    weights = compute_even_stretch_weights(np.append(0, pitches.cumsum()))
    return 50 * float(np.ptp(weights @ mm)) / pitch_mm


def compute_joints(
    spacings: Spacings, own_mm: Floats, own_u_mm: Floats, pitch_mm: float
) -> tuple[Floats, Floats]:
    """Returns the wear in percent of each spacing's link with its shorter neighbor, and its `u`.

    `own_mm` and `own_u_mm` measure each spacing by itself; its neighbors are from `spacings`.
    """

    def to_link_pct(mm: Floats) -> Floats:
        span_pct: Floats = 100 * (mm / pitch_mm - spacings.pitches)
        return estimate_longest_link(span_pct, spacings.pitches, spacings.elongation_pct or 0)

    padded_pct: Floats = np.pad(to_link_pct(spacings.mm), 1, constant_values=np.inf)
    is_previous_shorter: Bools = padded_pct[:-2] < padded_pct[2:]
    steps: Ints = np.where(is_previous_shorter, -1, 1)
    partners: Ints = np.arange(len(own_mm)) + steps
    joint_pct: Floats = (to_link_pct(own_mm) + padded_pct[partners + 1]) / 2
    return joint_pct, 50 * np.hypot(own_u_mm, spacings.u_mm[partners]) / pitch_mm
