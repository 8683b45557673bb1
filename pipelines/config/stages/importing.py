"""Settings of the `import` stage."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pipelines.config.stages.base import Input, Stage, StringList
from prospect.embodiment import Embodiment
from prospect.plugins import PluginKind, PluginSettings
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, FINGERPRINT_IF_NON_DEFAULT

FORMATS = PluginKind("format", "pipelines.dagger.formats", "prospect.formats")


class Import(Stage):
    """Imports trajectories of StreamVLN, SimpleVLN or JanusVLN, or sessions that the server recorded."""

    kind: Literal["import"]
    folder: Input
    """Directory of the frames or the recorded sessions to import."""
    format: Annotated[str | None, FINGERPRINT_IF_NON_DEFAULT] = None
    """Format of `folder`: `streamvln`, `janusvln`, `sessions`, an entry point or `module:NAME`.

    By default it is detected among the built-in ones.
    """
    format_settings: PluginSettings = None
    """Settings of a format that has a settings class."""
    annotations: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = Field(default=[])
    """Annotation files whose `video` paths are relative to `folder`. By default, those in `folder`."""
    embodiment: Embodiment
    """The robot that recorded the trajectories.

    `turn` and `camera` are required, because the imported files do not state them.
    """
    episodes: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Episodes that the trajectories were recorded on.

    They are used for replay checks, and to supply missing images or instructions.
    """

    @field_validator("format")
    @classmethod
    def _validate_format(cls, name: str | None) -> str | None:
        if name is not None:
            FORMATS.load(name)
        return name

    @field_validator("format_settings")
    @classmethod
    def _parse_format_settings(cls, values: Any, info: ValidationInfo) -> Any:
        name = info.data.get("format")
        if values and not name:
            raise ValueError("format_settings needs a valid `format`")
        return FORMATS.parse_settings(name, values) if name else None

    @model_validator(mode="after")
    def _check_annotations_apply(self) -> Self:
        if self.annotations and self.format not in (None, "streamvln"):
            raise ValueError(f"annotations applies to the format streamvln, not to {self.format}")
        return self

    @model_validator(mode="after")
    def _check_embodiment_is_explicit(self) -> Self:
        if not {"turn", "camera"} <= self.embodiment.model_fields_set:
            raise ValueError("embodiment must declare `turn` and `camera`, because `folder` records neither")
        return self
