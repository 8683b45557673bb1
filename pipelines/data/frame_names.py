"""Selects and orders the frame files of a directory."""

import functools
import re
from collections.abc import Iterable

from infra.storage.listing_cache import ListingCache

SUFFIXES = ".jpg", ".jpeg", ".png"
FRACTION = re.compile(r"(?<=\d\.)\d+(?!.*(?<=\d)\.\d)")
"""Matches the digits after the last point that lies between two digits."""


def list_frames(directory: str, listing_cache: ListingCache | None = None) -> list[str]:
    """Return the paths of the frames in `directory`, in order. The list is empty if it does not exist."""
    names = (listing_cache or ListingCache()).list_names(directory)
    return [f"{directory}/{name}" for name in sort_frame_names(names)]


def sort_frame_names(names: Iterable[str]) -> list[str]:
    """Select the frames among a directory's `names`, in numeric order: 2 before 10, and 1.25 before 1.5.

    An image without a number beside numbered ones is not a frame. Nor is a PNG beside JPEGs, which is a depth
    map, as in ScanNet.
    """
    images = _filter_images(names)
    images = list(filter(_has_number, images)) or images
    images = [name for name in images if not name.lower().endswith(".png")] or images
    width = _get_fraction_width(images)
    if width:
        images.sort(key=lambda name: _get_sort_key(_pad_fraction(name, width)))
    else:
        images.sort(key=_get_sort_key)
    return images


def has_irregular_names(names: Iterable[str]) -> bool:
    """Whether sorting the images among `names` by their integers alone may give the wrong frames.

    Releases up to 0.4.0 did that, so this is a fingerprint input.
    """
    images = _filter_images(names)
    return len(set(map(_has_number, images))) > 1 or bool(_get_fraction_width(images))


def _pad_fraction(name: str, width: int) -> str:
    return FRACTION.sub(lambda match: match[0].ljust(width, "0"), name)


def _filter_images(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(SUFFIXES) and name[0] != "."]


def _get_fraction_width(names: list[str]) -> int:
    """The most digits in a decimal fraction, if fractions need padding to compare as integers, or else 0.

    The digits after a point are a counter, as in `run1.9` and `run1.10`, if two names are equal as decimals,
    or if some end in a redundant zero and none starts with one.
    """
    if "".join(names).count(".") == len(names):
        return 0
    fractions = [match[0] if match else "" for match in map(FRACTION.search, names)]
    widths = set(map(len, fractions))
    long_fractions = [digits for digits in fractions if len(digits) > 1]
    has_leading_zero = any(digits.startswith("0") for digits in long_fractions)
    has_trailing_zero = any(digits.endswith("0") for digits in long_fractions)
    decimals = {FRACTION.sub(lambda match: match[0].rstrip("0"), name) for name in names}
    is_counter = len(decimals) < len(names) or (has_trailing_zero and not has_leading_zero)
    return 0 if len(widths) == 1 or is_counter else max(widths)


@functools.lru_cache(4096)  # Every directory has the same names.
def _has_number(name: str) -> bool:
    return any(map(str.isdecimal, name))


@functools.lru_cache(4096)
def _get_sort_key(name: str) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", name.rpartition(".")[0])
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
