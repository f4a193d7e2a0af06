"""Salted hashes of forgotten ids, which let a store or a model recognize an id without holding it."""

import hashlib
import re
import secrets
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from bigtx.utils.arrays import to_numpy
from bigtx.utils.jit import Array

HASHED_VALUE = re.compile(r"forgotten:(?P<salt>[0-9a-f]{32}):(?P<digest>[0-9a-f]{32})")  # in a saved --where


def create_salt() -> str:
    return secrets.token_hex(16)


def hash_text(text: str, salt: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16, salt=bytes.fromhex(salt)).hexdigest()


def match_hashes(texts: pa.Array, salt: str, digests: Collection[str]) -> Array:
    """Mark the texts whose hash is one of `digests`. A null matches none."""
    encoded = texts.dictionary_encode(null_encoding="encode")
    matches = [text is not None and hash_text(text, salt) in digests for text in encoded.dictionary.to_pylist()]
    return np.asarray(np.array(matches, bool)[to_numpy(encoded.indices)])


def hash_value(value: str) -> str:
    """Return a replacement for the value of a --where condition that matches the same text."""
    salt = create_salt()
    return f"forgotten:{salt}:{hash_text(value, salt)}"


def is_hash_of(hashed_value: str, value: str) -> bool:
    match = HASHED_VALUE.fullmatch(hashed_value)
    return match is not None and hash_text(value, match["salt"]) == match["digest"]
