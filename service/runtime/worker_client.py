"""Sends requests to one worker process, and matches its responses to them by request ID."""

import threading
import time
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from service.runtime.worker.requests import Request, RequestMessage

_UNRESPONSIVE_AFTER_S = 30.0


class WorkerClient:
    """Thread-safe. No method blocks, even if the worker has stopped reading its pipe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._request_ids = count()
        self._pending = dict[int, Future[Any]]()
        self._waiting_since_s = 0.0  # for the next response; valid while requests are pending
        self._sender = ThreadPoolExecutor(1, "worker requests")
        threading.Thread(target=self._receive_responses, name="responses", daemon=True).start()

    @property
    def is_unresponsive(self) -> bool:
        waited_s = time.monotonic() - self._waiting_since_s
        return bool(self._pending) and waited_s > _UNRESPONSIVE_AFTER_S

    def submit_request[T](
        self, request: Request[T], strand_index: int, deadline_s: float
    ) -> Future[T | None]:
        """Returns the future response.

        It is None if the worker exits first, or reaches the request after the monotonic time
        `deadline_s`. The future raises the user-facing errors that the request raised.
        """
        message = RequestMessage(next(self._request_ids), strand_index, deadline_s, request)
        if not self._pending:
            self._waiting_since_s = time.monotonic()
        future = self._pending[message.id] = Future[T | None]()
        self._sender.submit(self._send_message, message)
        return future

    def _send_message(self, message: RequestMessage) -> None:
        try:
            self._connection.send(message)
        except OSError:  # the worker has exited
            self._resolve_request(message.id, None)
        except Exception as error:  # the request cannot be pickled
            self._resolve_request(message.id, error)

    def _receive_responses(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                request_id, response = self._connection.recv()
                self._waiting_since_s = time.monotonic()
                self._resolve_request(request_id, response)
        for request_id in list(self._pending):
            self._resolve_request(request_id, None)

    def _resolve_request(self, request_id: int, response: object) -> None:
        if future := self._pending.pop(request_id, None):
            with suppress(InvalidStateError):  # the caller has cancelled it
                if isinstance(response, Exception):
                    future.set_exception(response)
                else:
                    future.set_result(response)
