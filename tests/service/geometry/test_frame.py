"""The chain fit and the spacings of one frame."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.config.chain import Chain
from service.geometry.photo import ScaleEstimate, fit_photo
from service.geometry.photo_run import find_photo_run
from service.geometry.problems import UnmeasurableError
from service.geometry.run import find_run
from service.geometry.spacing import compute_spacings
from service.geometry.types import PlanePins
from tests.support.rig import create_plane_pins

ROLLER = Chain("roller", 100.0, 22.0)
OFFSET = Chain("offset", 100.0)


def accumulate_mm(*spacings):
    """Returns the positions in mm of pins with these `spacings`."""
    return np.append(0, np.cumsum(spacings))


def measure_run(pins, chain=ROLLER):
    pins = pins if isinstance(pins, PlanePins) else create_plane_pins(pins)
    return compute_spacings(find_run(pins, chain), pins, chain, 0.004)


@given(
    wear=st.floats(0, 5),
    scale=st.floats(0.987, 1.013),
    angle=st.floats(-np.pi, np.pi),
    order=st.integers(3, 12).flatmap(lambda pins: st.permutations(range(pins))),
    first=st.integers(0, 1),
)
def test_sway_heat_direction_and_order_do_not_change_roller_wear(wear, scale, angle, order, first):
    along = (
        accumulate_mm(*(100 + 2 * wear * ((np.arange(len(order) - 1) + first) % 2)))[list(order)]
        * scale
    )
    pins = create_plane_pins(along * np.cos(angle), along * np.sin(angle))
    assert measure_run(pins).elongation_pct == pytest.approx(wear, abs=1e-6)


def test_offset_chain_has_no_scale_reference_and_a_wider_u():
    offset = measure_run(accumulate_mm(*[102] * 6), OFFSET)
    roller = measure_run(accumulate_mm(*[100, 104] * 3))
    assert offset.elongation_pct == pytest.approx(2) == roller.elongation_pct
    assert offset.correction_pct is None
    assert offset.u_pct > 0.4 > roller.u_pct


def test_a_photo_with_noisy_and_missed_pins_is_not_read_as_broken():
    pins = create_plane_pins(
        230 * np.array([0, 1, 3, 4, 5, 7]), sigma=np.array([1, 1, 2.6, 1, 1, 1]), diameter=60
    )
    spacings = fit_photo(find_photo_run(pins), pins, 100, (2000, 2000)).spacings
    assert spacings.elongation_pct == pytest.approx(0, abs=0.01)
    with pytest.raises(UnmeasurableError, match="joints are broken"):
        find_photo_run(create_plane_pins(accumulate_mm(100, 135, 100, 135, 100, 100, 100, 100)))


def measure_uncalibrated(pins, outer_parity=None):
    return fit_photo(find_photo_run(pins), pins, 100, (800, 800), outer_parity).spacings


@pytest.mark.parametrize("joint", [106, 112, 135])
@pytest.mark.parametrize("index", [1, 3, 5])
def test_a_bad_joint_in_a_photo_is_not_spread_over_its_neighbours(joint, index):
    expected_mm = np.array([100, 103.1, 100, 103.1, 100, 103.1, 100])
    expected_mm[index] = joint
    assert measure_uncalibrated(create_plane_pins(accumulate_mm(*expected_mm))).mm == pytest.approx(
        expected_mm, abs=0.2
    )


@pytest.mark.parametrize("tilt", [-0.3, 0.15, 0.3])
def test_missed_pins_in_perspective_are_no_bad_joint_whatever_the_pins_sizes_suggest(tilt):
    along = np.delete(np.linspace(-1, 1, 13), [3, 8])
    pins = create_plane_pins(400 * along / (1 + tilt * along), diameter=15)
    result = measure_uncalibrated(pins)
    assert result.pitches.max() == 2 and result.mm / result.pitches == pytest.approx(100, abs=0.5)


def test_straight_segment_of_a_photo_is_measured_but_part_of_a_sag_is_not():
    def create_bent_run(angles_rad):
        steps = np.resize([100, 102], len(angles_rad)) * np.exp(1j * np.cumsum(angles_rad))
        points = np.append(0, steps.cumsum())
        return create_plane_pins(points.real, points.imag)

    before_a_sprocket = measure_uncalibrated(create_bent_run([0] * 6 + [0.05, 0.08, 0.1, 0.2]))
    assert before_a_sprocket.elongation_pct == pytest.approx(1, abs=0.05)
    with pytest.raises(UnmeasurableError, match="curved"):
        measure_uncalibrated(create_bent_run([0.015] * 10))


def test_noise_in_a_photo_of_a_new_chain_is_not_taken_for_wear():
    rng = np.random.default_rng(0)
    noisy = [
        create_plane_pins(accumulate_mm(*[100] * 6) + rng.normal(0, 0.4, 7), sigma=0.4)
        for _ in range(100)
    ]
    pct, u_pct = np.transpose(
        [(result.elongation_pct, result.u_pct) for result in map(measure_uncalibrated, noisy)]
    )
    assert np.median(pct) < 0.05 and (pct <= u_pct).mean() > 0.93


def test_two_pins_give_a_spacing_and_no_elongation():
    result = measure_run(accumulate_mm(103))
    assert (result.mm.tolist(), result.elongation_pct) == ([103], None)


def test_a_missed_pin_is_two_pitches_not_wear():
    result = measure_run(accumulate_mm(100, 102, 202, 100, 102))
    assert result.pitches.tolist() == [1, 1, 2, 1, 1]
    assert result.elongation_pct == pytest.approx(1)


def test_bolts_on_the_plates_and_beside_the_run_are_left_out():
    chain = accumulate_mm(100, 102, 100, 102, 100)
    pins = create_plane_pins([*chain, 50, 252, 454, 30, 130], [0] * 9 + [80, 80])
    assert find_run(pins, ROLLER).pins.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_bolt_is_not_taken_for_a_missed_end_pin():
    assert find_run(
        create_plane_pins([*accumulate_mm(100, 102, 100), 454]), ROLLER
    ).pins.tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("joint", [108, 130, 150, 175])
def test_a_stretched_or_broken_joint_is_reported(joint):
    result = measure_run(accumulate_mm(100, 102, 100, joint, 100, 102))
    assert result.mm.tolist() == pytest.approx([100, 102, 100, joint, 100, 102])
    assert result.pitches.tolist() == [1] * 6


def test_a_cracked_outer_plate_is_not_a_scale_reference():
    result = measure_run(accumulate_mm(100, 102, 104, 102, 100, 102))
    assert result.outer.tolist() == [True, False, False, False, True, False]
    assert result.mm[2] == pytest.approx(104)


def test_a_cranked_link_flips_the_alternation_without_erasing_wear():
    spacings = [100, 103, 100, 103, 101.5, 100, 103, 100, 103]
    assert measure_run(accumulate_mm(*spacings)).mm.tolist() == pytest.approx(spacings)


@pytest.mark.parametrize(
    ("pins", "chain", "reason"),
    [
        (create_plane_pins([]), ROLLER, "no chain"),
        (create_plane_pins(accumulate_mm(*[102] * 5)), ROLLER, "outer links measure 102.00 mm"),
        (create_plane_pins(accumulate_mm(*[200] * 4)), ROLLER, "200.0 mm apart"),
        (create_plane_pins(accumulate_mm(*[50, 51] * 4)), ROLLER, "closer than the pitch"),
        (create_plane_pins(accumulate_mm(*[96] * 4)), OFFSET, "shorter than new"),
        (create_plane_pins(accumulate_mm(*[100] * 4), diameter=50), ROLLER, "50.0 mm across"),
        (create_plane_pins(accumulate_mm(*[100] * 4), sigma=3), ROLLER, "whole and clearly"),
        (
            create_plane_pins(accumulate_mm(*[100] * 6), 1.2 * np.arange(-3, 4) ** 2),
            ROLLER,
            "curved",
        ),
        (create_plane_pins(100.0 * np.arange(500)), ROLLER, "the limit is 400"),
    ],
)
def test_unmeasurable_pins_raise_with_the_reason(pins, chain, reason):
    with pytest.raises(UnmeasurableError, match=reason):
        measure_run(pins, chain)


@pytest.mark.parametrize("wear", [0.0, 1.5])
def test_u_is_a_95_percent_interval(wear):
    rng = np.random.default_rng(0)
    expected_mm = accumulate_mm(*[100, 100 + 2 * wear] * 3)
    results = [
        measure_run(create_plane_pins(expected_mm + rng.normal(0, 0.15, 7), sigma=0.15))
        for _ in range(400)
    ]
    assert (
        0.92
        < np.mean([abs(result.elongation_pct - wear) <= result.u_pct for result in results])
        < 0.995
    )
    assert (
        0.92
        < np.mean([np.abs(result.mm - np.diff(expected_mm)) <= result.u_mm for result in results])
        < 0.995
    )


@given(
    wear=st.floats(0.3, 4),
    tilt=st.floats(-0.3, 0.3),
    lens=st.floats(-0.02, 0.02),
    first=st.integers(0, 1),
)
def test_a_photo_is_measured_through_perspective_and_lens(wear, tilt, lens, first):
    along = accumulate_mm(*(100 + 2 * wear * ((np.arange(8) + first) % 2))) / 410 - 1
    depth = 1 + tilt * along
    x = 700 * along / depth * (1 + lens * (along / depth) ** 2)
    pins = create_plane_pins(x, 0.2 * x, sigma=0.2, diameter=38 / depth)
    result = fit_photo(find_photo_run(pins), pins, 100, (2000, 2000)).spacings
    assert abs(result.elongation_pct - wear) <= result.u_pct < 0.6


def test_scale_covariance_stays_positive_definite_over_a_long_video():
    scale = ScaleEstimate.create_prior()
    rng = np.random.default_rng(0)
    for _ in range(1000):
        pins = create_plane_pins(
            accumulate_mm(*[100, 102] * 4) + rng.normal(0, 0.1, 9) + rng.uniform(0, 200)
        )
        fit = fit_photo(find_photo_run(pins), pins, 100, (800, 800), 0, scale.add_drift())
        scale = fit.scale
        assert fit.spacings.elongation_pct == pytest.approx(1, abs=0.4)
    assert np.linalg.eigvalsh(scale.covariance).min() > 0
