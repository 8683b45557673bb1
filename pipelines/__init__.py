"""Recipes, the stage runner and the command line."""

import infra  # noqa: F401 - turns telemetry off before any module here imports Ray or MLflow
