"""Random streams keyed by seed and purpose. No global generator is used."""

import hashlib
from numbers import Integral

import numpy as np

from pinglab.errors import InputError


def derive_stream_key(seed: int, purpose: str) -> int:
    """A 64-bit key, independent between purposes."""
    if not isinstance(seed, Integral) or isinstance(seed, bool) or seed < 0:
        raise InputError(f"seed = {seed!r}: must be an integer, 0 or more")
    digest = hashlib.blake2b(f"{int(seed)}/{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def make_generator(seed: int, purpose: str) -> np.random.Generator:
    """A sequential stream, for draws that are always made together."""
    return np.random.default_rng(derive_stream_key(seed, purpose))
