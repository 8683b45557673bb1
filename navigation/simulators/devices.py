"""Selects the built-in renderer's EGL device. EGL lists all GPUs, regardless of CUDA_VISIBLE_DEVICES."""

from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_ssize_t, c_void_p
from typing import NamedTuple

from navigation.simulators.child import list_egl_handles, load_gl_function

EGL_EXTENSIONS = 0x3055
EGL_CUDA_DEVICE_NV = 0x323A


class EglDevice(NamedTuple):
    """The properties by which an EGL device is selected."""

    extensions: list[str]
    cuda_index: int | None
    """Its index among this process's CUDA devices, if it is one."""


def list_egl_devices() -> list[EglDevice]:
    """Return all EGL devices, in EGL's order."""
    return [_query_device(handle) for handle in list_egl_handles()]


def select_egl_device(devices: Sequence[EglDevice], render_device: str) -> int:
    """Return the index in `devices` to use for `render_device`, a key of `child.RENDER_ADVICE`.

    Raises `LookupError` if no device matches.
    """
    if render_device == "default":
        return 0
    extension = "EGL_NV_device_cuda" if render_device == "gpu" else "EGL_MESA_device_software"
    candidates = [index for index, device in enumerate(devices) if extension in device.extensions]
    if render_device == "gpu" and len(candidates) > 1:
        candidates = [index for index in candidates if devices[index].cuda_index == 0]
    if not candidates:
        expected = "this process's first CUDA device" if render_device == "gpu" else "a software renderer"
        raise LookupError(f"none of the {len(devices)} EGL devices is {expected}")
    return candidates[0]


def _query_device(handle: int) -> EglDevice:
    query_string = load_gl_function("eglQueryDeviceStringEXT", c_char_p, c_void_p, c_int)
    query_attribute = load_gl_function("eglQueryDeviceAttribEXT", c_int, c_void_p, c_int, c_void_p)
    extensions = (query_string(handle, EGL_EXTENSIONS) or b"").decode().split()
    cuda_index = c_ssize_t()
    # A GPU that a cgroup hides has no extensions, and querying its attributes crashes some drivers.
    if "EGL_NV_device_cuda" in extensions and query_attribute(handle, EGL_CUDA_DEVICE_NV, byref(cuda_index)):
        return EglDevice(extensions, cuda_index.value)
    return EglDevice(extensions, None)
