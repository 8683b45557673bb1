"""The `prospect` command. The exit code is 0 on success, 1 if the job failed and 2 for invalid input."""

import argparse
import contextlib
import json
import logging
import signal
import sys
from collections.abc import Sequence

from infra.garbage_collection import raise_gc_threshold
from pipelines.cli.signals import TerminationHandler
from pipelines.core.terminal_logging import install_terminal_handler
from prospect import __version__
from prospect.errors import InputError, ProspectError
from prospect.plugins import list_plugins, load_plugin

logger = logging.getLogger(__name__)

COMMANDS_PACKAGE = "pipelines.cli.commands"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, which defaults to `sys.argv[1:]`, and return its exit code."""
    raise_gc_threshold()
    install_terminal_handler()
    arguments = parse_arguments(argv)
    termination_handler = TerminationHandler()
    termination_handler.register_signals()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is reserved for the result.
            result = arguments.module.run(arguments)
    except ProspectError as error:
        logger.error("error: %s", error.format_with_location())
        return error.exit_code
    except KeyboardInterrupt:
        logger.warning("Interrupted. The same command resumes.")
        return 128 + (termination_handler.received_signal or signal.SIGINT)
    if arguments.json:
        print(json.dumps(result))
    elif hasattr(arguments.module, "show"):
        arguments.module.show(result)
    return InputError.exit_code if result.get("problems") else 0


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse `argv`. The result also has the command's `module` and its KEY=VALUE `overrides`."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _build_parser(argv[0] if argv else None)
    arguments, remaining_arguments = parser.parse_known_args(argv)
    accepts_overrides = "overrides" in arguments
    unrecognized = [text for text in remaining_arguments if text.startswith("-") or not accepts_overrides]
    if unrecognized:
        parser.error(f"unrecognized arguments: {' '.join(unrecognized)}")
    arguments.overrides = remaining_arguments
    return arguments


def _build_parser(command: str | None) -> argparse.ArgumentParser:
    """If `command` is the name of a command, the others are not imported, which shortens the start."""
    parser = argparse.ArgumentParser(prog="prospect", description="Train and evaluate navigation agents.")
    parser.add_argument("--version", action="version", version=f"prospect {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    names = list_plugins(COMMANDS_PACKAGE)
    for name in [command] if command in names else names:
        module = load_plugin(COMMANDS_PACKAGE, name)
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        subparser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        subparser.set_defaults(module=module)
        module.add_arguments(subparser)
    return parser
