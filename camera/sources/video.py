"""Reads frames from a video file. FFmpeg detects the format and supplies the timestamps."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange
from av.video.stream import VideoStream

from camera.errors import InputError
from camera.frame import Frame, FrameLoader, Image
from camera.sources.images import require_size
from camera.sources.mjpeg import is_mjpeg
from camera.sources.truncation import LastPacketValidator, ends_in_mid_transport_packet

# Playlist and script formats are excluded, because they make FFmpeg open other files and hosts.
_CONTAINER_FORMATS = (
    "asf,avi,dhav,flv,h264,hevc,matroska,mjpeg,mov,mpeg,mpegts,mxf,ogg,yuv4mpegpipe"
)
# An intact file may be shorter than its declared duration by the sum of these two tolerances.
_DURATION_TOLERANCE_FRAMES = 1.5
_DURATION_TOLERANCE_S = 0.05
_DEFAULT_FPS = 25
_LUMA_BLACK = 16
_LUMA_GAIN = 255 / 219  # from the limited range of video to the full one
_SEEK_MARGIN_S = 2  # some containers seek to a position after the requested time


def to_gray_image(frame: av.VideoFrame, pixel_aspect: float) -> Image:
    """Returns the grayscale image, deinterlaced, with square pixels and rotated for display.

    `pixel_aspect` is the width of a stored pixel over its height.
    """
    image = _extract_luma(frame)
    if frame.interlaced_frame:  # the two fields were exposed at different times
        image = image[::2]
    size = _get_display_size(frame, pixel_aspect)
    if image.shape[::-1] != size:
        image = np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_CUBIC), np.uint8)
    return np.ascontiguousarray(np.rot90(image, round(frame.rotation / 90)))


def _extract_luma(frame: av.VideoFrame) -> Image:
    """Expands the most common format's range in OpenCV, which is three times as fast as FFmpeg."""
    if frame.format.name != "yuv420p" or frame.color_range == ColorRange.JPEG:
        return np.asarray(frame.reformat(format="gray", threads=1).to_ndarray(), np.uint8)
    plane = frame.planes[0]
    luma = np.frombuffer(plane, np.uint8).reshape(frame.height, plane.line_size)[:, : frame.width]
    return np.asarray(cv2.addWeighted(luma, _LUMA_GAIN, luma, 0, -_LUMA_BLACK * _LUMA_GAIN))


def _get_display_size(frame: av.VideoFrame, pixel_aspect: float) -> tuple[int, int]:
    """Returns the width and height in square pixels. Neither shrinks, so no detail is lost."""
    return round(frame.width * max(pixel_aspect, 1)), round(frame.height / min(pixel_aspect, 1))


def get_pixel_aspect(stream: VideoStream) -> float:
    return float(stream.sample_aspect_ratio or 1)


