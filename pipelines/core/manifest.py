"""An output's `manifest.json`, which describes it and marks it as finished."""

from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel

MANIFEST_FILE = "manifest.json"

Product = Literal["episodes", "trajectories", "questions", "latents", "checkpoint", "results", "report"]


class Manifest(BaseModel):
    """The content of an output's `manifest.json`."""

    format: Literal[1] = 1
    product: Product
    fingerprint: str
    source: str | None
    """A digest of the source code that wrote the output, if its job declares `SOURCES`."""
    made_from: dict[str, Any]
    """The settings and input checksums that the fingerprint is a digest of."""
    files: dict[str, str]
    """The SHA-256 of each of the output's `OUTPUT_FILES`, by name."""
    nested_files: list[str] = []
    """The relative paths of the files in its `OUTPUT_DIRECTORIES`. Not recorded up to 0.4.0."""
    result: dict[str, Any]
    seconds: float
    recipe: dict[str, Any] | None = None
    """The run's recipe, with overrides applied."""
    code: dict[str, str] | None = None
    parent: str | None = None
    """The directory of the checkpoint that the stage started from or ran."""

    # These are not recorded up to 0.5.0.
    finished_at: AwareDatetime | None = None
    inputs: list[str] | None = None
    """The outputs that the stage read: `STAGE/NAME` in the same root, and otherwise a full path."""
    other_files: list[str] = []
    """The relative paths of the stage's remaining files, such as exports."""
    source_files: dict[str, str] = {}
    """A short digest of each file that `source` covers."""
