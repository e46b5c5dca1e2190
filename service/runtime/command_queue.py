"""Passes commands from any thread to the line's thread, the only one that changes its state."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextvars import copy_context
from typing import Any

from service.errors import ConflictError

_COMMAND_TIMEOUT_S = 10.0  # a step can wait 1 s for the disk, and 4 s for a worker to exit


class LineUnavailableError(ConflictError):
    """The line's thread is stuck or has stopped. The command was not applied, and never will be."""


class UnconfirmedError(ConflictError):
    """The request has taken effect or will do so, but that cannot be confirmed. Do not retry it."""


class CommandQueue[Target]:
    """A FIFO queue of functions of the `Target` that the line's thread owns.

    `run_next_command` and `close` belong to that thread. The other methods are thread-safe.
    """

    def __init__(self, line_id: str, on_submit: Callable[[], None]) -> None:
        self._line_id = line_id
        self._on_submit = on_submit
        self._queue = deque[tuple[Callable[[Target], Any], Future[Any]]]()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._queue)

    def submit_command[T](self, command: Callable[[Target], T]) -> Future[T]:
        """`command` runs in a copy of the caller's context, which has the caller's request."""
        future = Future[T]()
        context = copy_context()
        self._queue.append((lambda target: context.run(command, target), future))
        if self._is_closed:  # checked after the append, so that a concurrent `close` misses none
            future.cancel()
        self._on_submit()
        return future

    def wait_for_result[T](self, future: Future[T], cancel_on_timeout: bool = True) -> T:
        """Returns the command's result, or raises its exception.

        Raises `LineUnavailableError` if the command will never run, and `UnconfirmedError` if it
        has timed out but is still running or queued.
        """
        try:
            return future.result(_COMMAND_TIMEOUT_S)
        except CancelledError:
            problem = "has stopped"
        except TimeoutError:
            problem = f"has not responded for {_COMMAND_TIMEOUT_S:g} s"
            if not (cancel_on_timeout and future.cancel()):
                raise UnconfirmedError(
                    f"line {self._line_id!r} {problem}: the command takes effect when it resumes"
                ) from None
        raise LineUnavailableError(f"line {self._line_id!r} {problem}: the command is discarded")

    def run_next_command(self, target: Target, publish: Callable[[], None]) -> None:
        """Runs the oldest command, if any, and calls `publish` before its caller is answered."""
        if not self._queue:
            return
        command, future = self._queue.popleft()
        if not future.set_running_or_notify_cancel():
            return
        try:
            result = command(target)
        except Exception as error:
            future.set_exception(error)
            return
        try:
            publish()
        except Exception:
            message = f"line {self._line_id!r} failed after it applied the command: see the log"
            future.set_exception(UnconfirmedError(message))
            raise
        future.set_result(result)

    def close(self) -> None:
        """Cancels the queued commands and all later ones."""
        self._is_closed = True
        for _, future in self._queue.copy():
            future.cancel()
