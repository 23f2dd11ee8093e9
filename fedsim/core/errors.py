"""The ways in which fedsim stops with a message instead of a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """A config, file or argument cannot be used. The message names the cause and the fix."""

    def within(self, origin: object) -> "InputError":
        """Return the same error, with the file that caused it before each line."""
        return type(self)("\n".join(f"{origin}: {line}" for line in str(self).split("\n")))


class Incompatible(InputError):
    """Two settings that exclude each other by their nature. For a sweep, that is a result."""


class Changed(InputError):
    """A run cannot resume, since it was begun with other settings or inputs."""


class RunError(RuntimeError):
    """A run started and could not finish."""


class NotApplicable(Exception):
    """The attack cannot work on this model or update. It gets no score, and proves nothing."""


@contextmanager
def blaming(origin: object) -> Iterator[None]:
    """Put a file or a key before each line of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise error.within(origin) from error.__cause__


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or all of them if none is near."""
    options = sorted(choices)
    if close := get_close_matches(word.lower(), options, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(options)}." if options else "Remove it."


def describe(error: BaseException) -> str:
    """Return an unexpected error's kind and text."""
    if isinstance(error, SystemExit):
        return f"it called exit({'' if error.code is None else repr(error.code)})"
    return f"{type(error).__name__}: {error}"
