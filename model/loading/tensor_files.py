"""Writes and reads safetensors files in chunks. The library's own functions need whole tensors in memory."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**22
"""At most 16 MiB, which is small enough for the allocator to reuse each chunk's memory for the next."""
DTYPE_CODES = {
    torch.int64: "I64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""The safetensors code of each dtype, in the library's storage order so that both write identical bytes."""
LENGTH_BYTES = 8
"""Size of the length field before the header. The header is padded to a multiple of this."""


class TensorWriter:
    """Writes the tensors of `layout` to `file` in any order. Create it with `open_tensor_writer`."""

    def __init__(self, file: IO[bytes], layout: Mapping[str, Tensor], offsets: Mapping[str, int]) -> None:
        self._file = file
        self._offsets = offsets
        self.pending = dict(layout)

    def write(self, name: str, tensor: Tensor) -> None:
        """Write `tensor`, from any device, converted to the dtype that the layout gives for `name`."""
        expected = self.pending.pop(name)
        if tensor.shape != expected.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {list(expected.shape)}.")
        self._file.seek(self._offsets[name])
        for chunk in _split_chunks(tensor.detach().contiguous().view(-1)):
            self._file.write(chunk.to("cpu", expected.dtype).view(torch.uint8).numpy().data)


def _write_header(file: IO[bytes], layout: Mapping[str, Tensor]) -> dict[str, int]:
    """Write the header for `layout`, and return the file offset of each tensor's data."""
    dtypes = list(DTYPE_CODES)
    entries: dict[str, dict[str, Any]] = {}
    offset = 0
    for name, tensor in sorted(layout.items(), key=lambda item: (dtypes.index(item[1].dtype), item[0])):
        entries[name] = {
            "dtype": DTYPE_CODES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)
    data_start = file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
    return {name: data_start + entry["data_offsets"][0] for name, entry in entries.items()}


@contextmanager
def open_tensor_writer(path: Path, layout: Mapping[str, Tensor]) -> Iterator[TensorWriter]:
    """Yield a writer for `path`, and raise `ValueError` on exit if a tensor was not written.

    `layout` gives only names, shapes and dtypes, so its tensors may be on the meta device.
    """
    with path.open("wb") as file:
        writer = TensorWriter(file, layout, _write_header(file, layout))
        yield writer
    if writer.pending:
        raise ValueError(f"No values were written to {path} for {', '.join(writer.pending)}.")


class TensorReader:
    """Reads element ranges from any seekable file, and no other bytes but the header."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """The file offset at which the data starts, and the header entry of each tensor."""
        self._file.seek(0)
        header_length = int.from_bytes(self._file.read(LENGTH_BYTES), "little")
        entries = json.loads(self._file.read(header_length))
        entries.pop("__metadata__", None)
        return LENGTH_BYTES + header_length, entries

    @cached_property
    def element_counts(self) -> dict[str, int]:
        """The number of elements in each tensor, by name."""
        _, entries = self._header
        return {name: math.prod(entry["shape"]) for name, entry in entries.items()}

    def read_into(self, destination: Tensor, name: str, start: int) -> None:
        """Fill the 1-D `destination` from the flattened tensor `name`, beginning at element `start`."""
        data_start, entries = self._header
        entry = entries[name]
        dtype = next(dtype for dtype, code in DTYPE_CODES.items() if code == entry["dtype"])
        self._file.seek(data_start + entry["data_offsets"][0] + start * dtype.itemsize)
        for chunk in _split_chunks(destination):
            content = bytearray(self._file.read(len(chunk) * dtype.itemsize))
            chunk.copy_(torch.frombuffer(content, dtype=dtype, count=len(chunk)))


def _split_chunks(flat: Tensor) -> Iterator[Tensor]:
    return (flat[start : start + CHUNK_ELEMENTS] for start in range(0, len(flat), CHUNK_ELEMENTS))
