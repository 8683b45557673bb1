"""Checks of a texture's encoded image."""

import io
import struct

from PIL import Image

KTX2_MAGIC = b"\xabKTX 20"
BASIS_MAGIC = b"sB"
KTX2_FIRST_LEVEL = struct.Struct("<80xQQ")
"""The offset and length of the largest mip level, which is stored last."""
BASIS_SIZES = struct.Struct("<4xH2xI")
"""The sizes of the header and of the data that follows it."""


def get_compressed_format(content: bytes) -> str | None:
    """Return `KTX2` or `Basis` if the image `content` has that format, and otherwise None."""
    if content.startswith(KTX2_MAGIC):
        return "KTX2"
    return "Basis" if content.startswith(BASIS_MAGIC) else None


def is_payload_complete(content: bytes) -> bool:
    """Return whether the KTX2 or Basis image `content` has all the pixel data that its header declares."""
    layout = KTX2_FIRST_LEVEL if content.startswith(KTX2_MAGIC) else BASIS_SIZES
    offset, length = layout.unpack_from(content.ljust(layout.size, b"\0"))
    return length > 0 and offset + length <= len(content)


def find_decoding_problem(content: bytes, *, allow_16_bit: bool) -> str | None:
    """Return why the uncompressed texture `content` is unusable, as a phrase to follow its name, or None."""
    try:
        with Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "WEBP"]) as image:
            image.draft(None, (1, 1))  # A JPEG then decodes at an eighth of its size.
            image.load()
    except Image.UnidentifiedImageError:
        return "is not a PNG, JPEG or WebP image"
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        return f"cannot be decoded ({error})"
    # Pillow converts it to RGB by clipping, which gives white.
    return "is 16-bit greyscale" if image.mode.startswith("I") and not allow_16_bit else None
