"""Stored frames: decoding them, naming their sequences and detecting changes to their files."""

import hashlib
import io
from collections.abc import Iterable

import numpy as np
from PIL import Image

from infra.storage.listing_cache import ListingCache
from prospect.settings import hash_json


def decode_frames(images: Iterable[bytes]) -> np.ndarray:
    """Decode `images` to uint8 RGB [frames, height, width, 3]."""
    return np.stack([decode_frame(image) for image in images])


def decode_frame(image: bytes) -> np.ndarray:
    """Decode `image` to a read-only uint8 RGB array [height, width, 3]."""
    decoded_image = Image.open(io.BytesIO(image))
    return np.asarray(decoded_image if decoded_image.mode == "RGB" else decoded_image.convert("RGB"))


def compute_sequence_key(images: Iterable[bytes]) -> str:
    """Return the content hash of the sequence `images`.

    Keys identify sequences and not single frames, because CUT3R's output depends on all earlier frames.
    """
    return hashlib.sha256(b"".join(hashlib.sha256(image).digest() for image in images)).hexdigest()[:32]


def hash_file_metadata(files: Iterable[str], listing_cache: ListingCache | None = None) -> str:
    """Return a hash of the metadata of `files`, which changes when any of them does.

    Hashing the content of millions of files on every run would take too long.
    """
    listing_cache = listing_cache or ListingCache()
    return hash_json([listing_cache.get_version(file) for file in files])
