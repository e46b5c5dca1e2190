"""Tells an MJPEG dump, which is JPEGs one after another, from a single JPEG."""

import mmap
import re
from pathlib import Path
from typing import NamedTuple

_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_START_OF_FRAME_MARKERS = 0xC0, 0xC1, 0xC2
_XMP_MARKER = 0xE1
# Before a frame there may be padding, or the boundary and the headers of an HTTP stream.
_FRAME_START = re.compile(rb"[\0\r\n]*+(?:--[ -~\r\n]*+)?\xff\xd8")
_MAX_SEPARATOR_BYTES = 2**16

_Data = bytes | mmap.mmap


class _Header(NamedTuple):
    size: bytes  # the encoded height and width
    end_offset: int
    lists_attachments: bool  # as a phone's photo does its depth map and its unedited original


def is_mjpeg(source: Path | bytes) -> bool:
    """Returns whether the file starts with two JPEGs of one size, the second no part of a photo."""
    if isinstance(source, bytes):
        return _has_second_frame(source)
    try:
        with (
            source.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return _has_second_frame(data)
    except (OSError, ValueError):  # unreadable or empty
        return False


def has_end_marker(jpeg: bytes) -> bool:
    """Returns False for a truncated JPEG."""
    header = _read_header(jpeg, 0)  # its thumbnail has an end marker too
    return jpeg.find(_END_OF_IMAGE, header.end_offset if header else 0) >= 0


def _has_second_frame(data: _Data) -> bool:
    first = _read_header(data, 0)
    if not first or first.lists_attachments:
        return False
    if (end_offset := data.find(_END_OF_IMAGE, first.end_offset)) < 0:
        return False
    second = _read_header(data, end_offset + len(_END_OF_IMAGE))
    return second is not None and second.size == first.size


def _read_header(data: _Data, offset: int) -> _Header | None:
    """Reads the segments before the first scan, which skips embedded thumbnails. Returns None
    unless a JPEG starts at `offset`, or after a separator there."""
    if not (start := _FRAME_START.match(data[offset : offset + _MAX_SEPARATOR_BYTES])):
        return None
    offset += start.end()
    size = b""
    lists_attachments = False
    while len(prefix := data[offset : offset + 4]) == 4 and prefix[0] == 0xFF:
        marker = prefix[1]
        if marker == _START_OF_SCAN:
            return _Header(size, offset, lists_attachments)
        next_offset = offset + 2 + int.from_bytes(prefix[2:])
        payload = data[offset + 4 : next_offset]
        if marker in _START_OF_FRAME_MARKERS:
            size = payload[1:5]
        lists_attachments |= payload.startswith(b"MPF\0") or (
            marker == _XMP_MARKER and b"Container" in payload
        )
        offset = next_offset
    return None
