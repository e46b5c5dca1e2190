"""A channel from a worker to the GPU process: a connection, and shared memory for one frame.

The service owns a pair of datagram sockets. Every worker inherits one end, the endpoint, and every
GPU process the other, the listener. A worker opens a channel by sending file descriptors to the
endpoint. Nothing has a name, so no other process can connect, and a crash leaves nothing behind.

    worker                                       GPU process
    `EngineKey`                             ->
                                            <-   the runtime's name, or `Failure`
    for each frame: the expected ellipses   ->
                                            <-   `ProgramOutput`, `Pins` or `Failure`
"""

import math
import mmap
import os
import pickle
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple

import numpy as np

from camera.frame import Image
from models.detection.pins import Pins
from models.detection.program_output import ProgramOutput
from models.errors import ModelError
from models.geometry.ellipse import Floats
from models.weights import Weights

_OPEN_TIMEOUT_S = 80.0  # to start the GPU process and validate; within a worker's start timeout
_SHARED_MEMORY_DIRECTORY = "/dev/shm"
_PROCESS_ENDED = "the GPU process ended"


class EngineKey(NamedTuple):
    """The frames of channels with equal keys share batches."""

    weights_id: str
    device: str
    size: tuple[int, int]  # width and height
    min_slot_count: int


@dataclass(frozen=True)
class Failure:
    reason: str


def create_shared_file(content: bytes) -> IO[bytes]:
    """Returns an unnamed file with `content`, in shared memory if that has room.

    Writing allocates every page, so a full file system raises `OSError` here, not SIGBUS later.
    """
    with suppress(OSError):  # a container has only 64 MB by default
        return _write_temporary_file(content, _SHARED_MEMORY_DIRECTORY)
    return _write_temporary_file(content, None)


def _write_temporary_file(content: bytes, directory: str | None) -> IO[bytes]:
    with ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile(dir=directory))
        file.write(content)
        file.flush()
        on_error.pop_all()
    return file


def _map_image(descriptor: int, size: tuple[int, int]) -> Image:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(size[::-1])


class ClientChannel:
    """The worker's end, for one thread at a time. Its methods raise `ModelError` or `OSError`.

    After an error it must be closed, because a late response would be taken for the next frame's.
    """

    def __init__(self, endpoint: socket.socket, key: EngineKey, weights_file: IO[bytes]) -> None:
        """Does not wait for the GPU process. `weights_file` holds the pickled `Weights`."""
        self.key = key
        self.runtime_name: str | None = None  # set once the GPU is validated
        self._open_deadline_s = time.monotonic() + _OPEN_TIMEOUT_S
        self._connection, peer = Pipe()
        with peer, create_shared_file(bytes(key.size[0] * key.size[1])) as image_file:
            self._image = _map_image(image_file.fileno(), key.size)
            self._connection.send(key)
            descriptors = [peer.fileno(), image_file.fileno(), weights_file.fileno()]
            socket.send_fds(endpoint, [b"\0"], descriptors)

    def wait_until_ready(self, timeout_s: float = math.inf) -> bool:
        """Returns whether the GPU process accepts frames. Raises `_OPEN_TIMEOUT_S` after opening."""
        if not self.runtime_name:
            if self._connection.poll(min(timeout_s, _OPEN_TIMEOUT_S)):
                self.runtime_name = self._receive_response()
            elif time.monotonic() >= self._open_deadline_s:
                raise ModelError(f"the GPU process was not ready in {_OPEN_TIMEOUT_S:g} s")
        return bool(self.runtime_name)

    def process_frame(
        self, image: Image, expected: Floats | None, timeout_s: float
    ) -> ProgramOutput | Pins:
        np.copyto(self._image, image)
        with suppress(ConnectionError):  # reading reports it, or an earlier `Failure`
            self._connection.send(expected)
        if not self._connection.poll(timeout_s):
            raise ModelError(f"the GPU process gave no response in {timeout_s:g} s")
        result: ProgramOutput | Pins = self._receive_response()
        return result

    def close(self) -> None:
        self._connection.close()

    def _receive_response(self) -> Any:
        try:
            response = self._connection.recv()
        except (EOFError, OSError):
            raise ModelError(_PROCESS_ENDED) from None
        if isinstance(response, Failure):
            raise ModelError(response.reason)
        return response


class ServerChannel:
    """The GPU process's end. The constructor takes the next channel that a worker has opened."""

    def __init__(self, listener: socket.socket) -> None:
        _, (connection_fd, image_fd, weights_fd), _, _ = socket.recv_fds(listener, 1, 3)
        self.connection = Connection(connection_fd)
        self.key: EngineKey = self.connection.recv()  # it was sent before the descriptors
        self.image = _map_image(image_fd, self.key.size)
        self._pickled_weights = mmap.mmap(weights_fd, 0)
        os.close(image_fd)
        os.close(weights_fd)

    def load_weights(self) -> Weights:
        """Returns the worker's own weights. Their file may have been replaced since it started."""
        weights: Weights = pickle.loads(self._pickled_weights)
        return weights
