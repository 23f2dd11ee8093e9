"""Finding files, and writing them so that a reader never sees half of one."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

from fedsim.core.errors import InputError

T = TypeVar("T")


def locate(path: str | Path, base: Path) -> Path:
    """Return the absolute path that a config means, also if it was written on Windows."""
    spellings = str(path), str(path).replace("\\", "/")
    exact, portable = (base / os.path.expanduser(text) for text in spellings)  # noqa: PTH111
    return (exact if os.path.exists(exact) else portable).resolve()  # noqa: PTH110


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Have a failed write, as on a full disk, raise an `OSError` that names the path."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error).rpartition("I/O error: ")[2], str(path)) from error
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def replacing(path: Path, *, mode: int = 0o666) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        scratch.unlink(missing_ok=True)
        scratch.touch(mode)
        mode = scratch.stat().st_mode
        with writing(path):
            yield scratch
        scratch.chmod(mode)  # safetensors ignores the umask
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, mode: int = 0o666) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path, mode=mode) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def write_page(path: Path, text: str) -> None:
    """Write text that only its owner can read, since it may lie outside any private folder."""
    write_text(path, text, mode=0o600)


def make_private_folder(path: Path) -> None:
    """Make a folder that only its owner can enter, or close one that exists to all others."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_mode & 0o077:
        path.chmod(0o700)


def write_new(files: Mapping[Path, bytes]) -> None:
    """Write files for a user to edit. If any would replace other content, write none."""
    for path, content in files.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            raise InputError(f"{path}: already exists, and is never overwritten. Move it first.")
    try:
        for path, content in files.items():
            with replacing(path) as scratch:
                scratch.write_bytes(content)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Choose another folder.") from None


def append_lines(path: Path, lines: list[str]) -> None:
    """Add lines to a file atomically."""
    earlier = path.read_text(encoding="utf-8") if path.exists() else ""
    write_text(path, earlier + "".join(f"{line}\n" for line in lines))


def read_lines(
    path: Path,
    parse: Callable[[bytes], T],
    *,
    skip: int = 0,
    prefix: bytes | tuple[bytes, ...] = b"",
) -> list[T]:
    """Parse the lines that `append_lines` wrote, if it ever ran, or only some of them."""

    def parse_lines(data: bytes) -> list[T]:
        return [parse(line) for line in data.splitlines()[skip:] if line.startswith(prefix)]

    return read_json(path, parse_lines) if path.exists() else []


def read_json(path: Path, parse: Callable[[bytes], T]) -> T:
    """Parse a file that a run wrote, or raise an `InputError` that names it."""
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    except ValueError as error:
        raise damaged(path, "is damaged or cut short") from error


def damaged(path: Path, problem: str) -> InputError:
    """Return the error for a file of a run folder that cannot be used."""
    return InputError(f"{path}: {problem}. Restore it, or run again.")
