"""Converts a robot's uploaded image to the model's input frame."""

import numpy as np
from fastapi import HTTPException
from PIL import Image, ImageOps

from prospect.embodiment import Camera
from prospect.images import ImageDecoder, ImageError, ImageTooLargeError


def read_upload(content: bytes, camera: Camera, max_pixels: int, bgr: bool = False) -> np.ndarray:
    """Decode `content` to an upright uint8 RGB frame [camera.height, camera.width, 3].

    An image with another aspect ratio is centre-cropped, never stretched. `bgr` swaps red and blue. Raises
    `HTTPException` if the image is invalid (400) or has over `max_pixels` pixels (413).
    """
    size = camera.width, camera.height
    try:
        image = ImageDecoder.open(content, max_pixels, formats=["JPEG", "PNG"]).decode_image(
            min_side=max(size)
        )
    except ImageTooLargeError:
        raise HTTPException(413, f"The frame has over {max_pixels:,} pixels. Send a smaller one.") from None
    except ImageError as error:
        raise HTTPException(400, f"The frame {error}. Send the bytes of a colour image file.") from None
    if bgr:
        image = Image.merge("RGB", image.split()[::-1])
    return np.asarray(image if image.size == size else ImageOps.fit(image, size))
