"""Labels a recording automatically, using the chain's geometry to check the detector.

The detected pins predict the positions of the others. A pin becomes a label if its frame is valid
with it, and its links keep their lengths from frame to frame. The other joints of the run become
ignored regions, since their pins may be occluded. The plates between the pins are background.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from camera.frame import Frame, FrameLoader
from camera.sources.files import iter_frame_loaders
from models.detection.detector import OCCLUDED_SIGMA_RATIO, Detector
from models.detection.joint_fit import fit_rows_jointly
from models.detection.pins import Pins
from models.detection.refinement import Estimates, refine_ellipses
from models.geometry import ellipse
from models.geometry.pyramid import Pyramid
from models.training.sample import Sample
from service.config.line import LineConfig
from service.errors import SetupError
from service.geometry.types import Bools, Floats, Ints
from service.measurement.frame import measure_pins, project_to_plane, require_calibrated_size
from service.parallel import submit_in_order
from service.tracking.chain_map import ChainMap
from service.tracking.observation import Observation
from service.tracking.tracker import Tracker

_MAX_FRAMES = 600  # all frames are held in memory
_MIN_FRAMES = 5
_MIN_ANCHOR_SCORE = 0.5  # of a detection from which other pins are predicted
_START_OFFSET_RADII = 0.25  # from a predicted pin to each of the refiner's two initial estimates
_MAX_DISAGREEMENT_RADII = 0.08  # between the refiner's two results
_MIN_VISIBILITY = 0.97  # fraction of a label's rim inside the image
_MAX_POSITION_ERROR_PITCHES = 0.1
_MAX_SIZE_RATIO = 1.15  # between a pin's radius and the median one
_MAX_LENGTH_ERROR_PITCHES = 0.006  # between a link's length in one frame and its median
_PREDICTION_RANGE_PITCHES = 60  # on each side of the anchor pin


@dataclass(frozen=True)
class _RunAxis:
    """The line on the plane along which the pins of all frames lie. Points are `x + yj`."""

    origin_mm: complex
    direction: complex  # of unit length
    pin_radius_mm: float


@dataclass(frozen=True)
class _LabeledFrame:
    frame: Frame
    ellipses: Floats  # (n, 5): the measured or predicted pin of each joint in view, in order
    is_measured: Bools  # (n,)
    observation: Observation  # the pin indexes of its run refer to `ellipses[is_measured]`


def label_recording(directory: Path, line: LineConfig, detector: Detector) -> list[Sample]:
    """Returns a sample for each frame in `directory` in which the chain can be measured."""
    frame_loaders = list(islice(iter_frame_loaders(directory), _MAX_FRAMES + 1))
    if len(frame_loaders) > _MAX_FRAMES:
        raise SetupError(f"{directory} has over {_MAX_FRAMES} frames: record fewer a second")

    def detect_pins(load_frame: FrameLoader) -> tuple[Frame, Pins]:
        frame = load_frame()
        require_calibrated_size(frame, line)
        return frame, detector(frame.image)

    detections = [future.result() for future in submit_in_order(detect_pins, frame_loaders)]
    labeled_frames = []
    if axis := _fit_run_axis(detections, line):
        futures = submit_in_order(
            lambda pair: _label_frame(*pair, axis, line, detector), detections
        )
        labeled_frames = [labeled for future in futures if (labeled := future.result())]
    if len(labeled_frames) < _MIN_FRAMES:
        raise SetupError(
            f"the chain can be made out in only {len(labeled_frames)} frames of {directory}: record more, "
            "or label a few in Labelme first"
        )
    samples = []
    masks = _find_consistent_pins(labeled_frames, line)
    for labeled, is_label in zip(labeled_frames, masks, strict=True):
        labels = labeled.ellipses[is_label]
        ignored = labeled.ellipses[~is_label]
        samples.append(
            Sample(Pyramid(labeled.frame.image), labels, 0, ignored, labeled.frame.source)
        )
    return samples


def _fit_run_axis(detections: list[tuple[Frame, Pins]], line: LineConfig) -> _RunAxis | None:
    """Fits the axis to the frames that are measurable as detected. Returns None if none is."""
    runs = []
    for frame, pins in detections:
        observation = measure_pins(frame, pins, line).summary.observation
        if observation and observation.spacings:
            runs.append(project_to_plane(pins[observation.run.pins], line.calibration))
    if not runs:
        return None
    points_mm = np.concatenate([run.centers for run in runs]) @ (1, 1j)
    direction = np.exp(0.5j * np.angle(((points_mm - points_mm.mean()) ** 2).sum()))
    radius_mm = np.median(np.concatenate([run.diameters for run in runs])) / 2
    return _RunAxis(complex(points_mm.mean()), complex(direction), float(radius_mm))


def _label_frame(
    frame: Frame, pins: Pins, axis: _RunAxis, line: LineConfig, detector: Detector
) -> _LabeledFrame | None:
    """Refines the predicted pins. Returns None unless they give a valid measurement."""
    if (ellipses := _predict_ellipses(pins, axis, line)) is None:
        return None
    pyramid = Pyramid(frame.image)
    radii_px = ellipse.get_radii(ellipses)
    # Where there is no pin the refiner returns its input, so two different starts must converge.
    offsets_px = np.zeros_like(ellipses)
    offsets_px[:, :2] = _START_OFFSET_RADII * radii_px[:, None] * 0.7
    first, second = (
        refine_ellipses(
            detector.runtime.refiner, pyramid, ellipses + sign * offsets_px, 0.5, force=True
        )
        for sign in (1, -1)
    )
    disagreement_px = np.linalg.norm(first.ellipses[:, :2] - second.ellipses[:, :2], axis=1)
    is_measured = disagreement_px < _MAX_DISAGREEMENT_RADII * radii_px
    is_measured &= _has_expected_size(ellipse.get_radii(first.ellipses) / radii_px)
    is_measured &= ellipse.compute_visibility(first.ellipses, pyramid.size) > _MIN_VISIBILITY
    if is_measured.sum() < 3:
        return None
    is_measured &= first.sigma_radii < OCCLUDED_SIGMA_RATIO * np.median(
        first.sigma_radii[is_measured]
    )
    row_labels = np.zeros(is_measured.sum(), np.int64)
    measured = fit_rows_jointly(first[is_measured], row_labels, max(pyramid.size))
    summary = measure_pins(frame, _convert_to_pins(measured), line).summary
    if summary.problem or summary.observation is None:
        return None
    ellipses[is_measured] = measured.ellipses
    return _LabeledFrame(frame, ellipses, is_measured, summary.observation)


def _has_expected_size(size_ratios: Floats) -> Bools:
    return np.asarray(np.abs(np.log(size_ratios)) < np.log(_MAX_SIZE_RATIO))


def _predict_ellipses(pins: Pins, axis: _RunAxis, line: LineConfig) -> Floats | None:
    """Returns an ellipse (n, 5) for each joint in view, or None if none of `pins` is on `axis`."""
    calibration = line.calibration
    pitch_mm = line.chain.pitch_mm
    plane = project_to_plane(pins, calibration)
    # In pitches: the real part is along the axis, and the imaginary part across it.
    positions = (plane.centers @ (1, 1j) - axis.origin_mm) / axis.direction / pitch_mm
    is_on_axis = np.abs(positions.imag) < _MAX_POSITION_ERROR_PITCHES
    is_on_axis &= pins.score >= _MIN_ANCHOR_SCORE
    is_on_axis &= _has_expected_size(plane.diameters / (2 * axis.pin_radius_mm))
    if not len(positions := positions[is_on_axis]):
        return None
    # The anchor is the pin that is a whole number of pitches from the most others.
    distances = positions.real - positions.real[:, None]
    tolerances = _MAX_POSITION_ERROR_PITCHES + 0.03 * np.abs(distances)
    is_aligned = np.abs(distances - distances.round()) < tolerances
    anchor = int(is_aligned.sum(1).argmax())
    detected_joints = distances[anchor, is_aligned[anchor]].round()
    positions = positions[is_aligned[anchor]]
    order = detected_joints.argsort()
    joints = np.arange(-_PREDICTION_RANGE_PITCHES, _PREDICTION_RANGE_PITCHES + 1)
    offsets = positions.real - detected_joints
    along = joints + np.interp(joints, detected_joints[order], offsets[order])
    predicted = along + 1j * np.median(positions.imag)
    centers_mm = axis.origin_mm + predicted * axis.direction * pitch_mm
    # Far outside the image the lens model folds back, so the joints are selected on the plane.
    corners_px = np.array(calibration.image_size) * [[0, 0], [0, 1], [1, 0], [1, 1.0]]
    corners_mm = calibration.to_plane(corners_px) @ (1, 1j)
    limits = ((corners_mm - axis.origin_mm) / axis.direction).real / pitch_mm
    centers_mm = centers_mm[(along > np.nanmin(limits) - 0.5) & (along < np.nanmax(limits) + 0.5)]
    rims_mm = centers_mm[:, None] + axis.pin_radius_mm * np.exp(2j * np.pi * np.arange(12) / 12)
    fits = map(
        ellipse.fit_points, calibration.to_pixels(np.stack([rims_mm.real, rims_mm.imag], -1))
    )
    ellipses = np.reshape([fitted for fitted in fits if fitted is not None], (-1, 5))
    return np.asarray(ellipses[ellipse.compute_visibility(ellipses, calibration.image_size) > 0])


def _convert_to_pins(estimates: Estimates) -> Pins:
    ones = np.ones(len(estimates))
    sigma_px = estimates.sigma_radii * ellipse.get_radii(estimates.ellipses)
    return Pins(estimates.ellipses, ones, sigma_px, ones, np.zeros(len(estimates), np.int64))


def _find_consistent_pins(frames: list[_LabeledFrame], line: LineConfig) -> list[Bools]:
    """Returns for each frame a mask of the `ellipses` on its run whose links keep their lengths."""
    tracker = Tracker(line.chain, ChainMap(), line.calibration.center_mm, None)
    # For each span of the chain: the frame index, the two ellipse indexes and the length in mm.
    readings_by_span = defaultdict[object, list[tuple[int, Ints, float]]](list)
    masks = [np.zeros(len(labeled.ellipses), bool) for labeled in frames]
    for frame_index, labeled in enumerate(frames):
        update = tracker.update_tracks(labeled.observation, frame_index)
        measured_indexes = np.flatnonzero(labeled.is_measured)
        masks[frame_index][measured_indexes[labeled.observation.run.pins]] = True
        if (tracked := update.observation) and tracked.spacings and update.counts is not None:
            for index, count in enumerate(update.counts[:-1].tolist()):
                span = tracker.get_key(count), int(tracked.spacings.pitches[index])
                ends = measured_indexes[tracked.run.pins[index : index + 2]]
                readings_by_span[span].append((frame_index, ends, tracked.spacings.mm[index]))
    tolerance_mm = _MAX_LENGTH_ERROR_PITCHES * line.chain.pitch_mm
    for readings in readings_by_span.values():
        median_mm = np.median([length_mm for *_, length_mm in readings])
        for frame_index, ends, length_mm in readings:
            masks[frame_index][ends] &= abs(length_mm - median_mm) < tolerance_mm
    return masks
