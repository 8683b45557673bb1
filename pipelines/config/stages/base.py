"""The fields and types that all kinds of stage have in common."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from infra.cluster.resources import Resources
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, Settings


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Fraction = Annotated[float, Field(ge=0, le=1)]
StringList = Annotated[list[str], BeforeValidator(_wrap_string_in_list)]
Input = Annotated[str, EXCLUDE_FROM_FINGERPRINT]
Inputs = Annotated[StringList, Field(min_length=1), EXCLUDE_FROM_FINGERPRINT]


class Stage(Settings):
    """The settings that every kind of stage has."""

    resources: Annotated[Resources, EXCLUDE_FROM_FINGERPRINT] = Resources()
    """Worker resources of this stage. Each field that is set overrides the recipe's `resources`."""
    published: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Published figures for this stage, as text. `prospect plan` shows them next to its estimate."""
