"""Storage, tables, Ray and MLflow, independent of navigation and the model.

Importing this package disables telemetry, because the libraries read these variables at import time.
"""

import os

from infra.environment import has_cluster_address
from infra.imported_libraries import update_imported_libraries

_DEFAULTS = {
    "AWS_MAX_ATTEMPTS": "20",  # In the standard retry mode, this covers an S3 outage of 1 to 2 minutes.
    "AWS_RETRY_MODE": "standard",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # `Tracker` does its own retries.
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Ray's C++ core otherwise prints advice on the terminal.
    "RAY_DATA_METADATA_PREFETCH_ON_THREAD": "0",  # The thread delays each result by up to 0.1 s.
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # A training stage waits one interval at its end.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A call after shutdown would restart Ray with its defaults.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Ray would copy the project and build a second environment.
}
# Ray sets RAY_RAYLET_PID in its workers. Those of a private cluster inherit these two from the driver, and
# those of any other cluster keep their node's values, so that boto3 finds the instance's IAM role.
if not has_cluster_address() and "RAY_RAYLET_PID" not in os.environ:
    _DEFAULTS["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # This binds Ray to loopback, on Linux too.
    _DEFAULTS["AWS_EC2_METADATA_DISABLED"] = "true"

for _name, _value in _DEFAULTS.items():
    os.environ.setdefault(_name, _value)
update_imported_libraries()
