"""A line at pin level: true pins with noise go through the real gauge, tracker and alarms."""

import math
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import cv2
import numpy as np

from camera.simulation.raster.scene import create_virtual_camera
from service.alarms.lifecycle import AlarmManager
from service.config.line import LineConfig
from service.config.line_file import LineFile
from service.geometry.plates import DESCRIPTOR_SIZE, Plates, reverse_descriptors
from service.geometry.problems import Problem
from service.geometry.types import PlanePins
from service.inspection.config import InspectionConfig
from service.inspection.pipeline import InspectionPipeline
from service.inspection.state import InspectionState
from service.measurement.observation import measure_chain
from service.measurement.thumbnail import create_thumbnail, is_thumbnail_due
from service.rules.frame_summary import FrameSummary
from service.runtime.snapshot import Snapshot
from service.storage.checkpoints import decode_state, encode_state
from service.tracking.matching import quantize_descriptors

PITCH = 100.0
FPS = 10
TOP_SPEED = 0.4 * PITCH * FPS
SIGMA_MM = 0.08  # 0.25 px at 300 px a pitch
CALIBRATION = create_virtual_camera((2048, 2048), 1450, 3)


def create_plane_pins(along, across=0.0, sigma=SIGMA_MM, diameter=22.0):
    along = np.asarray(along, float)
    same = np.ones(len(along))
    return PlanePins(np.column_stack([along, across * same]), diameter * same, sigma * same, same)


def create_worn_spacings(links, elongation_pct, rng, kind="roller", unevenness=0.2):
    share = np.ones(links) if kind == "offset" else 2.0 * (np.arange(links) % 2)
    return PITCH * (1 + share * elongation_pct / 100 * rng.normal(1, unevenness, links))


