"""What the page asks for. A *frame* is the data behind one view, and its key is like `noise/3`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Frame: TypeAlias = dict[str, Any]
Progress: TypeAlias = Callable[[str], None]
"""Is told what is being computed. It raises if the frame is no longer wanted."""
Typed: TypeAlias = tuple[tuple[str, ...], ...]
"""Each client's sentences."""


class Source(ABC):
    """Computes frames."""

    @abstractmethod
    def frame(self, key: str, progress: Progress) -> Frame:
        """Return one of `frame_keys`. `overview` tells the page which others there are."""

    @abstractmethod
    def frame_keys(self) -> Iterator[str]:
        """Yield every key."""

    def version(self) -> str:
        """Return a text that changes whenever the overview does. It is asked for often."""
        return ""

    def with_sentences(self, sentences: Typed) -> "Source":
        """Return the source for what the person has typed, if that matters to it."""
        return self
