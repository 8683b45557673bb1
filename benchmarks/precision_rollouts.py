"""A demo's trained checkpoint at reduced precision, in that demo's unseen houses."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from model.agent import Agent
from model.card import Card
from model.quantise import Bits, load_quantised
from navigation.episodes import read_episodes
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.core.episode_datasets import EPISODES_FILE, SCENES_DIRECTORY, EpisodeTask
from pipelines.core.outputs import locate_output
from pipelines.data.frames import decode_frames
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from pipelines.rollout.loop import roll_out
from pipelines.serve.playback import recompute_chunks

ROLLOUT_CONFIG = RolloutConfig(max_steps=120, frames="png")
SUCCESS_DISTANCE = 1.0
"""This distance and the step limit are those of the demo's evaluations."""


def compare_rollouts(stage_directory: Path, bit_widths: Sequence[Bits]) -> dict[str, float]:
    """Return the success rate and the agreement with full precision at each of `bit_widths`.

    Agreement uses the frames of the full-precision rollouts. Success uses each model's own rollouts.
    """
    checkpoint = locate_output(str(stage_directory))
    unseen = locate_output(str(stage_directory.with_name("unseen")))
    tasks = [
        EpisodeTask("unseen", episode, unseen / SCENES_DIRECTORY / episode.scene)
        for episode in read_episodes(unseen / EPISODES_FILE)
    ]
    with Simulator.start(SimulatorSettings(backend="builtin"), Card.read(checkpoint).embodiment) as simulator:
        full_rollouts = list(roll_out(tasks, [simulator], Agent.load(checkpoint), ROLLOUT_CONFIG, batch=16))
        result = {
            "trained_turns": sum(len(rollout.executed) for rollout in full_rollouts),
            "trained_full_sr": _compute_success_rate(full_rollouts),
        }
        for bits in bit_widths:
            agent = load_quantised(checkpoint, bits)
            rollouts = list(roll_out(tasks, [simulator], agent, ROLLOUT_CONFIG, batch=16))
            agreement = _compute_chunk_agreement(agent, full_rollouts)
            result |= {
                f"trained_{bits}_bit_agreement": agreement,
                f"trained_{bits}_bit_sr": _compute_success_rate(rollouts),
            }
    return result


def _compute_chunk_agreement(agent: Agent, rollouts: list[EpisodeRollout]) -> float:
    recordings = (
        (rollout.task.episode.instruction, zip(decode_frames(rollout.frames), rollout.executed, strict=False))
        for rollout in rollouts
    )
    recomputed = itertools.chain.from_iterable(recompute_chunks(agent, recordings, batch=16))
    executed = (chunk for rollout in rollouts for chunk in rollout.executed)
    return statistics.fmean(actual == expected for actual, expected in zip(recomputed, executed, strict=True))


def _compute_success_rate(rollouts: list[EpisodeRollout]) -> float:
    return statistics.fmean(
        rollout.outcome == "stopped" and rollout.distances[-1] < SUCCESS_DISTANCE for rollout in rollouts
    )
