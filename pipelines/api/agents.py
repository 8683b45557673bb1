"""Loads an agent from any checkpoint that the commands accept."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from prospect.errors import InputError

if TYPE_CHECKING:
    from model.agent import Agent


def load_agent(
    checkpoint: str | Path, *, device: str | None = None, bits: Literal[4, 8] | None = None
) -> "Agent":
    """Verify `checkpoint` and return its agent.

    Args:
        checkpoint: A checkpoint's or a stage's directory, an `s3://` prefix, `hf://OWNER/NAME[@REVISION]`,
            `models:/NAME/VERSION` or `models:/NAME@ALIAS`.
        device: A torch device. The default is the GPU, if there is one.
        bits: The precision to quantise the weights to. By default they are not quantised.
    """
    from pipelines.core.checkpoints import locate_checkpoint

    if bits not in (None, 4, 8):
        raise InputError(f"`bits` must be 4, 8 or None, not {bits!r}.")
    checkpoint_directory = locate_checkpoint(str(checkpoint))
    from pipelines.core.agents import load_stored_agent

    return load_stored_agent(checkpoint_directory, device, bits)
