"""The environment variables of a submitted job, which Ray shows to every user of the cluster.

A secret cannot be recognised reliably, so `--env` accepts only what is recognised as configuration.
"""

import os
import re
from collections.abc import Sequence

from infra.storage.paths import CREDENTIALS_PATTERN
from prospect.errors import InputError

FORWARDED_VARIABLES = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "HF_ENDPOINT",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_DEFAULT_REGION",
)
"""Copied from the user's environment. They locate services, whose credentials are the nodes' own."""
CONFIGURATION_NAME = re.compile(
    r"(AWS|CUBLAS|CUDA|CUDNN|DS|EGL|FI|GLOO|HABITAT|HF|LC|LD|MAGNUM|MKL|MLFLOW|NCCL|NVIDIA|OMP|OPENBLAS"
    r"|PROSPECT|PYTORCH|RAY|TOKENIZERS|TORCH|TORCHINDUCTOR|TRANSFORMERS|TRITON|UCX|XDG)_\w+"
    r"|PYTHON[A-Z]+|(HTTPS?|NO)_PROXY|PATH|LANG|TZ",
    re.IGNORECASE,
)
"""The variables of the libraries that a job uses."""
SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|(TOKEN|KEY|PASS|PWD)S?(_|\d|$)"
    r"|(^|_)(PAT|PW|PIN|OTP|AUTH|AUTHORIZATION|JWT|BEARER|HEADERS|CREDS?)(_|\d|$)",
    re.IGNORECASE,
)
LOCATION_NAME = re.compile(r"\w+_(FILE|PATH|DIR)", re.IGNORECASE)
ABSOLUTE_PATH = re.compile(r"(/[\w.-]+)+/?")
SWITCH_VALUE = re.compile(r"|-?\d{1,3}(\.\d{1,3})?|true|false|yes|no|on|off", re.IGNORECASE)
SECRET_VALUE = re.compile(
    r"://\S*[?#]|^[^\s/:@]+:\S+@|-----BEGIN|\b(bearer|basic)\s|(password|pwd|secret|token|key)\W?\s*[=:]"
    r"|(?<![\w/.-])(?=[\w+-]*\d)(?=[\w+-]*[a-z])[\w+]{20,}",
    re.IGNORECASE,
)
"""A URL's query, a password before a host, a PEM block, an HTTP header, a labelled value, or a token."""


def build_job_environment(assignments: Sequence[str], public_assignments: Sequence[str]) -> dict[str, str]:
    """Return the `FORWARDED_VARIABLES` variables plus the NAME=VALUE arguments of `--env` and `--public-env`.

    Raises `InputError`, which never repeats a value, for a variable that may hold a secret.
    """
    variables = {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
    variables |= _parse_assignments(assignments, "--env")
    public_variables = _parse_assignments(public_assignments, "--public-env")
    for name, value in (variables | public_variables).items():
        if CREDENTIALS_PATTERN.search(value):
            raise InputError(
                f"{name} holds a URL with credentials, and Ray shows a job's variables to the cluster's "
                "users. Set it on the nodes."
            )
        if name not in public_variables and not _is_configuration(name, value):
            raise InputError(
                f"{name} may hold a secret, and Ray shows a job's variables to the cluster's users. "
                f"Set it on the nodes or, if anyone may read it, pass --public-env {name}=VALUE."
            )
    return variables | public_variables


def _parse_assignments(assignments: Sequence[str], option: str) -> dict[str, str]:
    variables = {}
    for assignment in assignments:
        match = re.fullmatch(r"([A-Za-z_]\w*)=(.*)", assignment, re.DOTALL)
        if not match:
            raise InputError(f"Write {option} NAME=VALUE, with only letters, digits and underscores in NAME.")
        variables[match[1]] = match[2]
    return variables


def _is_configuration(name: str, value: str) -> bool:
    if LOCATION_NAME.fullmatch(name) and ABSOLUTE_PATH.fullmatch(value):
        return True  # Such as AWS_SHARED_CREDENTIALS_FILE, which names a file on the nodes.
    if SECRET_NAME.search(name) or SECRET_VALUE.search(value):
        return False
    return bool(CONFIGURATION_NAME.fullmatch(name) or SWITCH_VALUE.fullmatch(value))
