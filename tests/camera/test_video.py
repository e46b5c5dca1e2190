import json
from contextlib import closing, suppress
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from camera.errors import InputError
from camera.sources.files import iter_frame_loaders, open_recording
from camera.sources.images import encode_image, read_image
from camera.sources.replay import ReplaySource
from camera.sources.stream import StreamSource
from camera.sources.video import to_gray_image
from tests.support.serving import find_free_port, wait_until
from tests.support.videos import serve_rtsp, trim_video, write_video

_PANORAMA = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 60), np.uint8), (480, 96))
IMAGES = [np.ascontiguousarray(_PANORAMA[:, 3 * step : 3 * step + 160]) for step in range(100)]
VARIABLE_TIMES_MS = np.cumsum(np.resize([20, 33, 100, 33], 100)) - 20
OPTIONS_BY_FILENAME = {
    "faststart.mp4": {"movflags": "faststart"},
    "index last.MOV": {},
    "fragmented.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "uneven.mp4": {"times_ms": VARIABLE_TIMES_MS, "movflags": "faststart"},
    "uneven.mkv": {"times_ms": VARIABLE_TIMES_MS},
    "long audio.mp4": {"audio_s": 9},
    "long audio.mkv": {"audio_s": 9},
    "upright.mp4": {"rotation": -90},
    "00001.MTS": {"format": "mpegts", "mpegts_m2ts_mode": "1"},
    "recorder.ts": {},
    "old.avi": {},
    "no suffix: größe": {"format": "mp4"},
    "misnamed.jpg": {"format": "mp4"},
}


def read_frames(file):
    return [load_frame() for load_frame in iter_frame_loaders(file)]


def assert_frames_match(frames, images):
    errors = [
        cv2.absdiff(frame.image, image).mean() for frame, image in zip(frames, images, strict=True)
    ]
    assert max(errors) < 3


@pytest.mark.parametrize("name", OPTIONS_BY_FILENAME)
def test_every_container_gives_the_same_frames_and_timestamps(tmp_path, name):
    frames = read_frames(file := write_video(tmp_path / name, IMAGES, **OPTIONS_BY_FILENAME[name]))
    assert_frames_match(frames, IMAGES)
    times_ms = 1000 * np.array([frame.timestamp_s for frame in frames])
    expected_ms = OPTIONS_BY_FILENAME[name].get("times_ms", np.arange(100) * 1000 / 30)
    assert times_ms - times_ms[0] == pytest.approx(expected_ms, abs=1)
    assert_frames_match([open_recording(file).read_frame(77, frames[77].timestamp_s)], [IMAGES[77]])


@pytest.mark.parametrize("name", ["camera.mp4", "camera.mkv", "camera.avi"])
def test_metadata_that_is_not_utf8_is_ignored(tmp_path, name):
    file = write_video(tmp_path / name, IMAGES[:5], title="Foerderer")
    data = file.read_bytes()
    assert data.count(b"Foerderer") == 2  # the container's title and the stream's
    file.write_bytes(data.replace(b"Foerderer", "Förderer ".encode("latin-1")))
    assert_frames_match(read_frames(file), IMAGES[:5])


def test_edit_list_is_applied(tmp_path):
    original = write_video(tmp_path / "whole.mp4", IMAGES)
    assert_frames_match(
        read_frames(trim_video(original, tmp_path / "trimmed.mp4", 17)), IMAGES[17:]
    )


def test_leading_frames_before_first_keyframe_are_skipped(tmp_path):
    file = write_video(tmp_path / "recorder.ts", IMAGES)
    file.write_bytes(file.read_bytes()[188 * 30 :])
    frames = read_frames(file)
    assert 70 < len(frames) < 100
    assert_frames_match(frames, IMAGES[-len(frames) :])


@pytest.mark.parametrize(
    "name",
    [
        "faststart.mp4",
        "index last.MOV",
        "uneven.mp4",
        "uneven.mkv",
        "long audio.mkv",
        "old.avi",
        "recorder.ts",
    ],
)
def test_truncated_video_is_rejected(tmp_path, name):
    file = write_video(tmp_path / name, IMAGES, **OPTIONS_BY_FILENAME[name])
    file.write_bytes(file.read_bytes()[: int(0.92 * file.stat().st_size)])
    with pytest.raises(InputError, match=f"{name}.* damaged"):
        read_frames(file)


def encode_video(file, images, codec="libx264", pixel_aspect=1, rotation=0, **options):
    """Stores `images` as they are, with `pixel_aspect` and `rotation` as metadata."""
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, 30, {"crf": "14", "preset": "ultrafast"} | options)
        stream.cctx.height, stream.cctx.width = images[0].shape
        stream.cctx.sample_aspect_ratio = Fraction(pixel_aspect)
        if rotation:
            stream.set_display_rotation(rotation)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
        container.mux(stream.encode())
    return file


