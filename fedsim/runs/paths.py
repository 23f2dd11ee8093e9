"""Where a run goes, and making sure that it has the place to itself."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedsim.core.errors import InputError
from fedsim.core.io import make_private_folder

_log = logging.getLogger("fedsim")
_RUNS = Path("runs")
_LOCK = ".lock"


def require_unused(path: Path) -> None:
    """Refuse a path that holds anything."""
    leftovers = {_LOCK, ".manifest.json.partial"}  # of a run killed before it wrote anything
    if path.exists() and not (path.is_dir() and {p.name for p in path.iterdir()} <= leftovers):
        raise InputError(f"{path}: already exists, and is never overwritten. Choose another --out.")


def fresh_path(name: str) -> Path:
    """Return an unused path under `runs/`, such as `runs/leak-2`."""
    return _RUNS / f"{name}-{_last_number(name) + 1}"


def latest_path(name: str) -> Path:
    """Return the last path that `fresh_path` gave, or the first if there is none."""
    return _RUNS / f"{name}-{max(_last_number(name), 1)}"


@contextmanager
def claimed(path: Path, *, resume: bool, marker: str = "manifest.json") -> Iterator[None]:
    """Hold a private folder for one run. The lock ends with the process, however that ends."""
    if not (resume and (path / marker).exists()):
        require_unused(path)
        if resume:
            _log.warning("There is no run to resume in %s, so it starts afresh.", path)
    lock = FileLock(path / _LOCK, timeout=0.5)  # `is_claimed` takes it for a moment
    try:
        make_private_folder(path)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{path}: a run is still going on there. Wait for it, or stop it."
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Choose another --out.") from None
    try:
        if not resume:  # another run may have come and gone since the first look
            require_unused(path)
        yield
    finally:
        lock.release()


def is_claimed(path: Path) -> bool:
    """Whether a process is working in the folder. One that was killed cannot say so itself."""
    try:
        with FileLock(path / _LOCK, timeout=0):
            return False
    except OSError as error:  # anything else means that no run could write there either
        return isinstance(error, Timeout)


def _last_number(name: str) -> int:
    parts = (path.name.rpartition("-") for path in _RUNS.glob("*"))
    return max((int(n) for stem, _, n in parts if stem == name and n.isdecimal()), default=0)
