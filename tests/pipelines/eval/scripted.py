"""Evaluations with scripted actions, rolled out on the built-in simulator and stored as a stage would."""

import json
from dataclasses import replace

import numpy as np
import pytest

from infra.storage.files import write_json
from navigation.episodes import read_episodes
from pipelines.cli import main
from pipelines.config.stages.evaluation import Evaluate
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.eval.scoring import score_rollouts
from pipelines.eval.storage import METADATA_FILE, EvalMetadata, write_rows
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from prospect.actions import Action
from prospect.embodiment import Camera, Embodiment
from tests.support import DATA

HOUSE = DATA / "habitat/scenes/house/house.glb"
EPISODES = read_episodes(DATA / "habitat/episodes.json.gz")
EMBODIMENT = Embodiment(camera=Camera(width=40, height=30))
TEXTS = [
    '</script><script>window.attacked = 1</script><img src=x onerror="window.attacked = 1">',
    '=HYPERLINK("a", "b") | [bold]then[/bold] \x1b[2J stop,\nthere',
    r"50% of $x_1$ & #2 {a} ~b ^c \input{secret}",
    "बाएँ मुड़ें और सोफ़े के पास रुकें।",
    "ఎడమవైపు తిరిగి సోఫా దగ్గర ఆగండి.",
]


def roll_out_actions(simulator, actions, max_steps=500, **fields):
    """Roll out `actions`, a string of S, F, L and R, then left turns. Each action has probability 0.7."""
    rollout = EpisodeRollout(
        EpisodeTask("set", replace(EPISODES[0], **fields), HOUSE), simulator, RolloutConfig(max_steps)
    )
    for letter in actions.ljust(max_steps, "L"):
        if not rollout.outcome:
            action = Action("SFLR".index(letter))
            rollout.logits.append(np.log([[0.1 + 0.6 * (other == action) for other in Action]]))
            rollout.advance((action,))
    return rollout


def score_rows(rollouts, **settings):
    return score_rollouts(
        Evaluate(kind="eval", episodes="", checkpoint="", **settings), EMBODIMENT.step, rollouts
    )


def store_result(directory, table, episode_count=None, **conditions):
    stage = Evaluate(kind="eval", episodes="", checkpoint="")
    default_conditions = {
        "episodes": str(directory),
        "checkpoint": "one",
        "simulator": "builtin 1",
        "seed": 0,
    }
    metadata = EvalMetadata(
        episodes=episode_count or len(table),
        conditions=stage.get_fingerprint_fields()
        | default_conditions
        | {"embodiment": EMBODIMENT.get_fingerprint_fields()}
        | conditions,
        scenes={EPISODES[0].scene: str(HOUSE)},
    )
    write_json(directory / METADATA_FILE, metadata.model_dump())
    write_rows(directory, table)
    return directory


def get_cli_json(capsys, *arguments):
    """Run a command with --json and return its output, which must be strict JSON."""
    code = main([*map(str, arguments), "--json"])
    printed = capsys.readouterr()
    assert code == 0, printed.err
    return json.loads(printed.out, parse_constant=lambda constant: pytest.fail(f"{constant} is not JSON"))


def get_cli_error(capsys, *arguments):
    """Run a command that must reject its input, and return its standard error."""
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err
