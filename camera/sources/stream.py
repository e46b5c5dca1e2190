"""An RTSP network camera or a V4L2 webcam as a frame source."""

import time
from collections.abc import Generator
from contextlib import closing

import av

from camera.errors import InputError
from camera.frame import Frame, Image
from camera.sources.video import get_pixel_aspect, to_gray_image
from camera.urls import redact_url, split_url

_STREAM_TIMEOUT_S = 3.0
_RTSP_OPTIONS = {
    "rtsp_transport": "tcp",
    "allowed_media_types": "video",
    "analyzeduration": "500000",
}
_WEBCAM_OPTIONS = {"input_format": "mjpeg", "video_size": "1920x1080"}  # or the nearest supported

# Yields each image (None if it is corrupt) and its timestamp in seconds (None if there is none).
_TimedImages = Generator[tuple[Image | None, float | None]]


class StreamSource:
    """A `FrameSource` for `rtsp://…` or `/dev/video…` that reconnects after every failure."""

    dropped = 0

    def __init__(self, address: str) -> None:
        # A `%` in a password may be an escape or a plain character: the camera decides.
        parts = split_url(address)
        self._addresses = [parts.encode_login(), parts.encode_login(is_literal=True)]
        self._name = redact_url(address)
        self._images: _TimedImages | None = None
        self._number = -1
        self.incomplete = 0
        # Converts stream time, which restarts on each connection, to the host's monotonic time.
        self._offset_s: float | None = None

    def read_frame(self, timeout_s: float) -> Frame | None:
        if self._images is None:
            self._images = _decode_stream(self._addresses[0])
            self._offset_s = None
        try:
            image, stream_time_s = next(self._images)
        except (av.FFmpegError, StopIteration) as error:
            self.close()
            if isinstance(error, av.HTTPUnauthorizedError):
                self._addresses.reverse()
            time.sleep(timeout_s)
            cause = getattr(error, "strerror", None) or "end of stream"
            cause = "timed out" if isinstance(error, av.ExitError) else cause.lower()
            raise InputError(f"{self._name} sends no frames: {cause}") from None
        self._number = self._number + 1
        timestamp_s = time.monotonic()
        if image is None:
            self.incomplete += 1
            return None
        if stream_time_s is not None:
            self._offset_s = (
                timestamp_s - stream_time_s if self._offset_s is None else self._offset_s
            )
            timestamp_s = stream_time_s + self._offset_s
        return Frame(image, f"{self._name}#{self._number}", self._number, timestamp_s)

    def close(self) -> None:
        if self._images:
            self._images.close()
        self._images = None


def _decode_stream(address: str) -> _TimedImages:
    input_format, options = (
        ("v4l2", _WEBCAM_OPTIONS) if address.startswith("/") else ("rtsp", _RTSP_OPTIONS)
    )
    with closing(
        av.open(address, format=input_format, options=options, timeout=_STREAM_TIMEOUT_S)
    ) as container:
        for stream in container.streams.video[:1]:
            pixel_aspect = get_pixel_aspect(stream)
            for packet in container.demux(stream):
                try:
                    frames = stream.decode(packet)
                except av.InvalidDataError:
                    yield None, None
                    continue
                for frame in frames:
                    image = None if frame.is_corrupt else to_gray_image(frame, pixel_aspect)
                    yield image, frame.time
