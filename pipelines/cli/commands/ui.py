"""Open MLflow on a run"""

import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from typing import NoReturn

from infra.storage.files import download_cached
from infra.storage.paths import resolve_path
from pipelines.core.installation import require_training
from prospect.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="a run's directory or s3:// prefix")
    parser.add_argument("--port", type=int, default=5000, help="the loopback port (default: %(default)s)")


def run(arguments: Namespace) -> NoReturn:
    require_training("mlflow")
    from infra.tracking.mlflow_store import DATABASE_FILE, get_local_tracking_uri

    database = resolve_path(arguments.root) / DATABASE_FILE
    if not database.is_file():
        raise InputError(f"{database} does not exist. A run with MLFLOW_TRACKING_URI is on that server.")
    logger.info("MLflow is starting at http://127.0.0.1:%d", arguments.port)
    options = ["--host=127.0.0.1", f"--port={arguments.port}", "--workers=1", "--no-serve-artifacts"]
    command = [sys.executable, "-P", "-m", "mlflow", "server", *options]
    store = f"--backend-store-uri={get_local_tracking_uri(download_cached(database).parent)}"
    os.execve(command[0], [*command, store], os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
