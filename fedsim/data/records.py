"""One private text, as read or generated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Record:
    """A text with its optional label and owner."""

    text: str
    label: str | None = None
    client: str | None = None
