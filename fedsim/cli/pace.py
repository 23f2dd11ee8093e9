"""How long the rest of some work will take."""

import time


class Pace:
    """Supposes that the parts that are left take as long as those done since it was first asked."""

    def __init__(self) -> None:
        self._start: tuple[float, int] | None = None
        self._seconds_each = self._done = 0.0

    def left(self, done: int, total: int) -> str:
        """Return words to add to a status line, or none while there is nothing to go by."""
        now = time.monotonic()
        self._start = self._start or (now, done)
        if done > max(self._start[1], self._done):
            self._seconds_each, self._done = (now - self._start[0]) / (done - self._start[1]), done
        if (seconds := self._seconds_each * (total - done)) <= 0:
            return ""
        if seconds < 90:
            return f" (about {max(5 * round(seconds / 5), 5)} s left)"
        minutes = seconds / 60
        return f" (about {f'{minutes:.0f} min' if minutes < 90 else f'{minutes / 60:.1f} h'} left)"
