"""A small file whose disk space is allocated in advance, so it can be rewritten on a full disk.

It has two slots that are written alternately, so a torn write leaves the previous content intact.
A slot is a header followed by the zlib-compressed content.
"""

import errno
import mmap
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from models.atomic_file import write_atomically

SLOT_BYTES = 128 * 2**10
_HEADER = struct.Struct(">QI")  # the write's sequence number, and that number's CRC-32


class PreallocatedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._sequence_number = 0

    def read_bytes(self) -> bytes | None:
        """Returns the newest valid content, or None for no file. Raises ValueError if corrupt."""
        try:
            slots = list(_iter_valid_slots(self.path.read_bytes()))
        except FileNotFoundError:
            return None
        if not slots:
            raise ValueError(f"{self.path} is damaged")
        self._sequence_number, content = max(slots)
        return content

    def write_bytes(self, content: bytes) -> None:
        """Returns once `content` is on disk. For an existing file, call `read_bytes` first."""
        sequence_number = self._sequence_number + 1
        slot = _pack_header(sequence_number) + zlib.compress(content)
        if len(slot) > SLOT_BYTES:
            raise OSError(errno.EFBIG, "it is full")
        offset = sequence_number % 2 * SLOT_BYTES
        is_allocated = self.path.is_file() and self.path.stat().st_size == 2 * SLOT_BYTES
        if self._sequence_number and is_allocated:
            self._rewrite_slot(slot, offset)
        else:
            data = bytearray(os.urandom(2 * SLOT_BYTES))  # a file system may compress zeros
            data[offset : offset + len(slot)] = slot
            self.path.parent.mkdir(0o700, exist_ok=True)
            with write_atomically(self.path, 0o600) as temporary_path:
                temporary_path.write_bytes(data)
        self._sequence_number = sequence_number

    def _rewrite_slot(self, slot: bytes, offset: int) -> None:
        with self.path.open("r+b", buffering=0) as file:
            try:
                written_bytes = os.pwrite(file.fileno(), slot, offset)
            except OSError as error:
                if error.errno != errno.EFBIG:
                    raise
                written_bytes = 0
            # RLIMIT_FSIZE blocks pwrite even within the file's size, but not a memory mapping.
            # The mapping is only the fallback, because a disk error in one raises SIGBUS.
            if written_bytes < len(slot):
                with mmap.mmap(file.fileno(), 0) as mapped:
                    mapped[offset : offset + len(slot)] = slot
            os.fsync(file.fileno())


def _pack_header(sequence_number: int) -> bytes:
    return _HEADER.pack(sequence_number, zlib.crc32(sequence_number.to_bytes(8)))


def _iter_valid_slots(data: bytes) -> Iterator[tuple[int, bytes]]:
    for slot in data[:SLOT_BYTES], data[SLOT_BYTES : 2 * SLOT_BYTES]:
        # zlib validates the content, and ignores the bytes that follow it.
        with suppress(struct.error, zlib.error):
            sequence_number, _ = _HEADER.unpack_from(slot)
            if slot.startswith(_pack_header(sequence_number)):
                yield sequence_number, zlib.decompress(slot[_HEADER.size :])
