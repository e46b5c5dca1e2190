"""Accepts HTTP and HTTPS on one port, and limits connections so that none locks out a PLC."""

import asyncio
import os
import socket
import ssl
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.config.plant import Networks, is_listed
from service.errors import SetupError

MAX_CONNECTIONS = 500  # with the other protocols', within the limit of 1,024 descriptors
_MAX_HEADER_BYTES = 64 * 2**10
_DEAD_PEER_TIMEOUT_S = 30
_TLS_HANDSHAKE_RECORD = b"\x16"  # the first byte that a TLS client sends


def open_listener(host: str, port: int) -> socket.socket:
    """Returns a listening socket, whose options the accepted sockets inherit."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        # `create_server` appends the address to `strerror`. A resolver's error has no errno > 0.
        errno = error.errno or 0
        cause = (os.strerror(errno) if errno > 0 else str(error.strerror)).lower()
        raise SetupError(f"cannot listen on {host} port {port}: {cause}") from error
    # Without this a small response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A client that has lost power, or has stopped reading, never closes its connection.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _DEAD_PEER_TIMEOUT_S // 2)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _DEAD_PEER_TIMEOUT_S // 6)
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _DEAD_PEER_TIMEOUT_S
        )
    return listener


def create_protocol_class(
    plc_networks: Networks, ssl_context: ssl.SSLContext | None
) -> type[asyncio.Protocol]:
    """Returns uvicorn's protocol class. With `ssl_context`, each client may use TLS."""

    class HttpConnection(_HttpConnection):
        plc_addresses = plc_networks

    if ssl_context is None:
        return HttpConnection
    server_context = ssl_context  # a class body does not see the narrowed type

    class PendingConnection(_PendingConnection):
        plc_addresses = plc_networks
        http_class = HttpConnection
        tls_context = server_context

    return PendingConnection


class _EvictableConnection(ABC):
    """Beyond `MAX_CONNECTIONS`, evicts the connection that has been idle longest, a PLC's last."""

    plc_addresses: Networks
    connections: set[Any]  # all of the server's, including this one
    is_plc = False
    last_active_s = 0.0

    @abstractmethod
    def is_closing(self) -> bool: ...

    @abstractmethod
    def abort_connection(self) -> None: ...

    def enforce_limit(self, transport: asyncio.BaseTransport) -> None:
        """Call once the connection is in `connections`."""
        self.last_active_s = time.monotonic()
        peer = transport.get_extra_info("peername")  # None if it has already disconnected
        self.is_plc = bool(peer and is_listed(peer[0], self.plc_addresses))
        if len(self.connections) > MAX_CONNECTIONS:
            # A closed connection stays in the set until the event loop's next iteration.
            evicted = min(
                self.connections,
                key=lambda other: (other.is_closing(), other.is_plc, other.last_active_s),
            )
            evicted.abort_connection()


class _PendingConnection(_EvictableConnection, asyncio.Protocol):
    """Waits for the client's first byte, then passes the socket to `http_class`, with TLS or not.

    Unlike a TLS listener's, these connections count towards the limit during their handshake.
    """

    http_class: type[HttpToolsProtocol]
    tls_context: ssl.SSLContext

    def __init__(self, **protocol_arguments: Any) -> None:
        self.connections = protocol_arguments["server_state"].connections
        self._create_protocol = partial(self.http_class, **protocol_arguments)
        self._loop = asyncio.get_running_loop()
        self._handover: asyncio.Task[Any] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        # A transport cannot peek, so it is closed and a duplicate descriptor keeps the connection.
        with suppress(OSError):  # no descriptor is free
            self._socket: socket.socket = transport.get_extra_info("socket").dup()
            self._loop.add_reader(self._socket, self._start_handover)
            self.connections.add(self)
            self.enforce_limit(transport)
        transport.abort()

    def is_closing(self) -> bool:
        return self not in self.connections

    def abort_connection(self) -> None:
        self.connections.discard(self)
        if self._handover:
            self._handover.cancel()
        else:
            self._loop.remove_reader(self._socket)
            self._socket.close()

    def shutdown(self) -> None:
        """Uvicorn calls this on each of `connections` when the server stops."""
        self.abort_connection()

    def _start_handover(self) -> None:
        try:
            first_byte = self._socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return
        except OSError:
            first_byte = b""
        if not first_byte:
            self.abort_connection()
            return
        self._loop.remove_reader(self._socket)
        context = self.tls_context if first_byte == _TLS_HANDSHAKE_RECORD else None
        if context is None:  # the new protocol takes its place in the next iteration
            self.connections.discard(self)
        handover = self._loop.connect_accepted_socket(
            self._create_protocol, self._socket, ssl=context
        )
        # An eager task's transport owns the socket before the task can be cancelled.
        self._handover = asyncio.Task(handover, loop=self._loop, eager_start=True)
        self._handover.add_done_callback(self._finish_handover)

    def _finish_handover(self, handover: asyncio.Task[Any]) -> None:
        self.connections.discard(self)
        with suppress(asyncio.CancelledError, OSError):  # as when a client rejects the certificate
            handover.result()


class _HttpConnection(_EvictableConnection, HttpToolsProtocol):
    _header_bytes: int | None = None  # of a request whose headers are incomplete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.enforce_limit(transport)

    def is_closing(self) -> bool:
        return self.transport.is_closing()

    def abort_connection(self) -> None:
        self.transport.abort()

    def data_received(self, data: bytes | memoryview) -> None:
        self.last_active_s = time.monotonic()
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over {_MAX_HEADER_BYTES // 1024} KiB.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()