@pytest.mark.parametrize(
    ("name", "stored_size", "pixel_aspect", "rotation"),
    [
        ("half width.mp4", (80, 96), "2/1", 0),
        ("avchd.ts", (120, 96), "4/3", 0),
        ("half height.mkv", (160, 48), "1/2", 0),
        ("upright.mov", (72, 160), "4/3", -90),
    ],
)
def test_non_square_pixels_are_made_square(tmp_path, name, stored_size, pixel_aspect, rotation):
    stored = [cv2.resize(np.rot90(image, -rotation // 90), stored_size) for image in IMAGES[:5]]
    file = encode_video(tmp_path / name, stored, pixel_aspect=pixel_aspect, rotation=rotation)
    assert_frames_match(frames := read_frames(file), IMAGES[:5])
    assert_frames_match([open_recording(file).read_frame(3, frames[3].timestamp_s)], [IMAGES[3]])


@pytest.mark.parametrize("name", ["camera.ts", "camera.hevc"])
def test_truncated_hevc_stream_is_rejected_before_its_incomplete_frame(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 40, (8, 96, 160), np.uint8)
    images = [image // 2 + grain for image, grain in zip(IMAGES, noise, strict=False)]
    options = {"g": "6", "x265-params": "log-level=none:pools=none:info=0"}
    file = encode_video(tmp_path / name, images, "libx265", **options)
    complete_images = [frame.image for frame in read_frames(file)]
    assert len(complete_images) == 8
    data = file.read_bytes()
    with av.open(str(file)) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size]
    # A transport stream can also end within the first transport packet of a frame.
    sizes = [offset + 5 * 188 for offset in offsets[4:]] + [offsets[-1] + 100, len(data) - 188]
    for size in sizes:
        file.write_bytes(data[:size])
        with pytest.raises(InputError, match="damaged after frame"):
            for load_frame in iter_frame_loaders(file):
                image = load_frame().image
                assert any(np.array_equal(image, other) for other in complete_images)


HTTP_BOUNDARY = b"--frame\r\nContent-Type: image/jpeg\r\n\r\n"


@pytest.mark.parametrize(
    ("name", "prefix", "separator"),
    [
        ("dump.mjpeg", b"", b""),
        ("DUMP.JPG", b"", b"\0" * 3),
        ("http.MJPG", HTTP_BOUNDARY, b"\r\n" + HTTP_BOUNDARY),
        ("http without start", b"", b"\r\n" + HTTP_BOUNDARY),
    ],
    ids=["plain", "padded", "http", "http without start"],
)
def test_mjpeg_dump_is_a_video(tmp_path, name, prefix, separator):
    data = prefix + separator.join(encode_image(image, ".jpg") for image in IMAGES[:9])
    (file := tmp_path / name).write_bytes(data)
    assert_frames_match(frames := read_frames(file), IMAGES[:9])
    assert {frame.timestamp_s for frame in frames} == {None}
    assert_frames_match([open_recording(file).read_frame(7, None)], [IMAGES[7]])
    with pytest.raises(InputError, match=r"several frames|is not a"):
        read_image(data, name)
    file.write_bytes(data[:-500])
    with pytest.raises(InputError, match="damaged after frame 8"):
        read_frames(file)


FAST_IMAGES = IMAGES[::4][:12]


def repeat_images(counts):
    return list(np.repeat(FAST_IMAGES, np.resize(counts, len(FAST_IMAGES)), axis=0))


@pytest.mark.parametrize("counts", [[3], [3, 2], [1, 1, 1, 2], [12]], ids=str)
def test_repeated_frames_are_skipped_for_tracking(tmp_path, counts):
    # A keyframe within a series of repeats makes them differ by the compression's noise.
    images = repeat_images(counts)
    file = encode_video(tmp_path / "export.mp4", images, crf="18", g="5")
    recording = open_recording(file)
    frames = [load_frame() for load_frame in recording]
    assert_frames_match(frames, FAST_IMAGES)
    assert [frame.number for frame in frames] == list(range(12))
    assert frames[1].timestamp_s == pytest.approx(counts[0] / 30)
    assert_frames_match([recording.read_frame(7, None)], [FAST_IMAGES[7]])
    with closing(ReplaySource(file, 1000)) as source:
        assert_frames_match([source.read_frame(1) for _ in FAST_IMAGES], FAST_IMAGES)
    assert len(read_frames(file)) == len(images)


def test_repeated_frames_of_a_directory_are_skipped(tmp_path):
    for index, image in enumerate(repeat_images([2])):
        (tmp_path / f"{index}.png").write_bytes(encode_image(image, ".png"))
    assert_frames_match([load_frame() for load_frame in open_recording(tmp_path)], FAST_IMAGES)


@pytest.mark.parametrize(
    "images",
    [
        repeat_images([1] * 5 + [30] + [1] * 6),
        IMAGES[:1] * 5,
        [image // 16 for image in IMAGES[:20]],
    ],
    ids=["stop", "stationary", "dark"],
)
def test_frames_of_a_stationary_or_dark_chain_are_all_kept(tmp_path, images):
    recording = open_recording(encode_video(tmp_path / "chain.mp4", images))
    assert_frames_match([load_frame() for load_frame in recording], images)


def test_playlist_does_not_open_other_files(tmp_path):
    write_video(tmp_path / "other.mp4", IMAGES)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="not an image or a video"):
        read_frames(tmp_path / "list.mp4")


def test_video_over_side_limit_is_rejected(tmp_path):
    file = tmp_path / "thin.avi"
    writer = cv2.VideoWriter(str(file), cv2.VideoWriter.fourcc(*"FFV1"), 20, (40_000, 8), False)
    writer.write(np.zeros((8, 40_000), np.uint8))
    writer.release()
    with pytest.raises(InputError, match="32,000 pixels a side"):
        read_frames(file)


def test_rtsp_source_reconnects_and_hides_its_password(tmp_path, monkeypatch):
    monkeypatch.setattr("camera.sources.stream._STREAM_TIMEOUT_S", 120)  # for slow machines
    file = write_video(tmp_path / "camera.mp4", IMAGES)
    port = find_free_port()
    stream = StreamSource(f"rtsp://admin:secret@127.0.0.1:{port}/chain")
    frames = []
    for _ in range(2):
        with serve_rtsp(file, port):
            first_frames = [wait_until(lambda: stream.read_frame(0.01)) for _ in range(10)]
        frames += first_frames
        assert_frames_match(first_frames, IMAGES[:10])
        with pytest.raises(InputError, match=rf"^rtsp://127.0.0.1:{port} sends no frames"):
            for _ in IMAGES:
                stream.read_frame(0.01)
    assert np.diff([frame.timestamp_s for frame in frames[2:10]]) == pytest.approx(1 / 30, abs=1e-3)
    assert frames[10].timestamp_s > frames[0].timestamp_s and frames[10].number > frames[9].number
    assert "secret" not in frames[0].source


def test_rtsp_password_may_have_any_character(tmp_path, monkeypatch):
    monkeypatch.setattr("camera.sources.stream._STREAM_TIMEOUT_S", 120)
    passwords = {"reserved": "12#a/b?c=d@e:f +ü%", "escaped": "p@ss#", "literal": "100%ab"}
    monkeypatch.setenv("RTSP_PASSWORDS", json.dumps(passwords))
    port = find_free_port()
    with serve_rtsp(write_video(tmp_path / "camera.mp4", IMAGES[:24]), port):
        for user, password in (passwords | {"escaped": "p%40ss%23"}).items():
            with closing(
                StreamSource(f"rtsp://{user}:{password}@127.0.0.1:{port}/chain")
            ) as stream:
                if user == "literal":  # `%ab` is first tried as an escape
                    with suppress(InputError):
                        stream.read_frame(0.01)
                assert stream.read_frame(0.01).source == f"rtsp://127.0.0.1:{port}#0"
        with pytest.raises(InputError, match=rf"^rtsp://127.0.0.1:{port} sends no frames: .*401"):
            StreamSource(f"rtsp://reserved:wrong#one@127.0.0.1:{port}/chain").read_frame(0.01)


def test_non_square_pixels_of_a_stream_are_made_square(tmp_path, monkeypatch):
    monkeypatch.setattr("camera.sources.stream._STREAM_TIMEOUT_S", 120)
    stored = [cv2.resize(image, (120, 96)) for image in IMAGES[:24]]
    port = find_free_port()
    with (
        serve_rtsp(encode_video(tmp_path / "camera.mp4", stored, pixel_aspect="4/3"), port),
        closing(StreamSource(f"rtsp://admin:secret@127.0.0.1:{port}/chain")) as stream,
    ):
        assert_frames_match([wait_until(lambda: stream.read_frame(0.01))], IMAGES[:1])


def test_missing_webcam_error_names_the_device(tmp_path):
    with pytest.raises(InputError, match="video7 sends no frames"):
        StreamSource(str(tmp_path / "video7")).read_frame(0.01)


@pytest.mark.parametrize("color_range", [0, 1, 2], ids=["unspecified", "limited", "full"])
def test_gray_levels_are_those_of_ffmpeg(color_range):
    frame = av.VideoFrame(262, 6, "yuv420p")
    frame.planes[0].update(np.arange(frame.planes[0].buffer_size).astype(np.uint8))
    frame.color_range = color_range
    assert np.array_equal(to_gray_image(frame, 1), frame.reformat(format="gray").to_ndarray())
