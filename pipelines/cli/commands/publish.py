"""Upload a checkpoint and its model card to the Hugging Face hub or MLflow's model registry"""

import logging
from argparse import ArgumentParser, Namespace
from typing import Any

from pipelines.core.checkpoints import CHECKPOINT_HELP
from prospect.errors import InputError

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", help=CHECKPOINT_HELP)
    parser.add_argument("destination", help="hf://OWNER/NAME, models:/NAME or models:/NAME@ALIAS")
    parser.add_argument(
        "--public", action="store_true", help="use a public hub repository (default: private)"
    )
    parser.add_argument(
        "--licence",
        "--license",
        action="append",
        default=[],
        metavar="NAME=LICENCE",
        help="state the licence of a row of the model card; may be repeated",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the model card, and upload nothing")


def run(arguments: Namespace) -> dict[str, Any]:
    from pipelines.publish.upload import publish_checkpoint

    licences = dict(map(_parse_licence, arguments.licence))
    result = publish_checkpoint(
        arguments.checkpoint, arguments.destination, licences, arguments.public, arguments.dry_run
    )
    logger.info("%s %s", "Would upload" if arguments.dry_run else "Uploaded", ", ".join(result["files"]))
    if unknown_names := [component["name"] for component in result["licences"] if not component["licence"]]:
        logger.warning(
            "warning: these licences are unknown: %s. State one with --licence NAME=LICENCE.",
            ", ".join(unknown_names),
        )
    return result


def show(result: dict[str, Any]) -> None:
    print(result["reference"] or result["model_card"])


def _parse_licence(text: str) -> tuple[str, str]:
    name, _, licence = text.partition("=")
    if not licence.strip():
        raise InputError(f"--licence {text!r}: write NAME=LICENCE, as in checkpoint=apache-2.0.")
    return name, licence
