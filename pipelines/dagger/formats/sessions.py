"""Sessions that `prospect serve --record` saved."""

from pathlib import Path

from pipelines.dagger.formats import Entry, Listing
from pipelines.data.session_recordings import (
    SESSION_FILE,
    Recording,
    find_recordings,
    get_frame_path,
    read_recording,
    read_success_mark,
)
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.files import hash_file
from prospect.settings import hash_json

PRIORITY = -2


def read(root: Path, embodiment: Embodiment) -> Listing | None:
    """Read the sessions that ended with the model's own STOP and are marked successful.

    Their labels are the model's actions, so a wrong STOP would be trained on as a correct one.
    """
    directories = find_recordings(root)
    if not directories:
        return None
    entries = []
    unsuccessful_names = []
    for directory in directories:
        recording = read_recording(directory)
        _check_embodiment(directory, recording.embodiment, embodiment)
        if recording.is_stopped_by_model and read_success_mark(directory):
            entries.append(_build_entry(directory, recording))
        elif recording.is_stopped_by_model:
            unsuccessful_names.append(directory.name)
    unfinished_count = len(directories) - len(entries) - len(unsuccessful_names)
    if not entries:
        raise InputError(
            f"No session in {root} both ended with the model's own STOP and is marked successful: "
            f"{len(unsuccessful_names):,} stopped and are unmarked or failed, and {unfinished_count:,} "
            "did not stop. Run `prospect mark --success SESSION...` on those that stopped at their goal."
        )
    checksums = {directory.name: hash_file(directory / SESSION_FILE) for directory in directories}
    return Listing(
        entries,
        hash_json(checksums, *unsuccessful_names),
        unfinished_count,
        unsuccessful=len(unsuccessful_names),
    )


def _check_embodiment(directory: Path, recorded: Embodiment, declared: Embodiment) -> None:
    if (recorded.step, recorded.turn) != (declared.step, declared.turn):
        raise InputError(
            f"{directory} moved {recorded.step:g} m and turned {recorded.turn:g} degrees, but `embodiment` "
            f"declares {declared.step:g} m and {declared.turn:g}."
        )


def _build_entry(directory: Path, recording: Recording) -> Entry:
    turn_count = len(recording.answers)
    last_index = turn_count if get_frame_path(directory, turn_count).exists() else turn_count - 1
    files = [str(get_frame_path(directory, index)) for index in (*range(turn_count), last_index)]
    actions = bytes(action for answer in recording.answers for action in answer.actions)
    return Entry(directory.name, directory.name, [recording.instruction], actions, last_index + 1, files)
