"""Limits the frame rate of sources that have no rate of their own."""

import time


class RateLimiter:
    """Spaces frames evenly in time. A late frame delays all later frames; none is skipped."""

    def __init__(self, fps: float) -> None:
        self._period_s = 1 / fps
        self._due_s = time.monotonic()

    def wait_for_frame(self, timeout_s: float) -> bool:
        """Sleeps until the next frame is due and returns True, or returns False after
        `timeout_s`."""
        wait_s = self._due_s - time.monotonic()
        time.sleep(min(max(wait_s, 0), timeout_s))
        if wait_s <= timeout_s:
            self._due_s += self._period_s - min(wait_s, 0)
        return wait_s <= timeout_s
