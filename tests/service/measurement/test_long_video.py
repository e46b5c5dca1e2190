"""A hand-held video of many laps is read only until every link is known."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from camera.frame import Frame
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from service.config.catalogue import NamedChain
from service.config.handheld import HandheldConfig
from service.measurement.survey import survey_files
from tests.support.images import SEED

LINK_COUNT = 14
LAP_FRAMES = 19


class LoopRecording(SimpleNamespace):
    """Plays `images` for `lap_count` laps, and counts the frames that were requested."""

    progress = 0.0
    read_count = 0

    def __iter__(self):
        for number in range(self.lap_count * len(self.images)):
            self.read_count += 1
            yield partial(self.read_frame, number, None)

    def read_frame(self, number, timestamp_s):
        return Frame(self.images[number % len(self.images)], "loop", number)


def test_later_laps_are_not_read_and_would_change_nothing(detector, monkeypatch):
    camera = create_virtual_camera((768, 160), 900, 4.2)
    chain = RunningChain(LoopConfig("roller", 25.4, 7.9, LINK_COUNT, SEED), camera)
    travels = np.linspace(0, LINK_COUNT, LAP_FRAMES, endpoint=False)
    images = [chain.render_at_travel(travel).image for travel in travels]

    def survey_laps(lap_count):
        recording = LoopRecording(images=images, lap_count=lap_count)
        config = HandheldConfig(NamedChain(25.4))
        return survey_files(recording, detector, config, lambda _: None).result, recording

    survey, recording = survey_laps(1000)
    assert 3 * LAP_FRAMES < recording.read_count < 6 * LAP_FRAMES
    assert any(note.startswith("only the first") for note in survey.notes)
    monkeypatch.setattr("service.measurement.recording._ENOUGH_PASSES", 100)
    whole, recording = survey_laps(7)
    assert (recording.read_count, whole.notes) == (7 * LAP_FRAMES, [])
    assert (survey.loop_links, survey.verdict) == (LINK_COUNT, whole.verdict)
    assert survey.elongation_pct == pytest.approx(whole.elongation_pct, abs=0.01)
    lengths_mm = [[link.pitch_mm for link in result.links] for result in (survey, whole)]
    assert lengths_mm[0] == pytest.approx(lengths_mm[1], abs=0.02)
