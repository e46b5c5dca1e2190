"""A value that is computed in a background thread, so that its reader never waits."""

import logging
import math
import threading
import time
from collections.abc import Callable

from numpy.linalg import LinAlgError

from service.errors import USER_FACING_ERRORS
from service.runtime.command_queue import LineUnavailableError, UnconfirmedError

_RETRY_INTERVAL_S = 10.0
_log = logging.getLogger(__name__)


class BackgroundCache[T]:
    """Has one reader, and runs one task at a time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entry: tuple[object, T | None] = None, None  # the key and its value
        self._version: object = None
        self._expires_s = -math.inf
        self._thread = threading.Thread()

    def get_value(
        self, key: object, version: object, ttl_s: float, create_task: Callable[[], Callable[[], T]]
    ) -> T | None:
        """Returns the value for `key`, or None until it has been computed.

        After `ttl_s` or with another `version` it is computed again, and meanwhile stays valid.
        `create_task` is called on the reader's thread, and its result in the background.
        """
        cached_key, cached_value = self._entry
        value = cached_value if cached_key == key else None
        now_s = time.monotonic()
        is_due = (cached_key, self._version) != (key, version) or now_s > self._expires_s
        if is_due and not self._thread.is_alive():
            self._entry = key, value
            self._version = version
            self._expires_s = now_s + ttl_s
            self._thread = threading.Thread(
                target=self._run_task, args=(key, create_task()), name=self._name, daemon=True
            )
            self._thread.start()
        return value

    def _run_task(self, key: object, task: Callable[[], T]) -> None:
        try:
            self._entry = key, task()
        except (*USER_FACING_ERRORS, LineUnavailableError, UnconfirmedError, LinAlgError) as error:
            _log.debug("the %s is not computed: %s", self._name, error)
            self._expires_s = time.monotonic() + _RETRY_INTERVAL_S
