"""Detects truncation that FFmpeg's demuxers and decoders do not report."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
from av.video.stream import VideoStream

from camera.sources.mjpeg import has_end_marker

_FORMATS_WITHOUT_PACKET_LENGTH = "mpegts", "mpeg", "hevc"
_TRANSPORT_PACKET_SIZES = (188, 188), (192, 188), (204, 204)  # bytes: all, and from the sync byte
_SYNC_BYTE = 0x47
_CHECKED_TRANSPORT_PACKET_COUNT = 3
_MAX_LEADING_PICTURES = 16  # after a keyframe, which may refer to pictures before it
_MAX_RETAINED_BYTES = 256 * 2**20
_PADDING = b"\x55\xaa\x33" * 512


def ends_in_mid_transport_packet(path: Path) -> bool:
    """Returns whether an MPEG transport stream's last packet is incomplete."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1024, 0))
        tail = file.read()
    if not tail[-188:].strip(b"\0"):  # a recorder's preallocated space
        return False
    return not any(
        set(tail[-sync_offset::-size][:_CHECKED_TRANSPORT_PACKET_COUNT]) == {_SYNC_BYTE}
        for size, sync_offset in _TRANSPORT_PACKET_SIZES
    )


class LastPacketValidator:
    """Call `add_packet` with each packet of the stream, and `is_truncated` after the last."""

    def __init__(self, stream: VideoStream, format_name: str) -> None:
        self._is_mjpeg_dump = format_name == "mjpeg"
        self._extradata = stream.cctx.extradata
        self._is_hevc_stream = (
            stream.cctx.name == "hevc" and format_name in _FORMATS_WITHOUT_PACKET_LENGTH
        )
        self._packets: list[av.Packet[Any]] = []  # enough to decode the last one
        self._keyframe_index = 0
        self._byte_count = 0

    def add_packet(self, packet: "av.Packet[Any]") -> None:
        if packet.is_keyframe:
            self._discard_packets(self._keyframe_index)
            self._keyframe_index = len(self._packets)
        self._packets.append(packet)
        self._byte_count += packet.size
        if not self._is_hevc_stream or self._byte_count > _MAX_RETAINED_BYTES:
            self._discard_packets(len(self._packets) - 1)
        elif len(self._packets) - self._keyframe_index == _MAX_LEADING_PICTURES:
            self._discard_packets(self._keyframe_index)

    def is_truncated(self) -> bool:
        *references, last = map(bytes, self._packets)
        if self._is_mjpeg_dump:
            return not has_end_marker(last)
        # The HEVC decoder reads past the end of a truncated picture without an error. A complete
        # picture has its own end mark, so only a truncated one depends on the bytes that follow it.
        return self._is_hevc_stream and (
            self._compute_checksums([*references, last])
            != self._compute_checksums([*references, last + _PADDING])
        )

    def _discard_packets(self, count: int) -> None:
        del self._packets[:count]
        self._keyframe_index = 0
        self._byte_count = sum(packet.size for packet in self._packets)

    def _compute_checksums(self, packets: list[bytes]) -> list[int]:
        decoder = av.CodecContext.create("hevc", "r")
        decoder.extradata = self._extradata
        decoder.thread_count = 1
        checksums = []
        for packet in *map(av.Packet, packets), None:
            with suppress(av.FFmpegError):
                for frame in decoder.decode(packet):
                    checksums.append(zlib.crc32(frame.to_ndarray(format="gray").tobytes()))
        return checksums
