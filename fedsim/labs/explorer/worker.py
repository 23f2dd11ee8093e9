"""Computing one frame at a time. A newer request supersedes the one that is running."""

import threading

from fedsim.attacks.toolkit.deadline import stopping_when
from fedsim.core.errors import InputError
from fedsim.labs.explorer.source import Frame, Source, Typed


class Superseded(Exception):
    """A newer request has come."""


class Worker:
    """Is called from the server's threads.

    Attributes:
        doing: What is being computed, in words.
        source: That of the latest request.
    """

    def __init__(self, source: Source) -> None:
        self.doing = ""
        self.source, self._lock, self._latest = source, threading.Lock(), object()

    def frame(self, key: str, sentences: Typed | None) -> Frame:
        """Return a frame, or raise `Superseded` or `InputError`."""
        if key == "overview":  # which is quick, and asked for while the person waits for another
            return self.source.frame(key, lambda doing: None)
        request = self._latest = object()

        def progress(doing: str) -> None:
            if self._latest is not request:
                raise Superseded
            self.doing = doing

        with self._lock, stopping_when(lambda: self._latest is not request):
            progress("Starting")
            if sentences is not None:
                self.source = self.source.with_sentences(sentences)
            if key not in self.source.frame_keys():
                raise InputError("There is no such view. Load the page again.")
            return self.source.frame(key, progress)
