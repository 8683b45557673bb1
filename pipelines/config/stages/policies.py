"""The names and settings of the policies that an evaluation can run in place of a checkpoint."""

from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import PositiveFloat, ValidationError

from prospect.images import ImageFormat
from prospect.plugins import PluginKind
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, Settings

POLICIES = PluginKind("policy", "pipelines.eval.policies", "prospect.policies", "POLICY")
STREAMVLN_PATH = "/eval_vln"


class ServerSettings(Settings):
    """The `policy_settings` of a policy that is a server's URL."""

    model: str | None = None
    """Your name for the model that the server holds. Without it, no earlier result is reused or resumed."""
    frames: ImageFormat = "png"
    """Image format in which frames are sent. `png` is lossless."""
    token_file: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """File that holds the server's token, in place of `PROSPECT_TOKEN`."""
    certificate: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """PEM file to trust instead of the system's certificate authorities."""
    trust_network: Annotated[bool, EXCLUDE_FROM_FINGERPRINT] = False
    """Whether to allow plain HTTP to another machine."""
    timeout: Annotated[PositiveFloat, EXCLUDE_FROM_FINGERPRINT] = 150.0
    """Seconds to wait for each response."""


def is_server_url(name: str) -> bool:
    """Return whether the policy `name` is the URL of a server."""
    return name.startswith(("http://", "https://"))


def validate_policy_name(name: str) -> str:
    """Return `name`, a URL without its trailing slash or a plugin that loads. Raises `ValueError`."""
    if not is_server_url(name):
        POLICIES.load(name)
        return name
    if any(character in name for character in "@?#"):  # The URL is stored and printed.
        raise ValueError(
            "A server's URL must have no credentials, query or fragment. "
            "Put the token in PROSPECT_TOKEN, or set policy_settings.token_file"
        )
    if not urlsplit(name).hostname:
        raise ValueError("A server's URL must have a host, as in https://HOST:PORT")
    return name.rstrip("/")


def parse_policy_settings(name: str, values: Mapping[str, Any] | Settings | None) -> Any:
    """Return `values` as the settings of the policy `name`, or None if it has none. Raises `ValueError`."""
    if not is_server_url(name):
        return POLICIES.parse_settings(name, values)
    try:
        return ServerSettings.model_validate(values or {})
    except ValidationError as error:  # Its own message repeats the values, which may include a token.
        problems = "; ".join(": ".join([*map(str, item["loc"]), item["msg"]]) for item in error.errors())
        raise ValueError(
            f"{problems}. A server's settings are {', '.join(ServerSettings.model_fields)}"
        ) from None
