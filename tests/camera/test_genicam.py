"""Tests the GenICam source through harvesters and two real producers that simulate cameras."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files
from itertools import cycle

import numpy as np
import pytest

from camera.errors import InputError
from camera.genicam.configuration import CameraSettings
from camera.genicam.pixel_formats import to_gray
from camera.genicam.producers import find_producers, import_harvesters
from camera.genicam.source import GenICamSource
from tests.support.serving import wait_until

pytestmark = pytest.mark.live

VIKY = files("genicam") / "viky.cti"
MONO_SERIAL = "SN_InterfaceA_0"


class SimulatedTime:
    """A replacement for the `time` module whose clock advances only in `sleep`."""

    def __init__(self):
        self.now_s = 1000.0

    def monotonic(self):
        return self.now_s

    def sleep(self, duration_s):
        time.sleep(duration_s)
        self.now_s += duration_s


@contextmanager
def open_camera(should_deliver=lambda: True, **settings):
    """Yields a `GenICamSource`, and a function that reads its next frame on one worker thread."""
    camera = GenICamSource(CameraSettings(**settings), should_deliver)
    with ThreadPoolExecutor(1) as thread:
        try:
            yield camera, lambda: wait_until(lambda: thread.submit(camera.read_frame, 0.2).result())
        finally:
            thread.submit(camera.close).result()


def test_region_is_applied(tlsimu):
    with open_camera(producer=tlsimu, serial=MONO_SERIAL, region=[0, 0, 640, 480]) as (_, read):
        first = read()
        second = read()
    assert (first.image.shape, first.image.dtype) == ((480, 640), np.uint8)
    assert second.number > first.number


@pytest.mark.parametrize(
    ("name", "bits"), [("Mono8", 8), ("Mono10p", 10), ("Mono12Packed", 12), ("Mono16", 16)]
)
def test_high_bit_depth_keeps_top_bits_and_drops_row_padding(name, bits):
    """Neither producer sends these formats, so the input is given as harvesters unpacks it."""
    pixels = np.array([0, 100, 255, 7] * 2, np.uint16) << (bits - 8)
    assert to_gray(pixels, 3, 2, name).tolist() == [[0, 100, 255]] * 2


def test_frame_outlives_its_buffer_and_software_trigger_gives_one_frame(tlsimu):
    with open_camera(producer=tlsimu, serial=MONO_SERIAL, trigger="Software") as (camera, read):
        first = read()
        snapshot = first.image.copy()
        numbers = [read().number for _ in range(12)]
    assert snapshot.any()
    assert np.array_equal(first.image, snapshot)
    assert np.diff(numbers).tolist() == [1] * 11
    assert camera.dropped == 0


def test_unreliable_queue_count_is_not_queried_again(tlsimu, monkeypatch):
    queries = []
    queue_count = property(lambda _: queries.append(1) or 0)
    monkeypatch.setattr(
        "harvesters.core.DataStream.num_awaiting_delivery", queue_count, raising=False
    )
    with open_camera(producer=tlsimu, serial=MONO_SERIAL) as (_, read):
        first = read()
        query_count = len(queries)
        assert read().number > first.number
    assert len(queries) == query_count > 0


def test_skipped_frames_count_as_dropped_and_leave_number_gaps(tlsimu):
    delivery_pattern = cycle([True, False, False])
    with open_camera(
        delivery_pattern.__next__, producer=tlsimu, serial=MONO_SERIAL, trigger="Software"
    ) as (
        camera,
        read,
    ):
        numbers = [read().number for _ in range(4)]
    assert (np.diff(numbers).tolist(), camera.dropped) == ([3, 3, 3], 6)


def test_buffer_overflow_counts_as_dropped():
    with open_camera(producer=VIKY, serial="0", fps=30) as (camera, read):
        numbers = [read().number]

        def pause_and_read():
            time.sleep(0.5)  # longer than the 8 buffers last at 30 frames/s
            numbers.extend(read().number for _ in range(12))
            return camera.dropped

        wait_until(pause_and_read)
    assert camera.dropped == numbers[-1] - numbers[0] - (len(numbers) - 1) > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "several cameras found: set camera.serial to one of SN_"),
        ({"serial": "nobody"}, "no camera has the serial nobody"),
        ({"serial": MONO_SERIAL, "exposure_us": 500.0}, "no ExposureTime"),
        ({"serial": MONO_SERIAL, "region": [0, 0, 9000, 480]}, "refuses Width = 9000"),
        ({"serial": "SN_InterfaceA_1"}, "sends RGB8"),
    ],
)
def test_invalid_setting_is_named_in_the_error(tlsimu, settings, message):
    with (
        open_camera(producer=tlsimu, **settings) as (_, read),
        pytest.raises(InputError, match=message),
    ):
        read()


def test_producers_come_from_the_environment(tlsimu, monkeypatch):
    monkeypatch.setenv("GENICAM_GENTL64_PATH", str(tlsimu.parent))
    assert find_producers(None) == [tlsimu]
    monkeypatch.delenv("GENICAM_GENTL64_PATH")
    with pytest.raises(InputError, match="no GenTL producer"):
        find_producers(None)


@pytest.mark.parametrize("order", ["RGGB", "GRBG", "GBRG", "BGGR"])
def test_bayer_conversion_follows_genicam_color_order(order):
    red = np.tile(np.reshape([4080 * (color == "R") for color in order], (2, 2)), (4, 4)).astype(
        np.uint16
    )
    assert to_gray(red.ravel(), 8, 8, f"Bayer{order[:2]}12")[4, 4] == round(0.299 * 255)


def test_region_off_the_camera_increments_is_cropped_exactly(tlsimu):
    """TLSimu has no offset features, and its width increment is 4."""
    with open_camera(producer=tlsimu, serial=MONO_SERIAL, region=[3, 5, 634, 401]) as (_, read):
        assert read().image.shape == (401, 634)


def test_unsupported_frame_rate_is_reported(tlsimu):
    for settings, note in (
        (
            {"producer": tlsimu, "serial": MONO_SERIAL},
            "camera.fps has no effect: the camera has no",
        ),
        ({"producer": VIKY, "serial": "0"}, "AcquisitionFrameRate is 200, not 500"),
    ):
        with open_camera(**settings, fps=500) as (camera, read):
            read()
        assert note in camera.notes[0]


def test_unloadable_producer_does_not_affect_others(tlsimu, tmp_path, monkeypatch):
    (tmp_path / "a.cti").write_text("for another processor")
    monkeypatch.setenv("GENICAM_GENTL64_PATH", f"{tmp_path}{os.pathsep}{tlsimu.parent}")
    with open_camera(serial=MONO_SERIAL) as (_, read):
        assert read().image.size
    with open_camera(serial="7") as (_, read), pytest.raises(InputError, match=r"a\.cti cannot be"):
        read()


def test_only_the_remote_device_node_map_must_be_valid(tlsimu, monkeypatch):
    module = import_harvesters().Module
    retrieve = module._retrieve_file_path
    valid_ports = []

    def get_path_or_fail(*, port, **options):
        if port.name not in valid_ports:
            b"\xff".decode()
        return retrieve(port=port, **options)

    monkeypatch.setattr(module, "_retrieve_file_path", staticmethod(get_path_or_fail))
    with open_camera(producer=tlsimu, serial=MONO_SERIAL) as (_, read):
        with pytest.raises(InputError, match="the camera failed: 'utf-8'"):
            read()
        valid_ports.append("Device")
        assert read().image.size


@pytest.mark.parametrize("is_accurate", [False, True])
def test_camera_clock_is_used_only_if_accurate(tlsimu, monkeypatch, is_accurate):
    """TLSimu's own clock wraps every second. The host's clock is simulated, to skip the 4.5 s that
    validation takes."""
    host_time = SimulatedTime()
    monkeypatch.setattr("camera.genicam.source.time", host_time)
    if is_accurate:
        ticks = property(lambda _: round(host_time.now_s * 1e9))
        monkeypatch.setattr(import_harvesters().Buffer, "timestamp", ticks)
    with open_camera(producer=tlsimu, serial=MONO_SERIAL) as (camera, read):
        frames = [read()]
        while frames[-1].arrived_s < frames[0].arrived_s + 4.5:
            host_time.now_s += 0.25
            frames.append(replace(read(), image=None))
    assert camera.clock.uses_camera == is_accurate
    assert (np.diff([frame.timestamp_s for frame in frames]) > 0).all()
    assert (
        all(frame.timestamp_s == pytest.approx(frame.arrived_s) for frame in frames) or is_accurate
    )


@pytest.mark.parametrize(
    "settings", [{"pixel_format": "Mono10Packed"}, {"features": [{"PixelFormat": "Mono10Packed"}]}]
)
def test_format_with_unpacking_bug_is_replaced(tlsimu, settings):
    with open_camera(producer=tlsimu, serial=MONO_SERIAL, **settings) as (camera, read):
        read()
    assert camera.notes[0].startswith("PixelFormat is Mono8")


def test_format_with_unpacking_bug_is_rejected():
    with pytest.raises(InputError, match="sends Mono14p"):
        to_gray(np.zeros(4, np.uint16), 2, 2, "Mono14p")
