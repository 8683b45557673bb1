"""Serve a checkpoint to robots over HTTP"""

import contextlib
import logging
import signal
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from infra.storage.files import write_bytes
from infra.storage.paths import resolve_path
from pipelines.cli.model_arguments import add_model_arguments, open_agent
from pipelines.core.terminal_logging import TerminalHandler
from pipelines.serve.tokens import find_token
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.protocol import DEFAULT_PORT, Limits
from prospect.tokens import DEFAULT_FILE, TOKEN_VARIABLE

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port", type=int, default=DEFAULT_PORT, help="0 selects a free port (default: %(default)s)"
    )
    parser.add_argument(
        "--token-file",
        metavar="FILE",
        help=f"created if missing (default: ${TOKEN_VARIABLE}, or {DEFAULT_FILE})",
    )
    parser.add_argument("--tls-cert", metavar="PEM", help="serve HTTPS with this certificate")
    parser.add_argument("--tls-key", metavar="PEM", help="the private key of --tls-cert")
    parser.add_argument(
        "--trust-network", action="store_true", help="allow plain HTTP on a --host other than loopback"
    )
    parser.add_argument("--instruction", metavar="TEXT", help="the instruction for every robot on /eval_vln")
    parser.add_argument("--record", metavar="DIRECTORY", help="save every session here")
    limits = parser.add_argument_group("limits")
    for name, field in Limits.model_fields.items():
        summary = f"{field.description} (default: %(default)s)"
        limits.add_argument(_format_flag(name), default=field.default, metavar="N", help=summary)


def run(arguments: Namespace) -> dict[str, Any]:
    from model.card import Card
    from model.loading.integrity import read_expected_checksums
    from pipelines.core.checkpoints import locate_checkpoint
    from pipelines.serve.server import Listener

    for name in "record", "token_file":
        if getattr(arguments, name) == "":  # An unset shell variable expands to this.
            raise InputError(f"{_format_flag(name)} is empty. Give a path, or omit the option.")
    limits = _parse_limits(arguments)
    record_directory = _require_writable_directory(arguments.record) if arguments.record else None
    checkpoint = locate_checkpoint(arguments.checkpoint)
    embodiment = Card.read(checkpoint).embodiment
    if arguments.instruction is not None:
        _check_instruction(arguments.instruction, embodiment, limits)
    listener = Listener.bind_port(
        arguments.host, arguments.port, arguments.tls_cert, arguments.tls_key, arguments.trust_network
    )
    token, token_source = find_token(arguments.token_file)
    if not read_expected_checksums(checkpoint):
        logger.warning("warning: %s has no stored checksums, so its files cannot be verified.", checkpoint)

    from pipelines.serve.app import build_app
    from pipelines.serve.sessions import SessionManager

    _timestamp_session_logs()
    with open_agent(checkpoint, arguments) as agent:
        app = build_app(
            SessionManager(agent, embodiment, limits, record_directory), token, arguments.instruction
        )
    logger.info("Ready at %s with the token in %s", listener.url, token_source)
    # uvicorn raises SIGTERM again after it has shut down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        listener.serve_app(app)
    return {"url": listener.url}


def _format_flag(field: object) -> str:
    return f"--{field}".replace("_", "-")


def _parse_limits(arguments: Namespace) -> Limits:
    try:
        return Limits(**{name: getattr(arguments, name) for name in Limits.model_fields})
    except ValidationError as error:
        messages = [f"{_format_flag(detail['loc'][0])}: {detail['msg']}" for detail in error.errors()]
        raise InputError("; ".join(messages)) from None


def _check_instruction(text: str, embodiment: Embodiment, limits: Limits) -> None:
    """Raise `InputError` if `/eval_vln` would reject every request with this `--instruction`."""
    from fastapi import HTTPException

    from pipelines.serve.instructions import check_instruction_size, resolve_instruction
    from pipelines.serve.streamvln_routes import find_embodiment_mismatch

    try:
        check_instruction_size(resolve_instruction({"--instruction": text}), limits)
    except HTTPException as error:
        raise InputError(f"--instruction: {error.detail}") from None
    if mismatch := find_embodiment_mismatch(embodiment):
        raise InputError(f"--instruction applies only to /eval_vln. {mismatch}")


def _require_writable_directory(text: str) -> Path:
    probe = resolve_path(text) / ".writable"
    write_bytes(probe, b"")
    probe.unlink()
    return probe.parent


def _timestamp_session_logs() -> None:
    """Print the server's records with their time, through a handler that replaces the common one."""
    handler = TerminalHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    server_logger = logging.getLogger("pipelines.serve")
    server_logger.handlers = [handler]
    server_logger.propagate = False
