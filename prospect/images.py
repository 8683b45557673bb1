"""Encoding frames, and decoding the images that robots and datasets supply."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, Self

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

ImageFormat = Literal["jpeg", "png"]


class ImageError(ValueError):
    """An image cannot be used as a frame. The message is a predicate: the caller prepends the subject."""


class ImageTooLargeError(ImageError):
    """An image has more pixels than the limit."""


class ImageDepthError(ImageError):
    """An image has one channel of more than 8 bits, whose range is unknown."""


def encode_image(frame: np.ndarray, image_format: ImageFormat) -> bytes:
    """Return the file content that encodes `frame`, which is RGB as uint8 [height, width, 3]."""
    ImageFile.MAXBLOCK = 2**20  # Pillow then encodes a frame into one buffer instead of joining many.
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, image_format, quality=90, compress_level=1)
    return buffer.getvalue()


class ImageDecoder:
    """Decodes one image to upright RGB. Build it with `open`. All methods may raise `ImageError`."""

    _image: Image.Image
    _stored_size: tuple[int, int]

    def __init__(self, formats: list[str] | None) -> None:
        self._formats = formats
        self._description = " or ".join(formats or ["image"])

    @classmethod
    def open(cls, content: bytes, max_pixels: int | None = None, formats: list[str] | None = None) -> Self:
        """Return a decoder of the image file `content`, after checking its header against `max_pixels`.

        `formats` lists Pillow's names of the accepted formats, and defaults to all of them.
        """
        decoder = cls(formats)
        decoder._read_header(content, max_pixels)
        return decoder

    @property
    def needs_transpose(self) -> bool:
        """Whether the EXIF orientation says that the pixels are stored rotated or mirrored."""
        return self._read_orientation() in range(2, 9)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height of the upright image."""
        width, height = self._stored_size
        return (height, width) if self._read_orientation() in range(5, 9) else (width, height)

    def verify_pixels(self) -> None:
        """Check that the pixel data is complete, as cheaply as possible. Do not call `decode` afterwards."""
        with self._translate_errors():
            self._image.draft(None, (1, 1))  # A JPEG then decodes at an eighth of its size.
            self._image.load()

    def decode_image(self, min_side: int | None = None) -> Image.Image:
        """Return the upright RGB image, discarding any alpha channel.

        With `min_side`, a large JPEG decodes faster at a fraction of its size that keeps that many pixels.
        """
        with self._translate_errors():
            if min_side:
                self._image.draft(None, (min_side, min_side))
            self._image.load()
            self._image.info.pop("transparency", None)  # Pillow warns when converting such a palette.
            if self.needs_transpose:
                self._image.info.pop("exif", None)  # Pillow would fail to rewrite a malformed tag.
                ImageOps.exif_transpose(self._image, in_place=True)
            return self._image if self._image.mode == "RGB" else self._image.convert("RGB")

    def _read_header(self, content: bytes, max_pixels: int | None) -> None:
        with self._translate_errors():
            self._image = Image.open(io.BytesIO(content), formats=self._formats)
        self._stored_size = self._image.size
        if max_pixels and self._image.width * self._image.height > max_pixels:
            raise ImageTooLargeError(f"has over {max_pixels:,} pixels")
        if self._image.mode.startswith(("I", "F")):
            raise ImageDepthError("is 16-bit or 32-bit grey, like a depth map")

    def _read_orientation(self) -> int:
        with self._translate_errors():
            return self._image.getexif().get(ExifTags.Base.Orientation, 1)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (ImageError, MemoryError):
            raise
        except Image.DecompressionBombError as error:
            raise ImageTooLargeError(f"has too many pixels ({error})") from None
        except Image.UnidentifiedImageError:
            raise ImageError(f"is not a complete {self._description}") from None
        except Exception as error:  # Pillow has no single exception class for a corrupt file.
            raise ImageError(f"is not a complete {self._description} ({error})") from None