class VideoRecording:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """`name` replaces the path in error messages and in `Frame.source`."""
        self._path = path
        self._name = name or str(path)
        self.progress = 0.0  # fraction of the file's bytes that has been read

    def __iter__(self) -> Iterator[FrameLoader]:
        with self._open_container() as container:
            number = -1
            file_size = self._path.stat().st_size
            pixel_aspect = get_pixel_aspect(container.streams.video[0])
            frames = self._decode_frames(container)
            for number, (frame, timestamp_s, byte_offset) in enumerate(frames):
                self.progress = max(self.progress, byte_offset / file_size)
                yield partial(self._create_frame, frame, pixel_aspect, number, timestamp_s)
            if number < 0:
                raise InputError(f"{self._name} is damaged: none of its frames can be read")

    def read_frame(self, number: int, timestamp_s: float | None) -> Frame:
        """Reads a frame again: by seeking to `timestamp_s` if possible, or else by decoding from
        the start up to frame `number`."""
        with suppress(av.FFmpegError), self._open_container() as container:
            stream = container.streams.video[0]
            if timestamp_s is not None and stream.time_base and container.format.name != "avi":
                container.seek(
                    int(max(timestamp_s - _SEEK_MARGIN_S, 0) / stream.time_base), stream=stream
                )
                for frame in container.decode(stream):
                    if frame.time == timestamp_s and not frame.is_corrupt:
                        return self._create_frame(
                            frame, get_pixel_aspect(stream), number, timestamp_s
                        )
        return next(load_frame for index, load_frame in enumerate(self) if index == number)()

    def _open_container(self) -> InputContainer:
        options = {"format_whitelist": _CONTAINER_FORMATS, "protocol_whitelist": "file"}
        try:
            # By its name or its first JPEG, FFmpeg would take a dump for an image.
            input_format = "mjpeg" if is_mjpeg(self._path) else None
            container = av.open(f"file:{self._path}", "r", input_format, container_options=options)
        except av.FFmpegError as error:
            raise InputError(f"{self._name} is not an image or a video, or is damaged") from error
        if not container.streams.video:
            container.close()
            raise InputError(f"{self._name} contains no video stream")
        return container

    def _create_frame(
        self, frame: av.VideoFrame, pixel_aspect: float, number: int, timestamp_s: float | None
    ) -> Frame:
        image = to_gray_image(frame, pixel_aspect)
        return Frame(image, f"{self._name}#{number}", number, timestamp_s)

    def _read_packets(self, container: InputContainer) -> Iterator[tuple["av.Packet[Any]", bool]]:
        """Yields the packets of all streams, each with whether it is the truncated end of the
        video. Video packets are delayed by one, so that a truncated one is never decoded."""
        stream = container.streams.video[0]
        validator = LastPacketValidator(stream, container.format.name)
        previous: av.Packet[Any] | None = None
        flush_packets = []
        for packet in container.demux():
            if packet.stream_index != stream.index:
                yield packet, False
            elif not packet.size:
                flush_packets.append(packet)
            else:
                if previous is not None:
                    yield previous, False
                validator.add_packet(previous := packet)
        if previous is not None:
            is_cut = container.format.name == "mpegts" and ends_in_mid_transport_packet(self._path)
            yield previous, is_cut or validator.is_truncated()
        yield from ((packet, False) for packet in flush_packets[-1:])

    def _decode_frames(
        self, container: InputContainer
    ) -> Iterator[tuple[av.VideoFrame, float | None, int]]:
        """Yields each frame, its timestamp in seconds and its byte offset in the file.

        Raises `InputError` if the file is corrupt or truncated.
        """
        stream = container.streams.video[0]
        frame_count = 0
        start_s = end_s = 0.0  # the time range of the packets of all streams
        if not stream.cctx:
            raise InputError(f"{self._name} is in a format that cannot be decoded: save it as MP4")
        require_size(self._name, stream.cctx.width, stream.cctx.height)
        stream.cctx.thread_count = 1
        fps = float(stream.average_rate or _DEFAULT_FPS)
        is_avi = container.format.name == "avi"
        has_timestamps = container.format.name != "mjpeg"  # FFmpeg assumes 25 frames/s
        timestamp_s: float | None = None
        error_prefix = f"{self._name} is damaged"
        try:
            for packet, is_truncated in self._read_packets(container):
                packet_time = packet.dts if packet.pts is None else packet.pts
                if packet_time is not None and packet.time_base:
                    packet_end = packet_time + (packet.duration or 0)
                    start_s = min(start_s, float(packet_time * packet.time_base))
                    end_s = max(end_s, float(packet_end * packet.time_base))
                if packet.stream_index != stream.index:
                    continue
                if is_truncated:
                    raise InputError(f"{error_prefix} after frame {frame_count}: copy it again")
                try:
                    frames = stream.decode(packet)
                except av.InvalidDataError:
                    if frame_count:
                        raise
                    continue  # a recorder's file may start between two keyframes
                if frame_count and (packet.is_corrupt or any(frame.is_corrupt for frame in frames)):
                    raise InputError(f"{error_prefix} after frame {frame_count}: copy it again")
                for frame in (frame for frame in frames if not frame.is_corrupt):
                    require_size(self._name, *_get_display_size(frame, get_pixel_aspect(stream)))
                    timestamp_s = (
                        _get_avi_timestamp(frame, timestamp_s, fps) if is_avi else frame.time
                    )
                    yield frame, timestamp_s if has_timestamps else None, packet.pos or 0
                    frame_count += 1
        except av.FFmpegError as error:
            raise InputError(f"{error_prefix} after frame {frame_count}: copy it again") from error
        # `container.duration` is that of the longest track. For a truncated AVI file FFmpeg reduces
        # it to match the file size, so the header's frame count is used.
        declared_duration_s = (
            stream.frames / fps if is_avi else (container.duration or 0) / av.time_base
        )
        if container.format.name.startswith("matroska"):
            # Matroska's duration includes the audio encoder's delay, whose timestamps are negative.
            declared_duration_s += start_s
        tolerance_s = _DURATION_TOLERANCE_S + _DURATION_TOLERANCE_FRAMES / fps
        if frame_count and end_s < declared_duration_s - tolerance_s:
            raise InputError(
                f"{error_prefix}: it ends after {end_s:.1f} of {declared_duration_s:.1f} s"
            )


def _get_avi_timestamp(frame: av.VideoFrame, previous_s: float | None, fps: float) -> float:
    """Returns the timestamp in seconds. AVI stores only decoding timestamps, and none for the last
    few frames, whose timestamps are extrapolated from `previous_s`."""
    if frame.dts is None or not frame.time_base:
        return (previous_s or 0) + 1 / fps
    return float(frame.dts * frame.time_base)
