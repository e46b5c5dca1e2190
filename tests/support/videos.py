"""Writes videos in the formats of phones and recorders, and serves them over RTSP."""

import os
import subprocess
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain

FAILED_LINK = 7
_MILLISECOND = Fraction(1, 1000)


def write_video(file, images, times_ms=None, audio_s=0, rotation=0, title="", **options):
    """Encodes grayscale `images` at 30 frames/s, or at the timestamps `times_ms`. Returns `file`.

    `audio_s` adds a silent audio track of that length. `rotation` is the display rotation in
    degrees. `title` is stored in the container's and the stream's metadata. `options` are the
    container's.
    """
    container_format = options.pop("format", None)
    with av.open(str(file), "w", container_format, options) as container:
        stream = container.add_stream("libx264", 30, {"crf": "16", "preset": "veryfast", "g": "12"})
        if title:
            container.metadata["title"] = stream.metadata["title"] = title
        stream.cctx.height, stream.cctx.width = np.rot90(images[0], -rotation // 90).shape
        if times_ms is not None:
            stream.time_base = stream.cctx.time_base = _MILLISECOND
        if rotation:
            stream.set_display_rotation(rotation)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_s else None
        for index, image in enumerate(images):
            rotated = np.ascontiguousarray(np.rot90(image, -rotation // 90))
            frame = av.VideoFrame.from_ndarray(rotated, "gray")
            if times_ms is not None:
                frame.pts = int(times_ms[index])
                frame.time_base = _MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = np.zeros((1, int(8000 * audio_s)), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate = 8000
            frame.pts = 0
            container.mux([*audio.encode(frame), *audio.encode()])
    return file


def trim_video(file, output_file, frame_count):
    """Copies `file` without its first `frame_count` frames, using an edit list as phones do."""
    with av.open(str(file)) as source, av.open(str(output_file), "w") as target:
        stream = target.add_stream_from_template(video := source.streams.video[0])
        offset_ticks = int(frame_count / video.average_rate / video.time_base)
        for packet in source.demux(video):
            if packet.dts is not None:
                packet.pts = packet.pts - offset_ticks
                packet.dts = packet.dts - offset_ticks
                packet.stream = stream
                target.mux(packet)
    return output_file


def simulate_camera_shake(images):
    """Returns `images` with a random walk of translation, rotation and zoom applied."""
    rng = np.random.default_rng(0)
    pose = np.zeros(4)
    warped = []
    for image in images:
        pose = 0.9 * pose + rng.normal(0, (0.4, 0.008, 3, 3))
        size = image.shape[::-1]
        matrix = cv2.getRotationMatrix2D(np.divide(size, 2), pose[0], 1.03 + pose[1])
        matrix[:, 2] += pose[2:]
        warped.append(cv2.warpAffine(image, matrix, size, flags=cv2.INTER_CUBIC))
    return warped


def write_loop_video(file):
    """Writes an oblique, hand-held video of a 20-link ANSI 80 chain with one failed joint.

    Returns the true link lengths (links,) in mm.
    """
    camera = create_virtual_camera((960, 360), 900, 5.2, 0.03, 0.1 + 0.25j, barrel=0.08)
    chain = RunningChain(LoopConfig("roller", 25.4, 7.9, 20, 1, elongation_pct=1.0), camera)
    chain.failed_link = FAILED_LINK
    write_video(
        file,
        simulate_camera_shake([chain.render_at_travel(0.8 * step).image for step in range(40)]),
    )
    return chain.get_spacings_mm(0)


@contextmanager
def serve_rtsp(file, port):
    """Serves the H.264 `file` in real time at rtsp://127.0.0.1:`port`/chain."""
    command = [
        "/usr/bin/python3",
        "-I",
        Path(__file__).with_name("rtsp_server.py"),
        file,
        str(port),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            if not server.stdout.readline():
                assert not os.environ.get("CI")
                pytest.skip("GStreamer's RTSP server is not installed")
            yield
        finally:
            server.kill()
