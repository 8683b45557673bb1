"""The arguments that select and load a checkpoint, shared by `serve` and `playback`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.core.checkpoints import CHECKPOINT_HELP
from prospect.errors import InputError

if TYPE_CHECKING:
    from model.agent import Agent


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add the checkpoint, `--bits` and `--device` to `parser`."""
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument(
        "--bits", type=int, choices=[8, 4], help="quantize the weights, for a GPU with little memory"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="device for inference (default: cuda if there is a GPU)"
    )


@contextmanager
def open_agent(checkpoint: Path, arguments: Namespace) -> Iterator["Agent"]:
    """Yield the agent of `checkpoint`. A GPU out-of-memory error, even in the block, becomes `InputError`."""
    import torch

    from pipelines.core.agents import load_stored_agent

    try:
        yield load_stored_agent(checkpoint, arguments.device, arguments.bits)
    except torch.OutOfMemoryError:
        raise InputError("The GPU's memory is full. Give --bits 8 or 4, and fewer --max-sessions.") from None
