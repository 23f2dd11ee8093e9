"""Independent random streams from one seed, and secrets that follow from none."""

import hashlib
import os


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a 256-bit seed for one purpose.

    It is a hash, so its holder can find `seed` or a sibling only by guessing `seed`.
    """
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest, "big")


def new_secret() -> bytes:
    """Return 32 bytes from the operating system, which no seed leads to."""
    return os.urandom(32)
