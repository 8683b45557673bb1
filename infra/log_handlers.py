"""Attaches a log handler to the loggers of this project's packages."""

import logging

PACKAGE_LOGGER_NAMES = ("prospect", "infra", "model", "navigation", "pipelines")


def add_package_log_handler(handler: logging.Handler) -> None:
    """Send the packages' records of level INFO and above to `handler`. A repeated call has no effect."""
    for name in PACKAGE_LOGGER_NAMES:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)


def remove_package_log_handler(handler: logging.Handler) -> None:
    """Stop sending the packages' records to `handler`."""
    for name in PACKAGE_LOGGER_NAMES:
        logging.getLogger(name).removeHandler(handler)
