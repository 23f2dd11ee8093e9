"""Key agreement, masks and sealed boxes, from `cryptography`."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

_NONCE = 12
_CHUNK = 1 << 15  # words; small enough to stay in the cache


def public_key(secret: bytes) -> bytes:
    """Return the X25519 public key of `secret`."""
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agree(secret: bytes, peer: bytes, *, purpose: str) -> bytes:
    """Return the key that the holders of `secret` and of `peer`'s secret both derive."""
    own = X25519PrivateKey.from_private_bytes(secret)
    shared = own.exchange(X25519PublicKey.from_public_bytes(peer))
    return HKDF(SHA256(), 32, salt=None, info=f"fedsim {purpose}".encode()).derive(shared)


def seal(key: bytes, message: bytes, *, label: str) -> bytes:
    """Encrypt with AES-GCM, bound to `label`."""
    nonce = os.urandom(_NONCE)
    return nonce + AESGCM(key).encrypt(nonce, message, label.encode())


def unseal(key: bytes, box: bytes, *, label: str) -> bytes:
    """Undo `seal`, raising `InvalidTag` if the box or its label was changed."""
    return AESGCM(key).decrypt(box[:_NONCE], box[_NONCE:], label.encode())


class Keystream:
    """Pseudorandom words from AES-256 in counter mode. A key must serve one stream only."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> NDArray[np.uint32]:
        """Return the next `count` words."""
        return np.frombuffer(self._cipher.update(bytes(4 * count)), "<u4")

    def write(self, zeros: memoryview, out: bytearray) -> None:
        """Put the next `len(zeros)` bytes into `out`, which needs a block to spare."""
        self._cipher.update_into(zeros, out)


class Mask(NamedTuple):
    """The words that a seed expands to, and their sign."""

    seed: bytes
    subtract: bool = False


def apply_masks(vector: NDArray[np.uint32], masks: Iterable[Mask]) -> None:
    """Add or subtract masks in place, modulo 2³², in one pass over the vector."""
    streams = [(Keystream(m.seed), np.subtract if m.subtract else np.add) for m in masks]
    zeros, buffer = memoryview(bytes(4 * _CHUNK)), bytearray(4 * _CHUNK + 16)
    words = np.frombuffer(buffer, "<u4")
    for start in range(0, len(vector), _CHUNK):
        part = vector[start : start + _CHUNK]
        for stream, combine in streams:
            stream.write(zeros[: part.nbytes], buffer)
            combine(part, words[: len(part)], out=part)
