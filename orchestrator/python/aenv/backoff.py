"""Waiting for a full node to have room."""

import random
import time
from collections.abc import Sequence

from e2b import RateLimitException

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 15.0


class BackOff:
    def __init__(self, wanted: str, wait: float) -> None:
        self._failure = f"There was no room for {wanted} within {wait:g} s."
        self._deadline, self._pause = time.monotonic() + wait, FIRST_PAUSE_SECONDS

    def pause_after(self, errors: Sequence[BaseException]) -> float:
        """Seconds until the next attempt. It raises if waiting will not help, or has not."""
        for error in errors:
            if not isinstance(error, RateLimitException):
                raise error
        if (left := self._deadline - time.monotonic()) <= 0:
            errors[0].add_note(self._failure)
            raise errors[0]
        pause, self._pause = self._pause, min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        return min(left, random.SystemRandom().uniform(pause / 2, pause))