class Rig:
    def __init__(
        self,
        spacings,
        seed=0,
        view=6.0,
        missed=0.0,
        sway=0.0,
        marks=0.0,
        clearance=0.4,
        eccentricity=0.25,
        **chain,
    ):
        """`spacings` are the links' lengths before the factory's deviations, which keep their mean.

        `clearance` shortens the outer links and lengthens the inner ones, and `eccentricity` is the
        sigma of a head's offset from its axis, both in mm. With `marks` 0 the plates tell nothing;
        at 1 they are as distinct as on rendered chains.
        """
        self.spacings = np.array(spacings, float)
        self.rng = np.random.default_rng(seed)
        self.view, self.missed, self.sway = view, missed, sway
        chain_table = {
            "kind": "roller",
            "pitch_mm": PITCH,
            "links": len(spacings),
            "max_speed_mm_s": TOP_SPEED,
        }
        tables = {
            "chain": chain_table | chain,
            "calibration": {"file": "none"},
            "camera": {"source": "genicam"},
        }
        self.line = LineConfig("rig", LineFile.model_validate(tables), CALIBRATION)
        # Dirt shifts a pin the same way in every frame; the rest of its error is new each time.
        self.dirt = self.rng.normal(0, SIGMA_MM * 0.4**0.5, max(len(spacings), 4096))
        self._factory_rng = np.random.default_rng((seed, 2))
        self.clearance, self.eccentricity = clearance, eccentricity
        self.dirt += self._factory_rng.normal(0, eccentricity, len(self.dirt))
        # A length tolerance moves a hole, and so changes two links in opposite ways.
        self._hole_errors = self._factory_rng.normal(0, eccentricity / 10, len(self.dirt) + 1)
        self._wall = cv2.GaussianBlur(self._factory_rng.normal(110, 150, (96, 256)), (0, 0), 2)
        self.camera_pose = np.eye(3)  # of the wall in the image; None if that is featureless
        self._entry_id = 0
        self.tones = np.zeros(len(self.dirt))
        self.marks, self._descriptor_rng = marks, np.random.default_rng((seed, 1))
        self.descriptors = self.create_descriptors(len(spacings))
        self._common = self.create_descriptors(4).reshape(
            2, 2, -1
        )  # by parity: a descriptor, and its change across the view
        self.true_kind = chain.get("kind", "roller")
        self.is_reversed = False  # the calibration's axes point the other way
        self.hidden = set()
        self.across = 0.0
        self.sag = 0.0
        self.scale = 1.0  # over 1 where the chain runs nearer to the camera
        self.slack = 0.0  # millimetres by which each link is closed up
        self.lifted = {}  # millimetres by pin
        self.others = []  # detections that are not of this run, as (x, y)
        self.covered = None  # a `ProblemKind`: why the frames show no chain
        self.running = None  # what the PLC says, if anything
        self.position = self.rng.uniform(0, len(spacings))
        self.frame = 0
        self.now_s = 0.0
        self.alarms, self.raised, self.laps = AlarmManager([], 1), [], []
        self.state = InspectionState()
        self.pipeline = self._create_pipeline()
        self.changes = []
        self.true_links = []  # of the newest frame's spacings
        self.true_links_by_key = {}  # link ID -> the true links that were filed under it
        self.serials = np.arange(
            len(self.descriptors)
        )  # a true link keeps its own through a splice
        self._links_of = {}

    @property
    def tracker(self):
        return self.pipeline.tracker

    @property
    def true_spacings(self):
        """The lengths between the pins' axes, under tension."""
        links = len(self.spacings)
        signs = (2 * (np.arange(links) % 2) - 1) * (self.true_kind == "roller")
        return self.spacings + self.clearance * signs + np.diff(self._hole_errors[: links + 1])

    @property
    def true_pct(self):
        return 100 * (self.true_spacings.mean() / PITCH - 1)

    def knock_camera(self, scale):
        """Moves the camera so that the chain looks `scale` times as large. The wall is further off."""
        self.scale *= scale
        if self.camera_pose is not None:
            angle, *shift = self._factory_rng.normal(0, 40 * abs(scale - 1), 3)
            move = cv2.getRotationMatrix2D((128, 48), angle, scale**0.7)
            move[:, 2] += shift
            self.camera_pose = np.vstack([move, [0, 0, 1]]) @ self.camera_pose

    def _capture_thumbnail(self):
        if self.camera_pose is None or not is_thumbnail_due(self.line.chain.kind, self.frame):
            return None
        image = cv2.warpAffine(
            self._wall, self.camera_pose[:2], (256, 96), borderMode=cv2.BORDER_REFLECT
        )
        image[32:64] = np.roll(self._wall[:32], round(40 * self.position), 1)  # the chain
        light = self._factory_rng.uniform(0.8, 1.2)
        return create_thumbnail((light * image).clip(0, 255).astype("u1"))

    @property
    def ok(self):
        return bool(self.get_signals().ok)

    def get_signals(self):
        return self.get_snapshot().compute_signals(self.now_s)

    def get_snapshot(self):
        return Snapshot(self.line, self.pipeline.get_status(), self.alarms.current)

    @property
    def reason(self):
        return self.get_snapshot().get_not_ok_reason(self.now_s)

    def list_active_alarms(self, kind=None):
        return [a for a in self.alarms.current if a.active and kind in (None, a.kind)]

    def _create_pipeline(self):
        return InspectionPipeline(InspectionConfig.from_line(self.line), self.state, self.alarms)

    def restart_line(self):
        self.state = decode_state(encode_state(self.state))
        self.pipeline = self._create_pipeline()
        self.true_links_by_key = {
            key: links for key, links in self.true_links_by_key.items() if isinstance(key, int)
        }

    def replace_calibration(self, turned):
        self.is_reversed, plane = turned, self.line.calibrated
        self.line = replace(self.line, calibrated=replace(plane, rvec=plane.rvec + 0.001))
        self.restart_line()

    def fill_chain_map(self):
        """Fills the chain map as some laps would, for a chain that is too long to run."""
        chain_map, links = self.state.chain_map, len(self.spacings)
        chain_map.reset_links(links)
        (
            chain_map.previous_values["mm"],
            chain_map.previous_values["u_mm"],
            chain_map.previous_values["samples"],
        ) = (
            self.true_spacings * PITCH / (PITCH - self.clearance * (self.true_kind == "roller"))
            + np.diff(self.dirt[np.arange(links + 1) % links]),
            0.15,
            9,
        )
        chain_map.descriptors = quantize_descriptors(0.8 * self.descriptors[:links])
        chain_map.direction, chain_map.net_travel_pitches, chain_map.recognition_rate = (
            (1.0, 0.0),
            -200.0,
            0.85,
        )
        chain_map.is_complete = chain_map.is_length_confirmed = True
        self.restart_line()

    def apply_work(self, work):
        self._entry_id += 1
        return self.pipeline.work.apply_work(work, self._entry_id)

    def run_chain(self, pitches, speed=0.3):
        for _ in range(round(abs(pitches) / speed)):
            self.process_frame(np.sign(pitches) * speed)

    def process_frame(self, pitches, blind=False):
        self.position, self.frame, self.now_s = (
            self.position + pitches,
            self.frame + 1,
            self.now_s + 1 / FPS,
        )
        if self.running is not None:
            self.pipeline.watchdog.set_running(self.running, self.now_s)
        frame = None if blind else self.capture_frame()
        wall_time = datetime.fromtimestamp(self.now_s, UTC)
        _, update, changes = self.pipeline.process_frame(frame, self.now_s, wall_time)
        self.laps += update.laps
        self._record_true_links(update)
        self.changes += changes
        self.raised += [change.alarm for change in changes if change.action == "raised"]
        return frame

    def capture_frame(self):
        if self.covered:
            return FrameSummary(Problem(self.covered))
        links, rng, half = len(self.spacings), self.rng, int(self.view / 2) + 5
        numbers = np.arange(int(self.position) - half, int(self.position) + half + 1)
        lengths = (self.true_spacings - self.slack)[numbers[:-1] % links]
        lifts = np.array([self.lifted.get(number, 0.0) for number in (numbers % links).tolist()])
        all_along = np.append(0, np.cumsum(np.sqrt(lengths**2 - np.diff(lifts) ** 2)))
        all_along -= np.interp(self.position, numbers, all_along)
        all_along *= self.scale + self.sway * np.sin(self.now_s * 1.7)
        seen = (np.abs(all_along) < self.view * PITCH / 2) & (
            rng.random(len(numbers)) >= self.missed
        )
        seen &= [number not in self.hidden for number in (numbers % links).tolist()]
        along = all_along[seen] + self.dirt[numbers[seen] % links]
        along += rng.normal(0, SIGMA_MM * 0.6**0.5, len(along))
        across = self.across + self.sag * (along / PITCH) ** 2 + lifts[seen]
        sign = -1 if self.is_reversed else 1
        others = np.reshape(self.others, (-1, 2))
        pins = create_plane_pins(
            np.append(sign * along, others[:, 0]), np.append(across, others[:, 1])
        )

        def get_plates(run):
            middles = sign * np.interp(
                np.arange(run.pitch_offsets[-1]) + 0.5, run.pitch_offsets, run.along_mm
            )
            true = numbers[np.searchsorted(all_along, middles) - 1] % links
            self.true_links = true[run.pitch_offsets[:-1]].tolist()
            self._links_of[self.frame] = np.split(self.serials[true], run.pitch_offsets[1:-1])
            self._links_of.pop(self.frame - 2000, None)
            return self._create_plates(true, middles)

        frame = measure_chain(pins, self.line, get_plates, self.frame, self.now_s)
        return frame if frame.problem else replace(frame, thumbnail=self._capture_thumbnail())

    def create_descriptors(self, links):
        return self._descriptor_rng.normal(0, DESCRIPTOR_SIZE**-0.5, (links, DESCRIPTOR_SIZE))

    def _create_plates(self, true, along):
        """What all links show at a position outweighs a link's own marks, as in real images."""
        rng, inner = self._descriptor_rng, true % 2 * (self.true_kind == "roller")
        shared = self._common[inner * bool(self.marks)]
        angle = along[:, None] / (4 * PITCH)
        descriptors = np.cos(angle) * shared[:, 0] + np.sin(angle) * shared[:, 1]
        descriptors += self.marks * self.descriptors[true] + rng.uniform(
            0.2, 0.6
        ) * self.create_descriptors(len(true))
        descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
        contrast = 0.45 * (self.marks > 0 and self.true_kind == "roller")
        outerness = contrast * (1 - 2 * inner) + rng.normal(0, 0.08, len(true))
        tones = self.tones[true] + rng.normal(0, 0.04, len(true))
        return Plates(
            (reverse_descriptors(descriptors)[::-1] if self.is_reversed else descriptors).astype(
                "f4"
            ),
            tones,
            outerness,
            None,
        )

    def replace_links(self, first, removed, added):
        """Replaces `removed` links by `added` new ones, without recording the work."""
        links, self.position = len(self.spacings), self.position % len(self.spacings)

        def splice_array(old, new):
            return np.concatenate([old[:first], new, old[first + removed : links]])

        self.spacings = splice_array(self.spacings, np.full(added, PITCH))
        self.dirt = splice_array(self.dirt, self._factory_rng.normal(0, self.eccentricity, added))
        self.descriptors = splice_array(self.descriptors, self.create_descriptors(added))
        self.serials = splice_array(self.serials, self.serials.max() + 1 + np.arange(added))
        self.position += (added - removed) * (self.position > first)

    def get_true_link(self, number):
        """Returns the index of the true link that has this number now."""
        sign = 1 if (self.tracker.direction[0] > 0) != self.is_reversed else -1
        return math.floor(self.position + sign * (number + 0.5 - self.tracker.position)) % len(
            self.spacings
        )

    def get_link_number(self, true):
        return next(n for n in range(len(self.state.chain_map)) if self.get_true_link(n) == true)

    def _record_true_links(self, update):
        """Records which true link each reading came from, under the key that it was given."""
        for key, reading in update.closed_passes:
            if reading.has_spacing and (spacings := self._links_of.get(reading.frame_number)):
                self.true_links_by_key.setdefault(key, []).append(
                    set(spacings[reading.spacing_index].tolist())
                )
        for old, new in update.key_changes:
            if old in self.true_links_by_key:
                self.true_links_by_key.setdefault(new, []).extend(self.true_links_by_key.pop(old))

    def count_misfiled(self):
        """Counts the readings under a link's ID that came from another link than the rest."""
        wrong = 0
        for key, readings in self.true_links_by_key.items():
            if isinstance(key, int):
                true = Counter(link for links in readings for link in links).most_common(1)[0][0]
                wrong += sum(true not in links for links in readings)
        return wrong
