"""Loads a checkpoint's agent in this process, for the server and for `pipelines.api`."""

from pathlib import Path
from typing import Literal

import torch

from infra.storage.files import download_cached
from model.agent import Agent
from prospect.errors import InputError


def load_stored_agent(checkpoint_directory: Path, device: str | None, bits: Literal[4, 8] | None) -> Agent:
    """Return the agent of a local or S3 checkpoint, quantised to `bits` if that is set.

    `device` defaults to the GPU, if there is one.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise InputError("torch finds no GPU. Check the driver, or give --device cpu.")
    if bits:
        from model.quantise import load_quantised

        return load_quantised(download_cached(checkpoint_directory), bits, device)
    return Agent.load(download_cached(checkpoint_directory), device)
