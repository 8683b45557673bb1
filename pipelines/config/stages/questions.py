"""Settings of the `questions` stage."""

from typing import Literal

from pydantic import PositiveInt

from pipelines.config.stages.base import Input, Inputs, Stage, StringList


class Questions(Stage):
    """Imports question-answering data: LLaVA-Video-178K, ScanQA in either of its formats, or MMC4."""

    kind: Literal["questions"]
    annotations: Inputs
    """Paths of annotation files. A directory selects all the `.jsonl` files in it."""
    media: Input
    """Directory that contains the videos, frame directories or images."""
    sources: StringList = []
    """Words of which a row's video path must contain at least one. Empty selects all rows."""
    limit: PositiveInt | None = None
    """Maximum number of rows to import, sampled at random from those whose media exist."""
    frames: PositiveInt = 32
    """Number of evenly spaced frames to sample from each clip."""
