"""Replay the sessions that `serve --record` saved through a checkpoint, and compare its actions"""

from argparse import ArgumentParser, Namespace
from typing import Any

from infra.storage.paths import resolve_path
from pipelines.cli.model_arguments import add_model_arguments, open_agent
from prospect.actions import Chunk
from prospect.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("sessions", help="a session's directory, or a directory of them")
    max_sessions_help = "sessions to run in one batch (default: 16 in float32, and otherwise 1)"
    parser.add_argument("--max-sessions", type=int, metavar="N", help=max_sessions_help)


def run(arguments: Namespace) -> dict[str, Any]:
    from model.card import Card
    from pipelines.core.checkpoints import locate_checkpoint
    from pipelines.data.session_recordings import SESSION_FILE, find_recordings, read_recording

    checkpoint = locate_checkpoint(arguments.checkpoint)
    card = Card.read(checkpoint)
    batch_size = arguments.max_sessions
    if batch_size is None:
        # At lower precision, batching could change the action where two logits are nearly equal.
        is_exact = card.model.precision == "float32" and not arguments.bits
        batch_size = 16 if is_exact else 1
    if batch_size < 1:
        raise InputError("--max-sessions must be 1 or more.")
    recordings = {
        directory: read_recording(directory)
        for directory in find_recordings(resolve_path(arguments.sessions))
    }
    if not recordings:
        raise InputError(
            f"{arguments.sessions} has no {SESSION_FILE}. Give the directory that --record named."
        )
    for directory, recording in recordings.items():
        if conflicts := recording.embodiment.find_conflicts(card.embodiment):
            raise InputError(f"{directory} is of another robot than the checkpoint: {'; '.join(conflicts)}.")

    from pipelines.serve.playback import replay_recordings

    with open_agent(checkpoint, arguments) as agent:
        return replay_recordings(agent, recordings, batch_size)


def show(result: dict[str, Any]) -> None:
    for difference in result["differences"]:
        recorded = _format_chunk(difference["recorded"])
        replayed = _format_chunk(difference["now"])
        print(f"{difference['session']} turn {difference['turn']}: recorded {recorded}, now {replayed}")
    matching_count = result["turns"] - len(result["differences"])
    print(
        f"{matching_count:,} of {result['turns']:,} turns in {result['sessions']:,} sessions are as recorded."
    )


def _format_chunk(chunk: Chunk) -> str:
    return " ".join(action.name.lower() for action in chunk)
