"""Mark recorded sessions as successful or failed, since `import` takes only successful ones"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from infra.storage.paths import resolve_path
from prospect.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sessions", nargs="+", help="a session's directory, or a directory of them for its unmarked sessions"
    )
    outcome = parser.add_mutually_exclusive_group(required=True)
    outcome.add_argument("--success", action="store_true", help="the robot stopped at its goal")
    outcome.add_argument("--failure", action="store_true", help="the robot did not stop at its goal")


def run(arguments: Namespace) -> dict[str, Any]:
    from pipelines.data.session_recordings import write_success_mark

    directories = dict.fromkeys(
        path for text in arguments.sessions for path in _select_sessions(resolve_path(text))
    )
    for directory in directories:
        write_success_mark(directory, arguments.success)
    return {"success": arguments.success, "sessions": list(map(str, directories))}


def show(result: dict[str, Any]) -> None:
    print(f"Sessions marked {'successful' if result['success'] else 'failed'}: {len(result['sessions']):,}")


def _select_sessions(path: Path) -> list[Path]:
    """Return `path` if it is a session, or else the unmarked sessions in it."""
    from pipelines.data.session_recordings import SESSION_FILE, find_recordings, read_success_mark

    directories = find_recordings(path)
    if not directories:
        raise InputError(
            f"{path} has no {SESSION_FILE}. Give a session's directory, or the one that --record named."
        )
    return [
        directory for directory in directories if directory == path or read_success_mark(directory) is None
    ]
