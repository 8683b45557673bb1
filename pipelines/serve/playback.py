"""Runs a model on the frames of recorded sessions, and compares its chunks with the recorded ones."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from model.agent import Agent, Stream
from pipelines.data.frames import decode_frame
from pipelines.data.session_recordings import Recording, get_frame_path
from prospect.actions import Chunk
from prospect.errors import InputError

Turns = Iterator[tuple[np.ndarray, Chunk]]
"""Each frame of an episode, uint8 RGB [height, width, 3], and the chunk that the robot then executed."""


def replay_recordings(agent: Agent, recordings: dict[Path, Recording], batch_size: int) -> dict[str, Any]:
    """Return the counts of sessions and turns in `recordings`, and the turns at which `agent` differs.

    Turns that the server truncated are excluded, because their recorded chunk is not the model's.
    """
    episodes = (
        (recording.instruction, _read_turns(directory, recording))
        for directory, recording in recordings.items()
    )
    chunks_by_episode = recompute_chunks(agent, episodes, batch_size)
    turn_count = 0
    differences = []
    for (directory, recording), chunks in zip(recordings.items(), chunks_by_episode, strict=True):
        for response, chunk in zip(recording.answers, chunks, strict=True):
            if response.probability is None:
                continue
            turn_count += 1
            if chunk != response.actions:
                differences.append(
                    {
                        "session": directory.name,
                        "turn": response.turn,
                        "recorded": response.actions,
                        "now": chunk,
                    }
                )
    return {"sessions": len(recordings), "turns": turn_count, "differences": differences}


def recompute_chunks(agent: Agent, episodes: Iterable[tuple[str, Turns]], batch: int) -> list[list[Chunk]]:
    """Return the chunk of `agent` at each turn of `episodes`, each an instruction and its turns.

    The agent's history holds the executed chunks, not its own. Up to `batch` episodes run at once.
    """
    pending_episodes = iter(episodes)
    chunks_by_episode: list[list[Chunk]] = []
    active: dict[Stream, tuple[Turns, list[Chunk]]] = {}
    while True:
        for instruction, turns in itertools.islice(pending_episodes, batch - len(active)):
            chunks_by_episode.append([])
            active[agent.start(instruction)] = turns, chunks_by_episode[-1]
        if not active:
            return chunks_by_episode
        next_turns = {}
        for stream, (turns, _) in list(active.items()):
            turn = next(turns, None)
            if turn is None:
                del active[stream]
            else:
                next_turns[stream] = turn
        if not next_turns:
            continue
        frames = np.stack([frame for frame, _ in next_turns.values()])
        decisions = agent.step(list(next_turns), frames)
        for (stream, (_, executed)), decision in zip(next_turns.items(), decisions, strict=True):
            _, chunks = active[stream]
            chunks.append(decision.chunk)
            stream.executed = executed


def _read_turns(directory: Path, recording: Recording) -> Turns:
    camera = recording.embodiment.camera
    for turn, response in enumerate(recording.answers):
        path = get_frame_path(directory, turn)
        try:
            frame = decode_frame(path.read_bytes())
        except OSError as error:
            raise InputError(f"{path} is not a valid image ({error}).") from None
        if frame.shape[:2] != (camera.height, camera.width):
            raise InputError(f"{path} does not have the recorded camera's size. Restore it.")
        yield frame, response.actions
