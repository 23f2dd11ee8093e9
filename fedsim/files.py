"""Writing files so that a reader never sees half of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        scratch.unlink(missing_ok=True)
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors ignores the umask
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def append_lines(path: Path, lines: list[str]) -> None:
    """Add lines to a file atomically."""
    earlier = path.read_text(encoding="utf-8") if path.exists() else ""
    write_text(path, earlier + "".join(f"{line}\n" for line in lines))


def read_lines(path: Path) -> list[bytes]:
    """Return the lines that `append_lines` wrote, or none if it never ran."""
    return path.read_bytes().splitlines() if path.exists() else []
